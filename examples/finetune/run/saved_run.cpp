#include <heddle/examples/finetune/run/saved_run.h>
#include <heddle/examples/finetune/tasks/keys.h>
#include <heddle/training/safetensors.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <ranges>

namespace heddle::finetune {
namespace {

namespace fs = std::filesystem;

// A run spells out every key, and names its prepared data.
bool is_resolved(const yaml::Node& config) {
  return text_at(config, "data.prepared") && text_at(config, "train.keep_checkpoints");
}

bool is_result_of_step(const fs::path& result, const fs::path& run, int64_t step) {
  const fs::path scores = result / saved::kModelScores;
  // Releases 0.1 and 0.2 wrote no scores. They saved the model after the checkpoint of their last step.
  if (!fs::exists(scores)) {
    const yaml::Node config = config_of_latest_checkpoint(run);
    return text_at(config, "train.steps") && find_key(config, "train.steps")->as_integer() == step;
  }
  // A model whose scores are not in the log is an earlier run's, which this run started from.
  const fs::path log = run / saved::kHeldOut;
  const auto own = nlohmann::ordered_json::parse(read_text(scores));
  const nlohmann::ordered_json last = own.value("last", own);
  return last.at("step") >= step && (!fs::exists(log) || read_text(log).find(last.dump()) != std::string::npos);
}

// `train.steps` replaces `train.epochs`, without which `train.save: best` needs `train.eval_every`.
std::string command_to_finish(const fs::path& run, int64_t step) {
  const fs::path file = config_file_of(run);
  const yaml::Node config = fs::exists(file) ? yaml::load(file) : yaml::Node();
  const bool needs_period =
      text_at(config, "train.save") == "best" && text_at(config, "train.eval_every").value_or("0") == "0";
  return c10::str("heddle-finetune ", file.string(), " train.resume=true train.steps=", step,
                  needs_period ? c10::str(" train.eval_every=", step) : "");
}

}  // namespace

NumberedPaths numbered_entries(const fs::path& folder, const std::string& prefix, const std::string& suffix) {
  NumberedPaths entries;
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

NumberedPaths checkpoints_of(const fs::path& run) {
  return numbered_entries(run / saved::kCheckpoints, "step-", ".safetensors");
}

NumberedPaths runs_of(const std::string& name) { return numbered_entries("runs", name + "-", ""); }

std::optional<fs::path> earlier_run_of(const yaml::Node& document, const std::string& name) {
  const NumberedPaths runs = runs_of(name);
  const auto latest_first = std::views::reverse(runs);
  const auto found = std::ranges::find_if(latest_first, [&](const auto& run) {
    const fs::path file = config_file_of(run.second);
    if (!fs::exists(file)) return false;
    const yaml::Node saved_config = yaml::load(file);
    return std::ranges::all_of(std::array{"data.path", "model.pretrained", "train.initial_weights"},
                               [&](const char* key) { return path_at(saved_config, key) == path_at(document, key); });
  });
  return found == latest_first.begin() || found == latest_first.end() ? std::nullopt : std::optional(found->second);
}

bool holds_a_run(const fs::path& folder) {
  return !checkpoints_of(folder).empty() ||
         (fs::exists(folder / saved::kMetrics) && fs::exists(folder / saved::kHeldOut));
}

fs::path config_file_of(const fs::path& run) {
  return run / (fs::exists(run / saved::kConfigBesideTheUsers) ? saved::kConfigBesideTheUsers : saved::kConfig);
}

// A run's config has no comments, and no layout but the YAML writer's.
bool is_written_by_a_run(const fs::path& config) try {
  if (!fs::is_regular_file(config)) return false;  // A pipe can be read only once.
  const yaml::Node document = yaml::load(config);
  return is_resolved(document) && document.dump() == read_text(config);
} catch (const yaml::Error&) {
  return false;
}

std::optional<fs::path> run_of_config(const fs::path& config) {
  const fs::path folder = config.has_parent_path() ? config.parent_path() : ".";
  const bool has_the_name = config.filename() == saved::kConfig || config.filename() == saved::kConfigBesideTheUsers;
  return has_the_name && is_resolved(yaml::load(config)) && holds_a_run(folder) ? std::optional(folder) : std::nullopt;
}

yaml::Node config_of_latest_checkpoint(const fs::path& run) try {
  const NumberedPaths checkpoints = checkpoints_of(run);
  if (checkpoints.empty()) return {};
  return yaml::parse(load_safetensors_metadata(checkpoints.rbegin()->second)["notes/config"]);
} catch (const std::runtime_error&) {
  return {};
}

std::optional<fs::path> result_of(const fs::path& run) {
  if (fs::exists(run / saved::kModel / "config.json")) return run / saved::kModel;
  if (fs::exists(run / saved::kAdapter / "adapter_config.json")) return run / saved::kAdapter;
  return std::nullopt;
}

void require_latest_model(const fs::path& run) {
  const NumberedPaths checkpoints = checkpoints_of(run);
  if (checkpoints.empty()) return;
  const int64_t step = checkpoints.rbegin()->first;
  const fs::path result = result_of(run).value_or(run / saved::kModel);
  TORCH_CHECK(is_result_of_step(result, run, step), run.string(), " has trained to step ", step,
              " since its model was saved; finish it with `", command_to_finish(run, step), "`, or name ",
              result.string(), " to use the older model");
}

}  // namespace heddle::finetune
