#include <fcntl.h>
#include <heddle/examples/finetune/run/folder.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>

namespace heddle::finetune {
namespace {

namespace fs = std::filesystem;

constexpr const char* kCheckpoints = "checkpoints";

// The entries of a folder that are named `prefix`, a number and `suffix`, by number.
std::map<int64_t, fs::path> numbered(const fs::path& folder, const std::string& prefix, const std::string& suffix) {
  std::map<int64_t, fs::path> entries;
  if (!fs::is_directory(folder)) return entries;
  for (const fs::path& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.filename().string();
    if (!name.starts_with(prefix)) continue;
    int64_t number = 0;
    const auto [end, fault] = std::from_chars(name.data() + prefix.size(), name.data() + name.size(), number);
    if (fault == std::errc() && end == suffix) entries[number] = entry;
  }
  return entries;
}

fs::path choose(const TrainConfig& train, const std::string& name) {
  if (train.output_dir) return *train.output_dir;
  const std::map<int64_t, fs::path> runs = numbered("runs", name + "-", "");
  if (train.resume && !runs.empty()) return runs.rbegin()->second;
  return fs::path("runs") / (name + "-" + std::to_string(runs.empty() ? 1 : runs.rbegin()->first + 1));
}

}  // namespace

RunFolder::RunFolder(const TrainConfig& train, const std::string& name) : path_(choose(train, name)) {
  const auto holds = [&](const char* entry) { return fs::exists(path_ / entry); };
  const auto fault = [&](const std::string& cause) {
    return std::runtime_error("train.output_dir " + path_.string() + " " + cause);
  };
  if (!train.overwrite && !train.resume &&
      std::ranges::any_of(std::array{"config.yaml", "metrics.jsonl", "model", kCheckpoints}, holds)) {
    throw fault("already holds a run; name another folder, or set train.resume=true or train.overwrite=true");
  }
  if (!train.overwrite && holds("model") && checkpoints().empty()) {
    throw fault(
        "holds a finished model, but no checkpoint to resume; to go on from its weights, name it in model.pretrained");
  }
  std::error_code error;
  fs::create_directories(path_, error);
  if (error) throw fault("cannot be made: " + error.message());
  // The system drops the lock when the process ends, however it does. A file system without locks goes without.
  lock_ = open(path_.c_str(), O_RDONLY | O_CLOEXEC);
  if (flock(lock_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    close(lock_);
    throw fault("is in use by a run that is still going");
  }
}

RunFolder::~RunFolder() {
  rmdir(path_.c_str());  // if the run ended before it wrote anything
  close(lock_);
}

fs::path RunFolder::checkpoint_at(int64_t step) const {
  return path_ / kCheckpoints / ("step-" + std::to_string(step) + ".safetensors");
}

std::vector<fs::path> RunFolder::checkpoints() const {
  std::vector<fs::path> files;
  for (const auto& [step, file] : numbered(path_ / kCheckpoints, "step-", ".safetensors")) files.push_back(file);
  return files;
}

void RunFolder::prune_checkpoints(int64_t kept) const {
  const std::vector<fs::path> files = checkpoints();
  for (int64_t i = 0; i < std::ssize(files) - kept; ++i) fs::remove(files[i]);
  for (const auto& [step, file] : numbered(path_ / kCheckpoints, "step-", ".safetensors.partial")) fs::remove(file);
}

}  // namespace heddle::finetune
