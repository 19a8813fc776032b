#include <ATen/ops/empty.h>
#include <c10/util/safe_numerics.h>
#include <heddle/core/files.h>
#include <heddle/training/safetensors.h>

#include <algorithm>
#include <array>
#include <bit>
#include <fstream>
#include <nlohmann/json.hpp>

namespace heddle {
namespace {

static_assert(std::endian::native == std::endian::little, "the format is little-endian");

namespace fs = std::filesystem;
using Json = nlohmann::json;

constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // the format's own limit
constexpr int kMaxNesting = 8;
constexpr size_t kMaxRank = 64;
constexpr const char* kSingleName = "model.safetensors";
constexpr const char* kIndexName = "model.safetensors.index.json";

constexpr auto kTypes = std::to_array<std::pair<std::string_view, at::ScalarType>>({
    {"BOOL", at::kBool},
    {"U8", at::kByte},
    {"I8", at::kChar},
    {"I16", at::kShort},
    {"U16", at::kUInt16},
    {"I32", at::kInt},
    {"U32", at::kUInt32},
    {"I64", at::kLong},
    {"U64", at::kUInt64},
    {"F4", at::kFloat4_e2m1fn_x2},
    {"F8_E4M3", at::kFloat8_e4m3fn},
    {"F8_E4M3FNUZ", at::kFloat8_e4m3fnuz},
    {"F8_E5M2", at::kFloat8_e5m2},
    {"F8_E5M2FNUZ", at::kFloat8_e5m2fnuz},
    {"F8_E8M0", at::kFloat8_e8m0fnu},
    {"F16", at::kHalf},
    {"BF16", at::kBFloat16},
    {"F32", at::kFloat},
    {"F64", at::kDouble},
    {"C64", at::kComplexFloat},
});

// LibTorch packs two F4 values into one element of the last axis, while a header's shape counts values.
bool is_packed_in_pairs(at::ScalarType type) { return type == at::kFloat4_e2m1fn_x2; }

void require(bool holds, const fs::path& file, const std::string& fault) {
  if (!holds) throw std::runtime_error(file.string() + ": " + fault);
}

Json parse_object(const std::string& text, const fs::path& file) {
  // A callback would count the nesting too, but makes the parser quadratic in the number of tensors.
  int depth = 0;
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '"') in_string = !in_string;
    if (in_string && text[i] == '\\') ++i;
    if (in_string) continue;
    if (text[i] == ']' || text[i] == '}') --depth;
    if ((text[i] == '[' || text[i] == '{') && ++depth > kMaxNesting) {
      require(false, file, "its JSON is nested too deeply");
    }
  }
  Json parsed = Json::parse(text, nullptr, /*allow_exceptions=*/false);
  require(parsed.is_object(), file, "expected a JSON object that lists the tensors");
  return parsed;
}

struct Entry {
  std::string name;
  at::ScalarType type;
  std::vector<int64_t> sizes;
  uint64_t begin;
  uint64_t end;
};

class Reader {
 public:
  explicit Reader(const fs::path& file) : file_(file), stream_(file, std::ios::binary) {
    std::error_code error;
    const uint64_t file_bytes = fs::file_size(file, error);
    require(!error && stream_, file,
            "cannot be read: " + (error ? error : std::error_code(errno, std::generic_category())).message());
    uint64_t header_bytes = 0;
    read(&header_bytes, sizeof(header_bytes));
    require(header_bytes <= std::min(kMaxHeaderBytes, file_bytes - sizeof(header_bytes)), file,
            "not a safetensors file, or cut short: its header claims " + std::to_string(header_bytes) + " bytes");
    std::string text(header_bytes, ' ');
    read(text.data(), header_bytes);
    data_start_ = stream_.tellg();
    read_header(parse_object(text, file), file_bytes - sizeof(header_bytes) - header_bytes);
  }

  [[nodiscard]] const Metadata& metadata() const { return metadata_; }

  static LazyTensors open(const fs::path& file) {
    const auto reader = std::make_shared<Reader>(file);
    LazyTensors tensors;
    for (const Entry& entry : reader->entries_) {
      tensors[entry.name] = {entry.sizes, entry.type, [reader, &entry] { return reader->read_tensor(entry); }};
    }
    return tensors;
  }

