#include <heddle/examples/finetune/run/folder.h>
#include <heddle/examples/finetune/run/log.h>
#include <heddle/examples/finetune/run/memory_report.h>
#include <heddle/examples/finetune/run/resuming.h>
#include <heddle/examples/finetune/run/run.h>
#include <heddle/examples/finetune/run/saved_run.h>
#include <heddle/examples/finetune/run/signals.h>
#include <heddle/examples/finetune/run/stop_vote.h>
#include <heddle/examples/finetune/run/trainer.h>
#include <heddle/examples/finetune/run/tuned_weights.h>
#include <heddle/examples/finetune/tasks/keys.h>
#include <heddle/examples/support/printable.h>
#include <heddle/models/adapter_files.h>
#include <torch/torch.h>

#include <csignal>
#include <iomanip>
#include <iostream>

namespace heddle::finetune {
namespace {

constexpr const char* kBestStepNote = "best_step";

DataNotes notes_of_start(const TrainConfig& train, const std::string& checkpoint) {
  if (!checkpoint.empty()) return data_notes_of(checkpoint);
  return train.initial_weights ? data_notes_of_tuned(*train.initial_weights) : DataNotes();
}

std::optional<at::ScalarType> saved_type_of(const TrainConfig& train) {
  for (const at::ScalarType type : {at::kFloat, at::kBFloat16, at::kHalf}) {
    if (train.save_dtype == c10::getDtypeNames(type).first) return type;
  }
  return std::nullopt;
}

void require_something_to_save(const RunConfig& config) {
  TORCH_CHECK(config.train.merge || config.task->model_source().config().lora,
              "train.merge=false needs model.lora, since a run without adapters would save nothing");
}

/// A run from its start, or its last checkpoint, to its end. Rank 0 alone has the folder and the log.
class Run {
 public:
  Run(RunConfig& config, const Ranks& ranks, const MemoryPlan& plan, const std::string& name)
      : config_(config),
        train_(config.train),
        ranks_(ranks),
        folder_(ranks.rank() == 0 ? std::make_unique<RunFolder>(train_, name) : nullptr),
        latest_(find_latest_checkpoint()),
        saved_data_(notes_of_start(train_, latest_)),
        trainer_(config, ranks, plan, latest_, saved_data_) {
    if (train_.resume) resume();
    if (train_.epochs) config.train.steps = trainer_.last_step_of(*train_.epochs);
    saved_step_ = step();
    trainer_.progress.notes = notes_of(config, trainer_.model());
    if (folder_ && trainer_.model().lora) {
      base_checksum_ = models::checksum_of_weights(config.task->model_source().pretrained_folder());
    }
    if (folder_) take_over_folder();
  }

  /// Returns whether it reached the last step.
  bool train() {
    catch_stop_signals();
    bool stops = false;
    wait_for_rank_0();
    // A run that was stopped between two evaluations, and now ends there, has not yet compared its last weights.
    if (step() == train_.steps && best_step_ > 0 && best_step_ < step()) {
      score_step();
      if (best_step_ == step()) save();
    }
    while (step() < train_.steps && !stops) {
      stops = take_steps();
      const bool is_last = step() == train_.steps;
      if (is_last ? saves_best() : is_evaluation_due()) score_step();
      if (stops || is_last || best_step_ == step() || is_due(train_.checkpoint_every)) save();
    }
    if (step() < train_.steps && folder_) {
      std::cout << "Stopped and saved at step " << step() << ". To go on, add train.resume=true train.output_dir="
                << std::quoted(programs::printable(folder_->path())) << '\n';
    }
    return step() == train_.steps;
  }

