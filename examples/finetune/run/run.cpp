#include <heddle/examples/finetune/run/folder.h>
#include <heddle/examples/finetune/run/log.h>
#include <heddle/examples/finetune/run/run.h>
#include <heddle/examples/finetune/run/trainer.h>
#include <torch/torch.h>

#include <csignal>
#include <iostream>

namespace heddle::finetune {
namespace {

volatile std::sig_atomic_t stop_signal = 0;

// The run then stops after its step. A second Ctrl-C ends it at once.
void catch_stop_signals() {
  for (const int number : {SIGINT, SIGTERM}) {
    std::signal(number, [](int caught) {
      stop_signal = caught;
      std::signal(SIGINT, SIG_DFL);
    });
  }
}

torch::Device choose_device(const std::string& name) {
  if (name == "auto") return torch::cuda::is_available() ? torch::kCUDA : torch::kCPU;
  const torch::Device device(name);
  const auto gpus = torch::cuda::device_count();
  TORCH_CHECK(device.is_cpu() || std::max<int>(device.index(), 0) < gpus, "train.device is ", name,
              ", but LibTorch sees ", static_cast<int>(gpus), " GPUs");
  return device;
}

void report_changes(const yaml::Node& before, const yaml::Node& now, const std::string& path = "") {
  if (before.kind() == yaml::Node::Kind::kMap && now.kind() == yaml::Node::Kind::kMap) {
    for (const yaml::Node& child : before.children()) {
      const yaml::Node* same = now.find(child.key());
      if (same != nullptr) report_changes(child, *same, path.empty() ? child.key() : path + "." + child.key());
    }
  } else if (before.dump() != now.dump() && path != "train.resume" && path != "train.output_dir") {
    std::cerr << "heddle-finetune: " << path << " has changed since the checkpoint; it was " << before.dump();
  }
}

/// A run from its start, or its last checkpoint, to its end. Rank 0 alone has the folder and the log.
class Run {
 public:
  Run(RunConfig& config, const Ranks& ranks, const std::string& name)
      : config_(config),
        train_(config.train),
        ranks_(ranks),
        folder_(ranks.rank() == 0 ? std::make_unique<RunFolder>(train_, name) : nullptr),
        trainer_(config, ranks) {
    if (train_.resume) resume();
    saved_step_ = step();
    trainer_.progress.notes["config"] = config.resolved().dump();
    if (!folder_) return;
    folder_->prune_checkpoints(step() > 0 ? std::numeric_limits<int>::max() : 0);
    write_file(folder_->path() / "config.yaml", trainer_.progress.notes["config"]);
    log_ = std::make_unique<RunLog>(folder_->path(), step(), train_.steps, config.task->unit());
    if (step() == 0) evaluate();
  }

  /// Returns whether it reached the last step.
  bool train() {
    catch_stop_signals();
    bool stops = ranks_.any(false);  // The other ranks wait here for rank 0's scores.
    while (step() < train_.steps && !stops) {
      stops = take_steps();
      if (stops || step() == train_.steps || is_due(train_.checkpoint_every)) save();
    }
    if (step() < train_.steps && folder_) {
      std::cout << "Stopped and saved at step " << step()
                << ". To go on, add train.resume=true train.output_dir=" << folder_->path() << '\n';
    }
    return step() == train_.steps;
  }

  void finish() {
    if (!folder_) return;
    TORCH_CHECK(std::isfinite(evaluate().at("loss")),
                "the held-out loss is not finite, so the model is not saved; try a lower train.learning_rate");
    config_.task->save(folder_->path() / "model");
    std::cout << trainer_.in_eval_mode([&] { return config_.task->demonstrate(folder_->path()); }) << "\nSaved to "
              << folder_->path().string() << '\n';
  }

 private:
  [[nodiscard]] int64_t step() const { return trainer_.progress.step; }
  [[nodiscard]] bool is_due(int64_t period) const { return period > 0 && step() % period == 0; }

