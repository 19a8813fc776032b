#include <fcntl.h>
#include <heddle/core/files.h>
#include <heddle/examples/finetune/run/folder.h>
#include <heddle/examples/finetune/run/saved_run.h>
#include <heddle/examples/finetune/tasks/keys.h>
#include <heddle/models/adapter_files.h>
#include <heddle/models/saving.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <iostream>

namespace heddle::finetune {
namespace {

namespace fs = std::filesystem;

// The last two mark a folder as a run's, so they are the last to be removed.
constexpr std::array kReports{"reconstructions.png", "loss.svg", saved::kHeldOut, saved::kMetrics};

std::vector<const char*> model_entries() {
  std::vector<const char*> names = models::text_file_names();
  names.insert(names.end(), {models::kWeightsFile, models::kConfigFile, saved::kModelScores});
  return names;
}

std::vector<const char*> adapter_entries() {
  return {models::kAdapterWeightsFile, models::kAdapterConfigFile, saved::kModelScores, saved::kClasses,
          models::kAdapterNotesFile};
}

FillFolder with_scores(const std::string& scores, const FillFolder& save) {
  return [=](const fs::path& draft) {
    save(draft);
    write_file(draft / saved::kModelScores, scores);
  };
}

fs::path choose(const TrainConfig& train, const std::string& name) {
  if (train.output_dir) return *train.output_dir;
  const NumberedPaths runs = runs_of(name);
  if (train.resume && !runs.empty()) return runs.rbegin()->second;
  return fs::path("runs") / (name + "-" + std::to_string(runs.empty() ? 1 : runs.rbegin()->first + 1));
}

bool has_content(const fs::path& entry) { return fs::exists(entry) && !fs::is_empty(entry); }

// Returns the name of some part of a saved model or adapter in the folder.
std::optional<std::string> saved_result_in(const fs::path& folder) {
  for (const auto& [result, names] :
       {std::pair{saved::kModel, model_entries()}, {saved::kAdapter, adapter_entries()}}) {
    for (const char* name : names) {
      if (has_content(folder / result / name)) return (fs::path(result) / name).string();
    }
  }
  return std::nullopt;
}

// Returns the name of something in the folder that a run would replace.
std::optional<std::string> file_in_the_way(const fs::path& folder) {
  for (const char* name : kReports) {
    if (has_content(folder / name)) return name;
  }
  if (has_content(folder / saved::kConfigBesideTheUsers)) return saved::kConfigBesideTheUsers;
  for (const char* name : {saved::kModel, saved::kAdapter, saved::kCheckpoints}) {
    if (fs::exists(folder / name) && !fs::is_directory(folder / name)) return name;
  }
  return saved_result_in(folder);
}

fs::path choose_config_file(const fs::path& folder) {
  const fs::path file = config_file_of(folder);
  const bool is_free = !fs::exists(fs::symlink_status(file)) || (holds_a_run(folder) && is_written_by_a_run(file));
  return is_free ? file : folder / saved::kConfigBesideTheUsers;
}

}  // namespace

RunFolder::RunFolder(const TrainConfig& train, const std::string& name) : path_(choose(train, name)) {
  const auto holds = [&](const char* entry) { return fs::exists(path_ / entry); };
  const auto fault = [&](const std::string& cause) {
    return std::runtime_error("train.output_dir " + path_.string() + " " + cause);
  };
  if (!train.overwrite && !train.resume &&
      std::ranges::any_of(std::array{saved::kMetrics, saved::kModel, saved::kCheckpoints}, holds)) {
    throw fault(
        "already holds a run; name another folder, or add train.resume=true or train.overwrite=true to the command");
  }
  if (const auto file = holds_a_run(path_) ? std::nullopt : file_in_the_way(path_)) {
    throw fault("holds " + *file + ", which is no part of a run and would be replaced; name another folder");
  }
  if (const auto file = train.overwrite || !checkpoints().empty() ? std::nullopt : saved_result_in(path_)) {
    throw fault("holds a finished run's " + *file +
                ", but no checkpoint to resume; name another folder, and to go on from a saved model, name that in "
                "model.pretrained");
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
  rmdir(path_.c_str());  // The folder is empty only if the run ended before it wrote anything.
  close(lock_);
}

fs::path RunFolder::checkpoint_at(int64_t step) const {
  return path_ / saved::kCheckpoints / ("step-" + std::to_string(step) + ".safetensors");
}

std::vector<fs::path> RunFolder::checkpoints() const {
  std::vector<fs::path> files;
  for (const auto& [step, file] : checkpoints_of(path_)) files.push_back(file);
  return files;
}

std::optional<fs::path> RunFolder::checkpoint_to_resume(const TrainConfig& train, const std::string& name) {
  const NumberedPaths files = train.resume ? checkpoints_of(choose(train, name)) : NumberedPaths();
  return files.empty() ? std::nullopt : std::optional(files.rbegin()->second);
}

void RunFolder::prune_checkpoints(int64_t count, int64_t best_step) const {
  const std::vector<fs::path> files = checkpoints();
  for (int64_t i = 0; i < std::ssize(files) - count; ++i) {
    if (files[i] != checkpoint_at(best_step)) fs::remove(files[i]);
  }
  for (const auto& [step, file] : numbered_entries(path_ / saved::kCheckpoints, "step-", ".safetensors.partial")) {
    fs::remove(file);
  }
}

bool RunFolder::has_as_model(const fs::path& folder) const {
  std::error_code absent;
  return fs::equivalent(folder, path_ / saved::kModel, absent);
}

bool RunFolder::has_as_tuned_weights(const fs::path& weights) const {
  std::error_code absent;
  return fs::equivalent(weights, path_ / saved::kAdapter, absent) ||
         fs::equivalent(fs::canonical(weights).parent_path(), path_ / saved::kCheckpoints, absent);
}

void RunFolder::remove_earlier_run(const std::optional<fs::path>& origin) const {
  if (!origin || !has_as_model(*origin)) clear_folder(path_ / saved::kModel, model_entries());
  clear_folder(path_ / saved::kAdapter, adapter_entries());
  prune_checkpoints(0);
  for (const char* name : kReports) fs::remove(path_ / name);
}

void RunFolder::write_config(const std::string& text) const { write_file(config_file_, text); }

void RunFolder::write_model(const std::string& scores, const FillFolder& save) const {
  replace_folder(path_ / saved::kModel, model_entries(), with_scores(scores, save));
}

void RunFolder::write_adapter(const std::string& scores, const FillFolder& save) const {
  replace_folder(path_ / saved::kAdapter, adapter_entries(), with_scores(scores, save));
}

// The scores of the same weights change with the precision, the device and the data, so the weights are compared.
void RunFolder::write_adapter_alone(const std::string& scores, const FillFolder& save,
                                    const std::optional<fs::path>& origin) const {
  const fs::path model = path_ / saved::kModel;
  const fs::path adapter = path_ / saved::kAdapter;
  if (!fs::exists(model / models::kConfigFile) || (origin && has_as_model(*origin))) return write_adapter(scores, save);
  const auto text_in = [](const fs::path& file) { return fs::exists(file) ? read_text(file) : ""; };
  const std::string models_scores = text_in(model / saved::kModelScores);
  const bool were_saved_together = models_scores == text_in(adapter / saved::kModelScores);
  const std::string merged = were_saved_together ? text_in(adapter / models::kAdapterWeightsFile) : "";
  write_adapter(scores, save);
  if (models_scores == scores || merged == read_text(adapter / models::kAdapterWeightsFile)) {
    return write_file(model / saved::kModelScores, scores);
  }
  clear_folder(model, model_entries());
  std::cout << "model/ was merged from an earlier adapter, so it is removed; to merge this one, resume with "
               "train.merge=true\n";
}

}  // namespace heddle::finetune