  void finish() {
    const bool has_better = best_step_ > 0 && best_step_ < step();
    std::string logged_scores;
    if (folder_) {
      const Scores scores = evaluate();
      logged_scores = log_->record_scores(step(), scores);
      TORCH_CHECK(has_better || std::isfinite(scores.at("loss")),
                  "the held-out loss is not finite, so the model is not saved; try a lower train.learning_rate");
    }
    if (has_better) {
      load_checkpoint(find_checkpoint(best_step_), trainer_.state());
      if (folder_) logged_scores = RunLog::record_best(best_step_, evaluate(), logged_scores);
    }
    wait_for_rank_0();
    trainer_.with_master_weights([&] { trainer_.with_freeze_undone([&] { save_results(logged_scores); }); });
    if (!folder_) return;
    std::cout << trainer_.sample([&] { return config_.task->demonstrate(folder_->path()); }) << "\nSaved to "
              << programs::printable(folder_->path()) << '\n';
  }

 private:
  /// The other ranks wait at the store, where NCCL's timeout does not run.
  void wait_for_rank_0() const { std::ignore = ranks_.any(false); }

  [[nodiscard]] int64_t step() const { return trainer_.progress.step; }
  [[nodiscard]] bool is_due(int64_t period) const { return period > 0 && step() % period == 0; }
  [[nodiscard]] bool saves_best() const { return train_.save == "best"; }

  [[nodiscard]] bool is_evaluation_due() const {
    if (train_.eval_every > 0 || !train_.epochs) return is_due(train_.eval_every);
    return std::floor(trainer_.epoch_after(step())) > std::floor(trainer_.epoch_after(step() - 1));
  }

  [[nodiscard]] std::vector<std::filesystem::path> checkpoints() const {
    return folder_ ? folder_->checkpoints() : std::vector<std::filesystem::path>();
  }

  /// Every rank gets rank 0's answer, which is empty if there is nothing to resume.
  [[nodiscard]] std::string find_latest_checkpoint() const {
    if (!train_.resume) return "";
    const std::vector<std::filesystem::path> files = checkpoints();
    return ranks_.gather(files.empty() ? "" : files.back().string()).front();
  }

  /// Every rank gets rank 0's answer, which is empty if that step's checkpoint is gone.
  [[nodiscard]] std::string find_checkpoint(int64_t number) const {
    const bool is_there = folder_ && std::filesystem::exists(folder_->checkpoint_at(number));
    return ranks_.gather(is_there ? folder_->checkpoint_at(number).string() : "").front();
  }

  /// Scores the best checkpoint so far again, since the held-out data may have changed.
  void recall_best(int64_t number) {
    const std::string file = find_checkpoint(number);
    if (file.empty()) {
      std::cout << "The best checkpoint, of step " << number << ", is gone, so the best of the later ones is saved\n";
      return;
    }
    best_step_ = number;
    load_checkpoint(file, trainer_.state());
    if (folder_) best_loss_ = evaluate().at("loss");
    load_checkpoint(latest_, trainer_.state());
  }

  void resume() {
    if (latest_.empty()) {
      std::cout << "There is no checkpoint yet, so the run starts at its first step\n";
      return;
    }
    if (saved_data_.config)
      require_same_format(config_.task->model_source().config(), yaml::parse(*saved_data_.config));
    try {
      trainer_.progress = load_checkpoint(latest_, trainer_.state());
    } catch (const std::runtime_error& error) {
      const std::vector<std::filesystem::path> files = checkpoints();
      if (files.size() < 2) throw;
      throw std::runtime_error(
          c10::str(error.what(), "\nIf that file is at fault, remove it to resume from ", files.end()[-2].string()));
    }
    TORCH_CHECK(train_.epochs || step() <= train_.steps, "train.steps is ", train_.steps, ", but ", latest_,
                " is already past that");
    require_same_towers(trainer_.model(), latest_);
    if (folder_) compare_with_checkpoint(config_, trainer_.progress.notes, saved_data_);
    std::cout << "Resuming from " << programs::printable(latest_) << '\n';
    const Metadata& notes = trainer_.progress.notes;
    if (!saves_best()) return;
    if (notes.contains(kBestStepNote)) return recall_best(std::stoll(notes.at(kBestStepNote)));
    // A run that has saved its last weights so far must not replace them by worse ones.
    if (saved_data_.config && text_at(yaml::parse(*saved_data_.config), "train.save") != "best") recall_best(step());
  }