  void resume() {
    const std::vector<std::filesystem::path> files =
        folder_ ? folder_->checkpoints() : std::vector<std::filesystem::path>();
    const std::string latest = ranks_.gather(files.empty() ? "" : files.back().string()).front();
    if (latest.empty()) {
      std::cout << "There is no checkpoint yet, so the run starts at its first step\n";
      return;
    }
    try {
      trainer_.progress = load_checkpoint(latest, trainer_.state());
    } catch (const std::runtime_error& error) {
      if (files.size() < 2) throw;
      throw std::runtime_error(
          c10::str(error.what(), "\nIf that file is at fault, remove it to resume from ", files.end()[-2].string()));
    }
    TORCH_CHECK(step() <= train_.steps, "train.steps is ", train_.steps, ", but ", latest, " is already past that");
    std::cout << "Resuming from " << latest << '\n';
    if (folder_) report_changes(yaml::parse(trainer_.progress.notes["config"], latest), config_.resolved());
  }

  /// Goes on until a report or a checkpoint is due, since reading the losses makes the host wait for the GPU. Returns
  /// whether a signal has reached any rank.
  bool take_steps() {
    const auto start = std::chrono::steady_clock::now();
    const int64_t first = step();
    std::vector<torch::Tensor> results;
    int64_t units = 0;
    bool stops = false;
    do {
      results.push_back(trainer_.take_step(units));
      stops = ranks_.any(stop_signal != 0);
    } while (!stops && step() < train_.steps && !is_due(train_.log_every) && !is_due(train_.checkpoint_every));

    const torch::Tensor table = torch::stack(results).to(torch::kCPU, torch::kDouble);
    std::vector<StepRecord> records;
    records.reserve(results.size());
    for (int64_t i = 0; i < table.size(0); ++i) {
      records.push_back(
          {first + i + 1, table[i][0].item<double>(), table[i][1].item<double>(), trainer_.learning_rate(first + i)});
    }
    if (log_) log_->record_steps(records, units, std::chrono::steady_clock::now() - start);
    TORCH_CHECK(table.slice(1, 0, trainer_.scales_loss() ? 1 : 2).isfinite().all().item<bool>(),
                "the loss or its gradient stopped being finite by step ", step(), ", so nothing after step ",
                saved_step_, " is saved; try a lower train.learning_rate");
    return stops;
  }

  void save() {
    save_checkpoint(folder_ ? folder_->checkpoint_at(step()) : "", trainer_.state(), trainer_.progress);
    saved_step_ = step();
    if (!folder_) return;
    folder_->prune_checkpoints(train_.keep_checkpoints);
    log_->plot();
  }

  Scores evaluate() {
    Scores scores =
        trainer_.in_eval_mode([&] { return config_.task->evaluate(train_.batch_size, train_.eval_batches); });
    log_->record_scores(step(), scores);
    return scores;
  }

  RunConfig& config_;
  const TrainConfig& train_;
  const Ranks& ranks_;
  std::unique_ptr<RunFolder> folder_;
  Trainer trainer_;
  std::unique_ptr<RunLog> log_;
  int64_t saved_step_ = 0;
};

}  // namespace

int train(RunConfig& config, const std::string& name) {
  std::signal(SIGXFSZ, SIG_IGN);  // so that a limit on file sizes is an error like a full disk
  if (config.train.deterministic) {
    setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8", /*replace=*/0);
    at::globalContext().setDeterministicAlgorithms(true, /*warn_only=*/false);
  }
  const Ranks ranks = Ranks::from_environment(choose_device(config.train.device));
  if (ranks.rank() > 0) std::cout.setstate(std::ios::failbit);
  Run run(config, ranks, name);
  constexpr int kSignalled = 128;
  if (!run.train()) return kSignalled + (stop_signal != 0 ? stop_signal : SIGTERM);
  run.finish();
  return 0;
}

}  // namespace heddle::finetune
