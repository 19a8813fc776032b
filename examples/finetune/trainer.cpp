#include <heddle/examples/finetune/run_log.h>
#include <heddle/examples/finetune/trainer.h>
#include <heddle/heddle.h>
#include <torch/torch.h>

#include <iostream>

namespace heddle::finetune {
namespace {

namespace fs = std::filesystem;

torch::Device choose_device(const std::string& name) {
  if (name == "auto") return torch::cuda::is_available() ? torch::kCUDA : torch::kCPU;
  const torch::Device device(name);
  const auto gpus = torch::cuda::device_count();
  TORCH_CHECK(device.is_cpu() || std::max<int>(device.index(), 0) < gpus, "train.device is ", name,
              ", but LibTorch sees ", static_cast<int>(gpus), " GPUs");
  return device;
}

fs::path choose_output_dir(const TrainConfig& train, const std::string& name) {
  if (train.output_dir) {
    TORCH_CHECK(train.overwrite || !RunLog::holds_a_run(*train.output_dir), "train.output_dir ", *train.output_dir,
                " already holds a run; name another folder, or set train.overwrite=true");
    return *train.output_dir;
  }
  for (int number = 1;; ++number) {
    const fs::path folder = fs::path("runs") / (name + "-" + std::to_string(number));
    if (!fs::exists(folder)) return folder;
  }
}

// Biases and LayerNorm's gains do not decay.
FusedAdamW make_optimizer(const torch::nn::Module& model, const TrainConfig& train) {
  std::vector<torch::optim::OptimizerParamGroup> groups;
  for (const bool decays : {true, false}) {
    std::vector<torch::Tensor> parameters = model.parameters();
    std::erase_if(parameters, [&](const torch::Tensor& parameter) { return (parameter.dim() >= 2) != decays; });
    const auto options = torch::optim::AdamWOptions(train.learning_rate).weight_decay(decays ? train.weight_decay : 0);
    groups.emplace_back(parameters, std::make_unique<torch::optim::AdamWOptions>(options));
  }
  return FusedAdamW(groups);
}

class Trainer {
 public:
  explicit Trainer(RunConfig& config)
      : train_(config.train),
        task_(*config.task),
        device_(choose_device(train_.device)),
        type_(train_.precision == "bfloat16" || (train_.precision == "auto" && device_.is_cuda()) ? torch::kBFloat16
                                                                                                  : torch::kFloat),
        model_(task_.load(device_, train_.seed)),
        optimizer_(make_optimizer(model_, train_)),
        schedule_{train_.learning_rate, train_.warmup_steps, train_.steps, train_.learning_rate / 10} {
    int64_t count = 0;
    for (const torch::Tensor& parameter : model_.parameters()) count += parameter.numel();
    std::cout << count << " parameters on " << device_ << " in " << (type_ == torch::kFloat ? "float32" : "bfloat16")
              << '\n';
  }

  /// Runs `action` on the model as it is served.
  template <typename Action>
  auto in_eval_mode(Action action) {
    const torch::NoGradGuard no_grad;
    const AutocastGuard autocast(device_.type(), type_);
    model_.eval();
    return action();
  }

  Scores evaluate() {
    return in_eval_mode([&] { return task_.evaluate(train_.batch_size, train_.eval_batches); });
  }

  /// The host waits for the GPU only to read the losses, once in `log_every` steps.
  void run(RunLog& log) {
    model_.train();
    for (int64_t first = 0; first < train_.steps; first += std::min(train_.log_every, train_.steps - first)) {
      const auto start = std::chrono::steady_clock::now();
      std::vector<torch::Tensor> results;
      int64_t tokens = 0;
      for (int64_t step = first; step - first < train_.log_every && step < train_.steps; ++step) {
        results.push_back(take_step(step, tokens));
      }
      const torch::Tensor table = torch::stack(results).to(torch::kCPU, torch::kDouble);
      std::vector<StepRecord> records;
      records.reserve(results.size());
      for (int64_t i = 0; i < table.size(0); ++i) {
        records.push_back(
            {first + i + 1, table[i][0].item<double>(), table[i][1].item<double>(), schedule_.rate(first + i)});
      }
      log.record_steps(records, tokens, std::chrono::steady_clock::now() - start);
      TORCH_CHECK(table.isfinite().all().item<bool>(), "the loss or its gradient stopped being finite by step ",
                  records.back().step, ", so the model is not saved; try a lower train.learning_rate");
    }
  }

 private:
  /// Returns the loss and the gradient's norm.
  torch::Tensor take_step(int64_t step, int64_t& tokens) {
    torch::Tensor loss;
    {
      const AutocastGuard autocast(device_.type(), type_);
      loss = task_.loss(step * train_.batch_size, train_.batch_size, tokens);
    }
    optimizer_.zero_grad();
    loss.backward();
    const torch::Tensor norm = clip_grad_norm(
        model_.parameters(), train_.clip_norm > 0 ? train_.clip_norm : std::numeric_limits<float>::max());
    schedule_.apply(optimizer_, step);
    optimizer_.step();
    return torch::stack({loss.detach(), norm});
  }

  const TrainConfig& train_;
  Task& task_;
  torch::Device device_;
  torch::ScalarType type_;
  torch::nn::Module& model_;
  FusedAdamW optimizer_;
  WarmupSchedule schedule_;
};

}  // namespace

void train(RunConfig& config, const std::string& name) {
  const fs::path folder = choose_output_dir(config.train, name);
  torch::manual_seed(config.train.seed);
  Trainer trainer(config);
  write_file(folder / "config.yaml", config.resolved().dump());
  RunLog log(folder, config.train.steps, config.task->unit());

  log.record_scores(0, trainer.evaluate());
  trainer.run(log);
  const Scores scores = trainer.evaluate();
  log.record_scores(config.train.steps, scores);
  TORCH_CHECK(std::isfinite(scores.at("loss")),
              "the held-out loss is not finite, so the model is not saved; try a lower train.learning_rate");
  config.task->save(folder / "model");
  std::cout << trainer.in_eval_mode([&] { return config.task->demonstrate(folder); }) << "\nSaved to "
            << folder.string() << '\n';
}

}  // namespace heddle::finetune