  /// An earlier run in the folder stays whole until this one has shown that its model works.
  void take_over_folder() {
    const ModelSource& source = config_.task->model_source();
    TORCH_CHECK(!trainer_.model().lora || !source.is_at_hand() || !folder_->has_as_model(source.folder()),
                "the merged model would replace model.pretrained, which the adapter of model.lora needs; name another "
                "train.output_dir");
    TORCH_CHECK(step() > 0 || !train_.initial_weights || !folder_->has_as_tuned_weights(*train_.initial_weights),
                "the run would remove ", *train_.initial_weights,
                ", which it starts from; name another train.output_dir");
    if (const auto name = path_at(config_.resolved(), "model.pretrained");
        name && step() == 0 && source.folder() == std::filesystem::path(*name) / saved::kModel) {
      require_latest_model(*name);
    }
    const Scores scores = step() == 0 ? evaluate() : Scores();
    if (step() == 0) folder_->remove_earlier_run(source.origin());
    folder_->prune_checkpoints(std::numeric_limits<int>::max());
    log_ = std::make_unique<RunLog>(folder_->path(), step(), train_.steps, config_.task->unit());
    if (step() > 0 && step() == train_.steps) {
      std::cout << "The run has taken all of its steps; to train it further, raise train."
                << (train_.epochs ? "epochs" : "steps") << '\n';
      return;
    }
    folder_->write_config(trainer_.progress.notes["config"]);
    if (step() > 0) return;
    log_->record_scores(0, scores);
    std::cout << trainer_.sample([&] { return config_.task->preview(); }) << std::flush;
  }

  /// Goes on until a report or a checkpoint is due, since reading the losses makes the host wait for the GPU. Returns
  /// whether a signal has reached any rank.
  bool take_steps() {
    const auto start = std::chrono::steady_clock::now();
    const int64_t first = step();
    std::vector<StepResult> results;
    int64_t units = 0;
    bool stops = false;
    do {
      results.push_back(trainer_.take_step(units));
      stops = stop_vote_.count(stop_signal() != 0);
    } while (!stops && step() < train_.steps && !is_due(train_.log_every) && !is_evaluation_due() &&
             !is_due(train_.checkpoint_every));

    const std::vector<StepRecord> records = records_of(results, first);
    if (log_) log_->record_steps(records, units, std::chrono::steady_clock::now() - start);
    const auto is_finite = [&](const StepRecord& record) {
      return std::isfinite(record.loss) && (trainer_.scales_loss() || std::isfinite(record.metrics.at(kGradientNorm)));
    };
    TORCH_CHECK(std::ranges::all_of(records, is_finite), "the loss or its gradient stopped being finite by step ",
                step(), ", so nothing after step ", saved_step_, " is saved; try a lower train.learning_rate");
    return stops;
  }

  /// Reads the results of the steps after `first` from the device, in one copy.
  [[nodiscard]] std::vector<StepRecord> records_of(const std::vector<StepResult>& results, int64_t first) const {
    std::vector<torch::Tensor> scalars;
    for (const StepResult& result : results) {
      scalars.push_back(result.loss);
      for (const auto& [name, metric] : result.metrics) scalars.push_back(metric);
    }
    const torch::Tensor values = torch::stack(scalars).to(torch::kCPU, torch::kDouble);
    const auto* next = values.const_data_ptr<double>();
    std::vector<StepRecord> records;
    for (const StepResult& result : results) {
      const int64_t number = first + std::ssize(records);
      records.push_back({.step = number + 1,
                         .epoch = trainer_.epoch_after(number + 1),
                         .loss = *next++,
                         .learning_rate = trainer_.learning_rate(number)});
      for (const auto& [name, metric] : result.metrics) records.back().metrics[name] = *next++;
    }
    return records;
  }

  /// Logs the held-out scores, except at the last step, where `finish` does. All ranks learn if they are the best.
  void score_step() {
    bool is_best = false;
    if (folder_) {
      const Scores scores = evaluate();
      if (step() < train_.steps) log_->record_scores(step(), scores);
      is_best = saves_best() && scores.at("loss") < best_loss_;
      if (is_best) best_loss_ = scores.at("loss");
    }
    if (ranks_.any(is_best)) best_step_ = step();
  }

