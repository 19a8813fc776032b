#include <c10/util/ScopeExit.h>
#include <heddle/examples/finetune/run/memory_report.h>
#include <heddle/examples/finetune/run/trainer.h>
#include <heddle/examples/finetune/run/tuned_weights.h>
#include <torch/torch.h>

#include <iostream>

namespace heddle::finetune {
namespace {

models::Model& load_model(Task& task, const TrainConfig& train, const Ranks& ranks,
                          const std::filesystem::path& checkpoint, const DataNotes& resumed) {
  torch::manual_seed(train.seed);
  const std::filesystem::path initial_weights = checkpoint.empty() ? train.initial_weights.value_or("") : "";
  const Setup setup{ranks,
                    train.seed,
                    train.frozen_type(ranks.device().type()),
                    train.context_parallel ? std::optional(train.context_split) : std::nullopt,
                    resumed,
                    checkpoint,
                    initial_weights};
  std::cout << task.read_data(setup) << '\n';
  if (!initial_weights.empty()) require_tokenizer_of(initial_weights, task.data_notes().tokenizer.value_or(""));
  models::Model& model = task.load(setup);
  if (!initial_weights.empty()) load_tuned_weights(model, task.model_source(), initial_weights);
  // Each rank has its own dropout masks.
  constexpr uint64_t kSpread = 0x9E3779B97F4A7C15;
  if (ranks.rank() > 0) torch::manual_seed(train.seed + (kSpread * ranks.rank()));
  return model;
}

// Freezes the parameters that match the patterns, and returns those of them that would otherwise train.
std::vector<torch::Tensor> freeze_matching(torch::nn::Module& model, const std::vector<std::string>& patterns) {
  std::vector<torch::Tensor> matches = model.parameters();
  std::erase_if(matches, [](const torch::Tensor& parameter) { return !parameter.requires_grad(); });
  freeze(model, patterns);
  std::erase_if(matches, [](const torch::Tensor& parameter) { return parameter.requires_grad(); });
  return matches;
}

void announce(const torch::nn::Module& model, const Ranks& ranks, torch::ScalarType type) {
  int64_t all = 0;
  int64_t frozen = 0;
  for (const torch::Tensor& parameter : model.parameters()) {
    all += parameter.numel();
    if (!parameter.requires_grad()) frozen += parameter.numel();
  }
  // A quantized layer's parameters are bytes, so its weights are counted in their place.
  for (const auto& [prefix, layer] : quantized_layers(model)) {
    const int64_t weights = layer->weight.size(0) * layer->options.in_features();
    for (int64_t* count : {&all, &frozen}) *count += weights - layer->weight.numel() - layer->scales.numel();
  }
  TORCH_CHECK(frozen < all, "train.freeze leaves no parameter to train");
  std::cout << all << " parameters" << (frozen > 0 ? c10::str(" (", frozen, " frozen)") : "") << " on "
            << (ranks.size() > 1 ? c10::str(ranks.size(), " x ", ranks.device().type()) : ranks.device().str())
            << " in " << c10::getDtypeNames(type).first << '\n';
}

// Biases and the norms' gains do not decay.
std::vector<torch::optim::OptimizerParamGroup> groups_of(const torch::nn::Module& model, const TrainConfig& train) {
  std::vector<torch::optim::OptimizerParamGroup> groups;
  for (const bool decays : {true, false}) {
    std::vector<torch::Tensor> parameters = model.parameters();
    std::erase_if(parameters, [&](const torch::Tensor& parameter) { return (parameter.dim() >= 2) != decays; });
    auto options = torch::optim::AdamWOptions(train.learning_rate).weight_decay(decays ? train.weight_decay : 0);
    options.betas(std::tuple(train.betas[0], train.betas[1]));
    groups.emplace_back(parameters, std::make_unique<torch::optim::AdamWOptions>(options));
  }
  return groups;
}

}  // namespace

Trainer::Trainer(RunConfig& config, Ranks ranks, const MemoryPlan& plan, const std::filesystem::path& checkpoint,
                 const DataNotes& resumed)
    : train_(config.train),
      task_(*config.task),
      ranks_(std::move(ranks)),
      type_(train_.compute_type(ranks_.device().type())),
      model_(load_model(task_, train_, ranks_, checkpoint, resumed)),
      frozen_by_config_(freeze_matching(model_, train_.freeze)) {
  announce(model_, ranks_, train_.step_type(ranks_.device().type()));
  // Only the weights show whether rows of the embedding must train, which takes memory.
  const MemoryPlan chosen = model_.trainable_tokens.empty() ? plan : plan_memory(config, plan.limit);
  if (chosen.budget || ranks_.device().is_cuda()) std::cout << summary_of(chosen);
  if (chosen.budget) budget_.emplace(ranks_.device(), *chosen.budget);
  model_.checkpoints_activations = budget_.has_value();
  if (train_.shard_optimizer && ranks_.size() > 1) {
    // Adapters are too small for 16 bits to save anything.
    const torch::ScalarType weight_type = ranks_.device().is_cuda() && !model_.lora ? type_ : torch::kFloat;
    auto sharded = std::make_unique<ShardedAdamW>(model_, groups_of(model_, train_), ranks_, weight_type);
    sharded_ = sharded.get();
    optimizer_ = std::move(sharded);
    return;
  }
  parallel_.emplace(model_, ranks_);
  optimizer_ = std::make_unique<FusedAdamW>(groups_of(model_, train_));
  if (chosen.uses_graph) captured_.emplace(model_.parameters(), std::bind_front(&Trainer::loss_of, this));
}

WarmupSchedule Trainer::schedule() const {
  const double peak = train_.learning_rate;
  return {peak, train_.warmup_steps, train_.steps, peak * train_.final_rate_ratio, train_.schedule};
}

int64_t Trainer::items_per_step() const {
  return train_.accumulation_steps * train_.batch_size * (train_.context_parallel ? 1 : ranks_.size());
}

double Trainer::epoch_after(int64_t step) const {
  const int64_t position = progress.data_position - ((progress.step - step) * items_per_step());
  return static_cast<double>(position) / static_cast<double>(task_.items());
}

int64_t Trainer::last_step_of(double epochs) const {
  const int64_t items = std::llround(epochs * static_cast<double>(task_.items()));
  const int64_t left = std::max<int64_t>(items, epochs > 0 ? 1 : 0) - progress.data_position;
  return progress.step + ((std::max<int64_t>(left, 0) + items_per_step() - 1) / items_per_step());
}

std::unique_ptr<ActivationBudget::Guard> Trainer::budget_guard() {
  return budget_ ? std::make_unique<ActivationBudget::Guard>(*budget_) : nullptr;
}

// A long prompt's KV cache is no part of the plan.
std::string Trainer::sample(const std::function<std::string()>& action) try {
  return in_eval_mode(action);
} catch (const c10::OutOfMemoryError&) {
  return "The sample is left out, since the GPU has no room for it\n";
}

StepResult Trainer::loss_of(const Batch& batch) {
  const AutocastGuard autocast(ranks_.device().type(), train_.step_type(ranks_.device().type()));
  const auto under_budget = budget_guard();
  return task_.loss(batch);
}

StepResult Trainer::backward(const Batch& batch, double factor, bool is_last) {
  if (captured_) return captured_->backward_with_metrics(batch, factor);
  StepResult result = loss_of(batch.to(ranks_.device()));
  const torch::Tensor scaled = result.loss * factor;
  if (parallel_) {
    is_last ? parallel_->backward(scaled) : scaled.backward();
  } else {
    sharded_->backward(scaled);
  }
  return result;
}

void Trainer::with_master_weights(const std::function<void()>& action) {
  std::vector<std::pair<torch::Tensor, torch::Tensor>> swaps;
  for (const torch::Tensor& parameter : model_.parameters()) {
    const torch::Tensor part = sharded_ != nullptr ? sharded_->part_of(parameter) : torch::Tensor();
    if (!part.defined() || part.scalar_type() == parameter.scalar_type()) continue;
    const torch::Tensor whole = sharded_->gather(parameter, part);
    if (ranks_.rank() != 0) continue;
    swaps.emplace_back(parameter, parameter.detach());
    parameter.set_data(whole.cpu());
  }
  if (ranks_.rank() == 0) action();
  for (const auto& [parameter, rounded] : swaps) parameter.set_data(rounded);
}

void Trainer::with_freeze_undone(const std::function<void()>& action) {
  const auto freeze_again = c10::make_scope_exit([&] {
    for (const torch::Tensor& parameter : frozen_by_config_) parameter.requires_grad_(false);
  });
  for (const torch::Tensor& parameter : frozen_by_config_) parameter.requires_grad_(true);
  action();
}

StepResult Trainer::take_step(int64_t& units) {
  // Ranks take their batches in turn, unless they share them.
  const int64_t shards = train_.context_parallel ? 1 : ranks_.size();
  const int64_t shard = ranks_.rank() % shards;
  if (!model_.is_training()) model_.train();
  optimizer_->zero_grad();
  // Each micro-batch is weighted by its share of the step's targets, so the step does not depend on how it is cut. The
  // ranks' gradients are averaged.
  const auto targets = static_cast<double>(task_.count_targets(progress.data_position, items_per_step()));
  StepResult total;
  for (int64_t number = 1; number <= train_.accumulation_steps; ++number) {
    const int64_t first = progress.data_position + (shard * train_.batch_size);
    const double share = static_cast<double>(shards * task_.count_targets(first, train_.batch_size)) / targets;
    int64_t own_units = 0;
    const StepResult result =
        backward(task_.batch(first, train_.batch_size, own_units), share * (scales_loss() ? scaler_.factor : 1),
                 number == train_.accumulation_steps);
    progress.data_position += shards * train_.batch_size;
    units += shards * own_units;
    const auto add = [&](torch::Tensor& sum, const torch::Tensor& term) {
      sum = sum.defined() ? sum + (term.detach() * share) : term.detach() * share;
    };
    add(total.loss, result.loss);
    for (const auto& [name, metric] : result.metrics) add(total.metrics[name], metric);
  }

  schedule().apply(*optimizer_, progress.step++);
  const double max_norm = train_.clip_norm > 0 ? train_.clip_norm : std::numeric_limits<float>::max();
  const torch::Tensor norm = clip_and_step(*optimizer_, max_norm, scales_loss() ? &scaler_ : nullptr);
  total.loss = ranks_.sum(total.loss) / ranks_.size();
  for (auto& [name, metric] : total.metrics) metric = ranks_.sum(metric) / ranks_.size();
  total.metrics[kGradientNorm] = norm;
  return total;
}

}  // namespace heddle::finetune
