#include <heddle/examples/finetune/run/folder.h>
#include <heddle/examples/finetune/run/launch.h>
#include <heddle/examples/finetune/run/memory_report.h>
#include <heddle/examples/finetune/run/preparation.h>
#include <heddle/examples/finetune/run/provenance.h>
#include <heddle/examples/finetune/run/run.h>
#include <heddle/examples/finetune/run/saved_run.h>
#include <heddle/examples/finetune/run/tuned_weights.h>
#include <heddle/examples/finetune/tasks/keys.h>
#include <heddle/examples/support/program.h>

#include <algorithm>
#include <iostream>

namespace {

namespace finetune = heddle::finetune;
namespace yaml = heddle::yaml;

constexpr const char* kUsage =
    R"(usage: heddle-finetune CONFIG [key.path=value ...] [--gpus=N] [--print-config | --plan | --prepare-only]

Trains the model that the YAML file CONFIG describes. Each key.path=value replaces one of its values.
--gpus=N prepares the data, and then starts a rank on each of N GPUs of this machine, with torchrun.
--fallback=OTHER trains the config OTHER in place of CONFIG if that one's model cannot be downloaded.
--print-config prints the config with every default filled in, and stops.
--plan prints the memory that the run will take, and how it will fit, and stops. It reads no weights.
--prepare-only fetches the model and prepares the data, prints the key.path=value that names the result, and stops.
)";

enum class Goal : uint8_t { kTrain, kPrintConfig, kPlan, kPrepare };

bool is_assigned(const std::string& key, const std::vector<std::string>& overrides) {
  return std::ranges::any_of(overrides,
                             [&](const std::string& assignment) { return assignment.starts_with(key + "="); });
}

// A key on the command line also replaces a key of the file that it would otherwise conflict with.
void drop_replaced_keys(yaml::Node& document, const std::vector<std::string>& overrides) {
  for (const auto& [key, replaced] : {std::pair<std::string, std::string>{"train.epochs", "train.steps"},
                                      {"train.steps", "train.epochs"},
                                      {"model.pretrained", "train.initial_weights"}}) {
    const bool replaces = is_assigned(key, overrides) && !is_assigned(replaced, overrides) &&
                          finetune::text_at(document, key) && finetune::text_at(document, replaced);
    if (replaces) document.apply_override(replaced + "=null");
  }
}

// Sets `train.output_dir` where the config's latest folder in runs/ is not the one that `train.resume` means.
void choose_run_to_resume(yaml::Node& document, const std::filesystem::path& file) {
  const yaml::Node* const resumes = finetune::find_key(document, "train.resume");
  if (resumes == nullptr || !resumes->as_bool()) return;
  const std::optional<std::string> named = finetune::text_at(document, "train.output_dir");
  // A run's own config resumes the folder that it lies in, even one that has been moved or copied, unless its
  // `train.output_dir` has been edited since.
  std::optional<std::filesystem::path> run = finetune::run_of_config(file);
  if (named && (!run || named != finetune::text_at(finetune::config_of_latest_checkpoint(*run), "train.output_dir")))
    return;
  if (!run) run = finetune::earlier_run_of(document, file.stem().string());
  if (run) document.apply_override("train.output_dir=" + run->string());
}

// Returns the config of the checkpoint that the run resumes from, which is null if there is none.
yaml::Node resumed_config(const yaml::Node& document, const std::string& name) {
  yaml::Node train_alone;
  if (const yaml::Node* train = document.find("train")) train_alone.set("train", *train);
  const auto checkpoint = finetune::RunFolder::checkpoint_to_resume(finetune::RunConfig(train_alone).train, name);
  return checkpoint ? finetune::config_of_latest_checkpoint(checkpoint->parent_path().parent_path()) : yaml::Node();
}

// Prepared data is binding when the user has chosen it: then it is used or refused. Otherwise it is only what a run
// has noted in its config, and gives way to any change.
bool is_prepared_data_binding(const yaml::Node& as_saved, const yaml::Node& document,
                              const std::vector<std::string>& overrides) {
  return is_assigned("data.prepared", overrides) ||
         (!finetune::text_at(as_saved, "data.path") && finetune::names_data_only_as_prepared(document));
}

bool uses_prepared_data(const yaml::Node& document, bool is_binding) {
  using Verdict = finetune::Freshness::Verdict;
  const std::optional<std::string> folder = finetune::path_at(document, "data.prepared");
  if (!folder) return false;
  const auto [verdict, reason] = finetune::freshness_of(document);
  const std::string finding = "data.prepared " + *folder + " " + reason;
  if (is_binding && verdict == Verdict::kOtherData) {
    throw std::runtime_error(finding + "; with data.prepared=null, the run prepares data.path itself");
  }
  const bool uses = is_binding || verdict == Verdict::kCurrent;
  if (!reason.empty()) {
    const char* const anew =
        finetune::text_at(document, "data.path") ? "data.path is prepared anew" : "the built-in data is prepared";
    std::cerr << "heddle-finetune: " << heddle::programs::printable(finding) << "; "
              << (uses ? "this run uses it" : anew) << '\n';
  }
  return uses;
}

// A model that cannot be fetched shows only the keys that the config gives it.
yaml::Node printed_config(const yaml::Node& document) try {
  yaml::Node resolved = finetune::RunConfig(finetune::with_hub_config(document)).resolved();
  resolved.apply_override("data.prepared=" + finetune::path_at(document, "data.prepared").value_or("null"));
  return resolved;
} catch (const finetune::PreparationFailed&) {
  yaml::Node resolved = finetune::RunConfig(document).resolved();
  resolved.set("model", *document.find("model"));
  return resolved;
}