 private:
  at::Tensor read_tensor(const Entry& entry) {
    // A byte other than 0 or 1 is no valid bool.
    const at::Tensor tensor = at::empty(entry.sizes, entry.type == at::kBool ? at::kByte : entry.type);
    stream_.seekg(data_start_ + static_cast<std::streamoff>(entry.begin));
    read(tensor.data_ptr(), tensor.nbytes());
    return tensor.to(entry.type);
  }

  void read(void* target, uint64_t bytes) {
    require(stream_.read(static_cast<char*>(target), static_cast<std::streamsize>(bytes)).good(), file_,
            "the file is cut short");
  }

  void read_header(const Json& header, uint64_t data_bytes) {
    for (const auto& [name, description] : header.items()) {
      try {
        if (name != "__metadata__") {
          entries_.push_back(read_entry(name, description));
        } else if (!description.is_null()) {
          metadata_ = description.get<Metadata>();
        }
      } catch (const Json::exception& error) {
        require(false, file_, "the header's entry '" + name + "' is malformed: " + error.what());
      }
    }
    std::ranges::sort(entries_, {}, [](const Entry& entry) { return std::pair(entry.begin, entry.end); });
    uint64_t position = 0;
    for (const Entry& entry : entries_) {
      require(entry.begin == position, file_, "the tensor '" + entry.name + "' overlaps another, or follows a gap");
      position = entry.end;
    }
    require(position == data_bytes, file_,
            "its header describes " + std::to_string(position) + " bytes of tensors, but it holds " +
                std::to_string(data_bytes));
  }

  [[nodiscard]] Entry read_entry(const std::string& name, const Json& description) const {
    const auto check = [&](bool holds, const std::string& fault) {
      require(holds, file_, "the tensor '" + name + "' " + fault);
    };
    const auto counts = [&](const std::string& key) {
      const Json& list = description.at(key);
      check(list.is_array() && list.size() <= kMaxRank && std::ranges::all_of(list, &Json::is_number_unsigned),
            "has a bad " + key);
      return list.get<std::vector<uint64_t>>();
    };
    const auto type_name = description.at("dtype").get<std::string>();
    const auto* const type = std::ranges::find(kTypes, type_name, [](const auto& pair) { return pair.first; });
    check(type != kTypes.end(), "has the unknown dtype '" + type_name + "'");
    const std::vector<uint64_t> offsets = counts("data_offsets");
    check(offsets.size() == 2 && offsets[0] <= offsets[1], "has bad data_offsets");

    std::vector<uint64_t> sizes = counts("shape");
    if (is_packed_in_pairs(type->second)) {
      check(!sizes.empty() && sizes.back() % 2 == 0, "needs an even last axis");
      sizes.back() /= 2;
    }
    uint64_t bytes = c10::elementSize(type->second);
    for (const uint64_t size : sizes) {
      check(!c10::mul_overflows(bytes, std::max<uint64_t>(size, 1), &bytes) && bytes <= INT64_MAX,
            "has an impossible shape");
    }
    if (std::ranges::find(sizes, 0) != sizes.end()) bytes = 0;
    check(bytes == offsets[1] - offsets[0],
          "needs " + std::to_string(bytes) + " bytes, but has " + std::to_string(offsets[1] - offsets[0]));
    return {name, type->second, {sizes.begin(), sizes.end()}, offsets[0], offsets[1]};
  }

  fs::path file_;
  std::ifstream stream_;
  std::streamoff data_start_ = 0;
  std::vector<Entry> entries_;
  Metadata metadata_;
};

LazyTensors open_shards(const fs::path& index) {
  const Json places = parse_object(read_file(index, kMaxHeaderBytes), index).value("weight_map", Json());
  require(places.is_object(), index, "has no weight_map");
  std::map<std::string, LazyTensors> shards;
  LazyTensors tensors;
  for (const auto& [name, place] : places.items()) {
    require(place.is_string() && fs::path(place.get<std::string>()).filename() == place.get<std::string>(), index,
            "the shard of '" + name + "' must be a file in the same folder");
    const auto shard = place.get<std::string>();
    if (!shards.contains(shard)) shards[shard] = Reader::open(index.parent_path() / shard);
    require(shards[shard].contains(name), index.parent_path() / shard,
            "lacks the tensor '" + name + "', which the index puts there");
    tensors[name] = shards[shard][name];
  }
  return tensors;
}

}  // namespace

LazyTensor::LazyTensor(at::IntArrayRef sizes, at::ScalarType type, std::function<at::Tensor()> reader)
    : like(at::empty(sizes, at::dtype(type).device(at::kMeta))), read(std::move(reader)) {}