  void save() {
    if (best_step_ > 0) trainer_.progress.notes[kBestStepNote] = std::to_string(best_step_);
    trainer_.with_freeze_undone(
        [&] { save_checkpoint(folder_ ? folder_->checkpoint_at(step()) : "", trainer_.state(), trainer_.progress); });
    saved_step_ = step();
    wait_for_rank_0();
    if (!folder_) return;
    folder_->prune_checkpoints(train_.keep_checkpoints, best_step_);
    log_->plot();
  }

  /// The model comes last, since its scores show that the run has finished.
  void save_results(const std::string& logged_scores) {
    if (trainer_.model().lora) {
      const ModelSource& source = config_.task->model_source();
      const auto save_adapter = [&](const std::filesystem::path& draft) {
        source.save_adapter(draft, trainer_.model(), base_checksum_);
        write_classes(draft, config_.task->data_notes());
      };
      if (!train_.merge) return folder_->write_adapter_alone(logged_scores, save_adapter, source.origin());
      folder_->write_adapter(logged_scores, save_adapter);
    }
    folder_->write_model(logged_scores,
                         [&](const std::filesystem::path& draft) { config_.task->save(draft, saved_type_of(train_)); });
  }

  Scores evaluate() {
    return trainer_.in_eval_mode([&] { return config_.task->evaluate(train_.batch_size, train_.eval_batches); });
  }

  RunConfig& config_;
  const TrainConfig& train_;
  const Ranks& ranks_;
  std::unique_ptr<RunFolder> folder_;
  std::string latest_;  ///< The run resumes from this checkpoint.
  DataNotes saved_data_;
  Trainer trainer_;
  StopVote stop_vote_{ranks_};
  std::unique_ptr<RunLog> log_;
  std::string base_checksum_;  ///< Taken at the start, since the base model's files may change while the run goes on.
  int64_t saved_step_ = 0;
  int64_t best_step_ = -1;  ///< Under `train.save: best`, the step with the lowest held-out loss so far.
  double best_loss_ = std::numeric_limits<double>::infinity();
};

}  // namespace

void check_without_weights(RunConfig& config, int64_t ranks, const std::string& name, bool is_prepared) {
  require_something_to_save(config);
  const TrainConfig& settings = config.train;
  Task& task = *config.task;
  const std::string checkpoint = RunFolder::checkpoint_to_resume(settings, name).value_or("");
  const std::string tuned = checkpoint.empty() ? settings.initial_weights.value_or("") : "";
  if (!tuned.empty()) require_settings_of_tuned(task.model_source().config(), tuned);
  if (is_prepared) {
    task.read_data({Ranks(), settings.seed, at::kFloat, {}, notes_of_start(settings, checkpoint), checkpoint, tuned});
    if (!tuned.empty()) require_tokenizer_of(tuned, task.data_notes().tokenizer.value_or(""));
  }
  if (settings.context_parallel) task.check_split(ranks, settings.context_split);
}

int train(RunConfig& config, const std::string& name) try {
  catch_output_signals();
  require_something_to_save(config);
  if (config.train.deterministic) {
    setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8", /*replace=*/0);
    at::globalContext().setDeterministicAlgorithms(true, /*warn_only=*/false);
  }
  const torch::Device device = choose_device(config.train.device, "train.device");
  const Ranks ranks = Ranks::from_environment(device, std::chrono::seconds(config.train.timeout_seconds));
  require_same_config(config, ranks);
  require_same_data(config, ranks);
  if (ranks.rank() > 0) std::cout.setstate(std::ios::failbit);
  const MemoryPlan plan = plan_memory(config, memory_limit_on(ranks.device(), config.train, ranks.size()));
  enforce_limit(plan, ranks.device());
  Run run(config, ranks, plan, name);
  constexpr int kSignalled = 128;
  if (!run.train()) return kSignalled + (stop_signal() != 0 ? stop_signal() : SIGTERM);
  run.finish();
  return 0;
} catch (const std::exception& error) {
  explain_out_of_memory(config, error);
  throw;
}

}  // namespace heddle::finetune
