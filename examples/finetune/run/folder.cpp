#include <fcntl.h>
#include <heddle/core/files.h>
#include <heddle/examples/finetune/run/folder.h>
#include <heddle/examples/finetune/tasks/keys.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <ranges>
#include <span>

namespace heddle::finetune {
namespace {

namespace fs = std::filesystem;

constexpr const char* kCheckpoints = "checkpoints";
constexpr const char* kModel = "model";
constexpr const char* kAdapter = "adapter";
constexpr const char* kDraft = "model.partial";
constexpr const char* kConfigBesideTheUsers = "config.resolved.yaml";
// A run writes these too. The last two mark a folder as a run's, so they are the last to be removed.
constexpr std::array kReports{"reconstructions.png", "loss.svg", "held_out.jsonl", "metrics.jsonl"};

// Returns the entries of a folder that are named `prefix`, a number and `suffix`, by number.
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

std::vector<fs::path> checkpoints_in(const fs::path& folder) {
  std::vector<fs::path> files;
  for (const auto& [step, file] : numbered(folder / kCheckpoints, "step-", ".safetensors")) files.push_back(file);
  return files;
}

bool holds_a_run(const fs::path& folder) {
  return !checkpoints_in(folder).empty() ||
         (fs::exists(folder / "metrics.jsonl") && fs::exists(folder / "held_out.jsonl"));
}

// Returns the name of something in the folder that a run would replace.
std::optional<std::string> file_in_the_way(const fs::path& folder) {
  std::vector<fs::path> names(kReports.begin(), kReports.end());
  names.emplace_back(kConfigBesideTheUsers);
  for (const char* name : kModelFiles) names.push_back(fs::path(kModel) / name);
  for (const char* name : kAdapterFiles) names.push_back(fs::path(kAdapter) / name);
  for (const fs::path& name : names) {
    if (fs::exists(folder / name) && !fs::is_empty(folder / name)) return name.string();
  }
  for (const char* name : {kModel, kAdapter, kCheckpoints}) {
    if (fs::exists(folder / name) && !fs::is_directory(folder / name)) return name;
  }
  return std::nullopt;
}

// A run's own config names its prepared data, and has no comments and no layout but the YAML writer's.
bool is_written_by_a_run(const fs::path& config) {
  try {
    const yaml::Node document = yaml::load(config);
    return text_at(document, "data.prepared") && text_at(document, "train.keep_checkpoints") &&
           document.dump() == read_text(config);
  } catch (const yaml::Error&) {
    return false;
  }
}

fs::path choose_config_file(const fs::path& folder) {
  const fs::path usual = folder / "config.yaml";
  const bool is_free = !fs::exists(fs::symlink_status(usual)) || (holds_a_run(folder) && is_written_by_a_run(usual));
  return is_free && !fs::exists(folder / kConfigBesideTheUsers) ? usual : folder / kConfigBesideTheUsers;
}

// The folder itself stays if the user has put something else there.
void remove_files(const fs::path& folder, std::span<const char* const> names) {
  for (const char* name : std::views::reverse(names)) fs::remove(folder / name);
  rmdir(folder.c_str());
}

void replace_files(const fs::path& folder, std::span<const char* const> names, const RunFolder::Save& save) {
  const fs::path draft = folder.parent_path() / kDraft;
  fs::remove_all(draft);
  try {
    save(draft);
  } catch (...) {
    fs::remove_all(draft);
    throw;
  }
  remove_files(folder, names);
  if (!fs::exists(folder)) return fs::rename(draft, folder);
  // The user's own files are in there, or it is a link, perhaps to another disk.
  for (const char* name : names) {
    if (fs::exists(draft / name)) fs::copy_file(draft / name, folder / name);
  }
  fs::remove_all(draft);
}

}  // namespace

RunFolder::RunFolder(const TrainConfig& train, const std::string& name) : path_(choose(train, name)) {
  const auto holds = [&](const char* entry) { return fs::exists(path_ / entry); };
  const auto fault = [&](const std::string& cause) {
    return std::runtime_error("train.output_dir " + path_.string() + " " + cause);
  };
  if (!train.overwrite && !train.resume &&
      std::ranges::any_of(std::array{"metrics.jsonl", kModel, kCheckpoints}, holds)) {
    throw fault("already holds a run; name another folder, or set train.resume=true or train.overwrite=true");
  }
  if (const auto file = holds_a_run(path_) ? std::nullopt : file_in_the_way(path_)) {
    throw fault("holds " + *file + ", which is no part of a run and would be replaced; name another folder");
  }
  if (!train.overwrite && holds("model/config.json") && checkpoints().empty()) {
    throw fault(
        "holds a finished model, but no checkpoint to resume; to go on from its weights, name it in model.pretrained");
  }
  config_file_ = choose_config_file(path_);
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
  rmdir(path_.c_str());  // This succeeds if the run ended before it wrote anything.
  close(lock_);
}

fs::path RunFolder::checkpoint_at(int64_t step) const {
  return path_ / kCheckpoints / ("step-" + std::to_string(step) + ".safetensors");
}

std::vector<fs::path> RunFolder::checkpoints() const { return checkpoints_in(path_); }

std::optional<fs::path> RunFolder::checkpoint_to_resume(const TrainConfig& train, const std::string& name) {
  const std::vector<fs::path> files = train.resume ? checkpoints_in(choose(train, name)) : std::vector<fs::path>();
  return files.empty() ? std::nullopt : std::optional(files.back());
}

void RunFolder::prune_checkpoints(int64_t kept) const {
  const std::vector<fs::path> files = checkpoints();
  for (int64_t i = 0; i < std::ssize(files) - kept; ++i) fs::remove(files[i]);
  for (const auto& [step, file] : numbered(path_ / kCheckpoints, "step-", ".safetensors.partial")) fs::remove(file);
}

bool RunFolder::has_as_model(const fs::path& folder) const {
  std::error_code absent;
  return fs::equivalent(folder, path_ / kModel, absent);
}

void RunFolder::remove_earlier_run(const std::optional<fs::path>& origin) const {
  if (!origin || !has_as_model(*origin)) remove_files(path_ / kModel, kModelFiles);
  remove_files(path_ / kAdapter, kAdapterFiles);
  fs::remove_all(path_ / kDraft);
  prune_checkpoints(0);
  for (const char* name : kReports) fs::remove(path_ / name);
}

void RunFolder::write_config(const std::string& text) const { write_file(config_file_, text); }

void RunFolder::write_model(const Save& save) const { replace_files(path_ / kModel, kModelFiles, save); }

void RunFolder::write_adapter(const Save& save) const { replace_files(path_ / kAdapter, kAdapterFiles, save); }

}  // namespace heddle::finetune
