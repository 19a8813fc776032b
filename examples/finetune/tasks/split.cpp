#include <c10/util/hash.h>
#include <heddle/examples/finetune/tasks/epochs.h>
#include <heddle/examples/finetune/tasks/keys.h>
#include <heddle/examples/finetune/tasks/split.h>
#include <heddle/training/safetensors.h>
#include <torch/torch.h>

#include <span>

namespace heddle::finetune {
namespace {

constexpr const char* kSplitRemedy =
    "; put the data back, set data.eval_path, or start another run with this one as model.pretrained";

template <typename Number>
std::span<const Number> numbers_in(const torch::Tensor& vector) {
  return {static_cast<const Number*>(vector.const_data_ptr()), static_cast<size_t>(vector.numel())};
}

/// Returns each row's number of tokens, or each image's number of pixels. A stream has no rows.
torch::Tensor row_sizes_of(const DataSource& data) {
  if (std::filesystem::exists(data.file("lengths.bin"))) return data.map("lengths.bin", torch::kInt);
  if (!std::filesystem::exists(data.file("sizes.json"))) return torch::empty({0}, torch::kInt);
  std::vector<int32_t> areas;
  for (const nlohmann::json& size : read_json(data.file("sizes.json")))
    areas.push_back(size.at(0).get<int32_t>() * size.at(1).get<int32_t>());
  return torch::tensor(areas, torch::kInt);
}

/// Returns the note of a split by position: the number of rows, and a digest by which to know them again.
nlohmann::json positions_of(const torch::Tensor& sizes) {
  const std::string bytes(static_cast<const char*>(sizes.const_data_ptr()), sizes.nbytes());
  return {{"rows", sizes.numel()}, {"digest", c10::sha1(bytes).str()}};
}

bool starts_with_rows(const DataSource& data, const nlohmann::json& positions) {
  const auto rows = positions.at("rows").get<int64_t>();
  return rows > 1 && positions_of(row_sizes_of(data).slice(0, 0, rows)) == positions;
}

std::optional<DataSource> prepared_data_of(const yaml::Node& config) {
  const std::optional<std::string> folder = path_at(config, "data.prepared");
  return folder && std::filesystem::is_directory(*folder) ? std::optional(DataSource(*folder)) : std::nullopt;
}

/// Returns the tokens by which a place in a stream is known.
std::vector<int32_t> landmark_at(const torch::Tensor& tokens, int64_t first, int64_t end) {
  constexpr int64_t kLandmark = 64;
  const torch::Tensor part = tokens.slice(0, first, std::min(first + kLandmark, end));
  return {part.const_data_ptr<int32_t>(), part.const_data_ptr<int32_t>() + part.numel()};
}

/// Returns the note of a split that holds out the last whole windows of a stream, whose targets start at `first`.
nlohmann::json last_windows_of(const torch::Tensor& tokens, int64_t first, int64_t length, const DataSource& data) {
  const int64_t count = (tokens.numel() - first) / length;
  const int64_t held_out = data.held_out_of(count);
  TORCH_CHECK(count > held_out, "the text has ", tokens.numel(), " tokens, but data.sequence_length = ", length,
              " needs at least ", (2 * length) + first, ": one window to train on and one to hold out");
  const int64_t border = first + ((count - held_out) * length);
  return {{"first", border},
          {"size", held_out * length},
          {"fraction", data.held_out()},
          {"landmark", landmark_at(tokens, border, first + (count * length))},
          {"opening", landmark_at(tokens, 0, border)}};
}

/// Returns where a noted stretch starts in a stream that may have changed since.
std::optional<int64_t> find_stretch(const torch::Tensor& tokens, const nlohmann::json& stretch) {
  const auto landmark = stretch.at("landmark").get<std::vector<int32_t>>();
  const auto first = stretch.at("first").get<int64_t>();
  if (landmark_at(tokens, first, first + std::ssize(landmark)) == landmark) return first;
  const std::span<const int32_t> all = numbers_in<int32_t>(tokens);
  const auto found = std::ranges::find_end(all, landmark);
  return found.empty() ? std::nullopt : std::optional<int64_t>(found.begin() - all.begin());
}

}  // namespace

Split::Split(DataSource data, const DataNotes& resumed, const ModelSource& model) : data_(std::move(data)) {
  if (resumed.split) {
    note_ = nlohmann::json::parse(*resumed.split);
  } else if (resumed.config) {
    note_["released"] = true;
    released_data_ = prepared_data_of(yaml::parse(*resumed.config));
  } else if (!resumed.earlier_run.empty()) {
    pretrained_run_ = resumed.earlier_run;
  } else if (model.is_pretrained()) {
    pretrained_run_ = std::filesystem::canonical(model.folder()).parent_path();
  }
}

// A run that trains an earlier run's model on the same rows must not score on those that the model has seen.
void Split::follow_pretrained_run(const std::filesystem::path& run) try {
  std::error_code absent;
  for (const auto& file : std::filesystem::directory_iterator(run / "checkpoints", absent)) {
    if (file.path().extension() != ".safetensors") continue;
    const Metadata header = load_safetensors_metadata(file.path());
    if (!header.contains("notes/config")) continue;
    const yaml::Node config = yaml::parse(header.at("notes/config"));
    if (path_at(config, "data.path") != data_.path()) return;
    const nlohmann::json positions =
        header.contains("notes/split")
            ? nlohmann::json::parse(header.at("notes/split")).value("positions", nlohmann::json())
            : positions_of(row_sizes_of(prepared_data_of(config).value_or(data_)));
    if (!positions.is_null() && starts_with_rows(data_, positions)) note_["positions"] = positions;
    return;
  }
} catch (const std::exception&) {
  return;  // A damaged checkpoint does not keep the model beside it from being used.
}

Split::Rows Split::of_rows() {
  const int64_t count = row_sizes_of(data_).numel();
  if (data_.evaluation()) return {shuffled(count), torch::empty({0}, torch::kInt)};
  TORCH_CHECK(count > 1, "the data has one example, but needs one to train on and one to hold out");
  if (pretrained_run_) follow_pretrained_run(*pretrained_run_);
  if (is_released() || note_.contains("positions") || !std::filesystem::exists(data_.file("hashes.bin")))
    return by_position(count);
  return by_hash(count);
}

Split::Rows Split::by_hash(int64_t count) {
  const torch::Tensor file = data_.map("hashes.bin", torch::kInt);
  data_.require_agreement(file.numel() == count);
  const torch::Tensor hashes = file.to(torch::kLong).bitwise_and_(int64_t{UINT32_MAX});
  const auto lowest = hashes.min().item<int64_t>();
  const auto highest = hashes.max().item<int64_t>();
  if (lowest == highest && !note_.contains("limit")) return by_position(count);
  // In a small table, the limit moves so that each side has a row. It never rises for a resumed run.
  if (note_.value("fraction", 0.0) != data_.held_out()) {
    const auto share = static_cast<int64_t>(std::ldexp(data_.held_out(), 32));
    const int64_t fitted = std::clamp(share, std::min(lowest + 1, highest), highest);
    note_["limit"] = std::min(note_.value("limit", fitted), fitted);
    note_["fraction"] = data_.held_out();
  }
  const auto limit = note_.at("limit").get<int64_t>();
  TORCH_CHECK(lowest < limit && limit <= highest, "train.resume: the data has no row left ",
              lowest < limit ? "that the run may train on" : "of those that the run holds out", kSplitRemedy);

  // Held-out rows come first, by their hashes, so the few that an evaluation may take stay the same too.
  const torch::Tensor drawn = shuffled(count);
  const torch::Tensor keys = hashes.index_select(0, drawn).clamp_max_(limit);
  const torch::Tensor order = drawn.index_select(0, torch::argsort(keys, /*stable=*/true, /*dim=*/0));
  const auto held_out = hashes.lt(limit).sum().item<int64_t>();
  return {order.slice(0, held_out), order.slice(0, 0, held_out)};
}

Split::Rows Split::by_position(int64_t count) {
  if (!note_.contains("positions")) note_["positions"] = positions_of(row_sizes_of(released_data_.value_or(data_)));
  TORCH_CHECK(starts_with_rows(data_, note_["positions"]),
              "train.resume: this run holds out rows by their position, so rows may only be added at the data's end",
              kSplitRemedy);
  const auto known = note_["positions"].at("rows").get<int64_t>();
  const torch::Tensor order = shuffled(known);
  const int64_t held_out = data_.held_out_of(known);
  return {torch::cat({order.slice(0, held_out), torch::arange(known, count, torch::kInt)}),
          order.slice(0, 0, held_out)};
}

Stretch Split::of_stream(Stretch targets, int64_t length) {
  if (data_.evaluation()) return {targets.end, targets.end};
  const torch::Tensor tokens = data_.map("tokens.bin", torch::kInt);
  nlohmann::json& stretch = note_["stretch"];
  if (stretch.is_null())
    stretch =
        last_windows_of(released_data_.value_or(data_).map("tokens.bin", torch::kInt), targets.first, length, data_);
  if (const std::optional<int64_t> first = find_stretch(tokens, stretch); first && *first > targets.first) {
    stretch["first"] = *first;
  } else {
    const auto opening = stretch.at("opening").get<std::vector<int32_t>>();
    TORCH_CHECK(landmark_at(tokens, 0, std::ssize(opening)) != opening,
                "train.resume: the text has lost the start of the part that the run holds out", kSplitRemedy);
    stretch = last_windows_of(tokens, targets.first, length, data_);  // A wholly new text is split anew.
  }
  const double share = std::min(data_.held_out() / stretch.at("fraction").get<double>(), 1.0);
  const auto first = stretch.at("first").get<int64_t>();
  const auto size = static_cast<int64_t>(std::ceil(share * stretch.at("size").get<double>()));
  return {first, std::min(first + size, targets.end)};
}

}  // namespace heddle::finetune