// The longest example sets a language model's length, unless the config does, and a classifier's in any case. Under
// LoRA, the user's data also decides whether rows of a pretrained embedding train.
bool plans_without_data(const yaml::Node& document) {
  const std::string task = finetune::text_at(document, "task").value_or("language_modelling");
  if (task != "language_modelling") return task == "autoencoder";
  const yaml::Node* const lora = finetune::find_key(document, "model.lora");
  const bool may_train_rows = lora != nullptr && lora->kind() != yaml::Node::Kind::kNull &&
                              finetune::text_at(document, "model.pretrained") &&
                              finetune::text_at(document, "data.path");
  return finetune::text_at(document, "data.sequence_length") && !may_train_rows;
}

int carry_out(Goal goal, int ranks, const std::filesystem::path& file, std::vector<std::string> overrides) {
  const yaml::Node as_saved = yaml::load(file);
  if (as_saved.kind() == yaml::Node::Kind::kNull) throw std::runtime_error(file.string() + " is empty");
  yaml::Node document = as_saved;
  // Releases 0.1 and 0.2 saved the order to overwrite, which was meant for the run before theirs.
  if (finetune::run_of_config(file) || finetune::is_written_by_a_run(file)) {
    document.apply_override("train.overwrite=false");
  }
  for (const std::string& assignment : overrides) heddle::programs::apply_argument(document, assignment);
  drop_replaced_keys(document, overrides);
  finetune::expand_tuned_weights(document);
  if (!is_assigned("train.output_dir", overrides)) choose_run_to_resume(document, file);
  const bool is_binding = is_prepared_data_binding(as_saved, document, overrides);
  if (!is_binding && finetune::need_other_data(as_saved, document)) document.apply_override("data.prepared=null");
  const std::string name = file.stem().string();
  const yaml::Node resumed = resumed_config(document, name);
  finetune::inherit_sequence_length(document, resumed);
  if (!is_assigned("data.prepared", overrides)) finetune::inherit_prepared_data(document, resumed);

  if (goal == Goal::kPrintConfig) {
    heddle::programs::print_result(printed_config(document).dump());
    return 0;
  }
  if (goal == Goal::kPrepare || !uses_prepared_data(document, is_binding)) {
    document.apply_override("data.prepared=null");
    if (goal == Goal::kPlan && plans_without_data(document)) {
      document = finetune::with_hub_config(document);
    } else {
      document.apply_override("data.prepared=" + finetune::prepare(document, name));
    }
  }
  finetune::RunConfig config(document);
  if (resumed.kind() == yaml::Node::Kind::kNull) finetune::require_tokenizer_of_base(document);
  if (goal == Goal::kPlan) {
    finetune::check_without_weights(config, ranks, name, finetune::path_at(document, "data.prepared").has_value());
    const finetune::MemoryLimit limit = finetune::memory_limit_to_plan_for(config.train, ranks);
    heddle::programs::print_result(finetune::details_of(finetune::plan_memory(config, limit)));
    return 0;
  }
  if (finetune::lacks_weights(document)) {
    if (goal == Goal::kTrain) finetune::require_room(config, ranks);
    finetune::fetch_weights(document);
  }
  const std::string prepared = "data.prepared=" + finetune::path_at(document, "data.prepared").value_or("null");
  if (goal == Goal::kPrepare) {
    heddle::programs::print_result(prepared + '\n');
    return 0;
  }
  if (ranks == 1) return finetune::train(config, name);
  overrides.insert(overrides.begin(), file.string());
  overrides.push_back(prepared);
  finetune::launch_ranks(ranks, overrides);
}

void announce_fallback(const std::string& file, const std::string& fallback) {
  const std::string model = finetune::text_at(yaml::load(file), "model.pretrained").value_or("what " + file + " needs");
  std::cerr << heddle::programs::printable("heddle-finetune: " + model +
                                           " cannot be downloaded, so this run trains another config: " + fallback)
            << '\n';
}

}  // namespace

// NOLINTNEXTLINE(bugprone-exception-escape): `report` parses only what it has just written
int main(int count, char** arguments) try {
  std::string file;
  std::vector<std::string> overrides;
  std::string gpus = "1";
  std::string fallback;
  CLI::App app("", "heddle-finetune");
  app.add_option("config", file)->required();
  app.add_option("overrides", overrides);
  app.add_option("--gpus", gpus)->take_last();
  app.add_option("--fallback", fallback);
  const CLI::Option* const print = app.add_flag("--print-config");
  const CLI::Option* const plan = app.add_flag("--plan");
  const CLI::Option* const prepare = app.add_flag("--prepare-only");
  return heddle::programs::run_program(app, kUsage, count, arguments, [&] {
    Goal goal = Goal::kTrain;
    for (const CLI::Option* given : app.parse_order()) {
      if (given == print) goal = Goal::kPrintConfig;
      if (given == plan) goal = Goal::kPlan;
      if (given == prepare) goal = Goal::kPrepare;
    }
    const int ranks = finetune::parse_rank_count(gpus);
    try {
      return carry_out(goal, ranks, file, overrides);
    } catch (const finetune::PreparationFailed& failure) {
      if (fallback.empty() || failure.status != finetune::PreparationFailed::kUnreachable) throw;
    }
    announce_fallback(file, fallback);
    return carry_out(goal, ranks, fallback, overrides);
  });
} catch (const finetune::PreparationFailed& failure) {
  return failure.status;
} catch (const std::exception& error) {
  return heddle::programs::report("heddle-finetune", error);
}