LazyTensor::LazyTensor(const at::Tensor& tensor) : like(tensor), read([tensor] { return tensor; }) {}

LazyTensors open_safetensors(const fs::path& path) {
  if (fs::is_directory(path)) {
    const bool is_sharded = !fs::exists(path / kSingleName) && fs::exists(path / kIndexName);
    return open_safetensors(path / (is_sharded ? kIndexName : kSingleName));
  }
  return path.extension() == ".json" ? open_shards(path) : Reader::open(path);
}

TensorMap load_safetensors(const fs::path& path) {
  TensorMap tensors;
  for (const auto& [name, tensor] : open_safetensors(path)) tensors[name] = tensor.read();
  return tensors;
}

Metadata load_safetensors_metadata(const fs::path& file) { return Reader(file).metadata(); }

void save_safetensors(const TensorMap& tensors, const fs::path& file, const Metadata& metadata) {
  stream_safetensors({tensors.begin(), tensors.end()}, file, metadata);
}

void stream_safetensors(const LazyTensors& tensors, const fs::path& file, const Metadata& metadata) {
  std::vector<std::pair<std::string, at::Tensor>> ordered;
  for (const auto& [name, tensor] : tensors) {
    require(tensor.like.defined() && name != "__metadata__", file, "cannot hold the tensor '" + name + "'");
    ordered.emplace_back(name, tensor.like);
  }
  // Widest types first, so that every tensor is aligned.
  std::ranges::sort(ordered, {},
                    [](const auto& entry) { return std::pair(-entry.second.element_size(), entry.first); });

  Json header{{"__metadata__", metadata}};
  header["__metadata__"].emplace("format", "pt");  // which transformers asks for
  uint64_t position = 0;
  for (const auto& [name, tensor] : ordered) {
    const auto* const type =
        std::ranges::find(kTypes, tensor.scalar_type(), [](const auto& pair) { return pair.second; });
    require(type != kTypes.end(), file, c10::str("cannot hold the tensor '", name, "' of type ", tensor.scalar_type()));
    std::vector<int64_t> shape = tensor.sizes().vec();
    if (is_packed_in_pairs(type->second)) {
      require(!shape.empty(), file, "cannot hold the tensor '" + name + "', which has no axis for its pair of values");
      shape.back() *= 2;
    }
    header[name] = {{"dtype", type->first}, {"shape", shape}, {"data_offsets", {position, position + tensor.nbytes()}}};
    position += tensor.nbytes();
  }
  std::string text = header.dump();
  text.resize((text.size() + 7) / 8 * 8, ' ');

  AtomicFile output(file);
  const uint64_t header_bytes = text.size();
  output.write(&header_bytes, sizeof(header_bytes));
  output.write(text.data(), text.size());
  for (const auto& [name, tensor] : ordered) {
    const at::Tensor dense = tensors.at(name).read().detach().cpu().resolve_conj().resolve_neg().contiguous();
    require(dense.sizes() == tensor.sizes() && dense.scalar_type() == tensor.scalar_type(), file,
            "the tensor '" + name + "' was read with another shape or type than it had announced");
    output.write(dense.const_data_ptr(), dense.nbytes());
  }
  output.commit();
}

void save_sharded_safetensors(const TensorMap& tensors, const fs::path& folder, int64_t max_shard_bytes) {
  require(max_shard_bytes > 0, folder, "max_shard_bytes must be positive");
  std::vector<TensorMap> shards;
  int64_t total = 0;
  int64_t room = -1;
  for (const auto& [name, tensor] : tensors) {
    const auto bytes = static_cast<int64_t>(tensor.nbytes());
    if (bytes > room) {
      shards.emplace_back();
      room = max_shard_bytes;
    }
    shards.back()[name] = tensor;
    room -= bytes;
    total += bytes;
  }
  const auto five_digits = [](size_t number) { return std::to_string(100000 + number).substr(1); };
  Json index{{"metadata", {{"total_size", total}}}, {"weight_map", Json::object()}};
  for (size_t i = 0; i < shards.size(); ++i) {
    const std::string shard = "model-" + five_digits(i + 1) + "-of-" + five_digits(shards.size()) + ".safetensors";
    save_safetensors(shards[i], folder / shard);
    for (const auto& [name, tensor] : shards[i]) index["weight_map"][name] = shard;
  }
  write_file(folder / kIndexName, index.dump(2) + "\n");
  fs::remove(folder / kSingleName);  // Readers would prefer it to the index.
}

}  // namespace heddle
