#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <fcntl.h>
#include <heddle/examples/finetune/tasks/data_source.h>
#include <heddle/examples/finetune/tasks/keys.h>
#include <sys/mman.h>
#include <unistd.h>

#include <system_error>

namespace heddle::finetune {

void DataSource::describe(yaml::Fields& data) {
  describe_path(data, "path", path_);
  describe_path(data, "eval_path", eval_path_);
  data.optional("held_out", held_out_);
  data.check(held_out_ > 0 && held_out_ < 1, "held_out", "must be a fraction between 0 and 1");
  describe_path(data, "prepared", prepared_);
}

void DataSource::describe_text(yaml::Fields& data) {
  describe(data);
  data.optional("encoding", encoding_);
  data.optional("text_column", text_column_);
}

int64_t DataSource::held_out_of(int64_t count) const {
  return std::max<int64_t>(static_cast<int64_t>(held_out_ * static_cast<double>(count)), 1);
}

int64_t DataSource::scored_of(int64_t count, int64_t batch_size, int64_t batches) const {
  return eval_path_ ? count : std::min(count, batch_size * std::min(batches, count));
}

std::optional<DataSource> DataSource::evaluation() const {
  return eval_path_ ? std::optional(DataSource(file("eval"))) : std::nullopt;
}

std::filesystem::path DataSource::file(const std::string& name) const {
  if (!prepared_) throw std::logic_error("the run has not been prepared");
  return std::filesystem::path(*prepared_) / name;
}

// at::from_file would map the file for writing, which Linux refuses for one that is larger than memory.
at::Tensor DataSource::map(const std::string& name, at::ScalarType type) const {
  const std::filesystem::path path = file(name);
  std::error_code error;
  const size_t bytes = std::filesystem::file_size(path, error);
  if (error) throw std::system_error(error, "cannot read " + path.string());
  if (bytes == 0) return at::empty({0}, type);
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  void* const start = descriptor < 0 ? MAP_FAILED : mmap(nullptr, bytes, PROT_READ, MAP_PRIVATE, descriptor, 0);
  error.assign(errno, std::generic_category());
  close(descriptor);
  if (start == MAP_FAILED) throw std::system_error(error, "cannot read " + path.string());
  const auto count = static_cast<int64_t>(bytes / c10::elementSize(type));
  return at::from_blob(start, {count}, [bytes](void* mapped) { munmap(mapped, bytes); }, at::TensorOptions(type));
}

std::vector<int64_t> DataSource::tokens_listed_in(const std::string& name) const {
  if (!std::filesystem::exists(file(name))) return {};
  return read_json(file(name)).get<std::vector<int64_t>>();
}

void DataSource::require_agreement(bool agree) const {
  TORCH_CHECK(agree, "the prepared files in ", file("").string(), " do not agree with each other; remove that folder");
}

}  // namespace heddle::finetune
