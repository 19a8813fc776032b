#include <c10/util/ScopeExit.h>
#include <heddle/examples/finetune/run/trainer.h>
#include <torch/torch.h>

#include <iostream>

namespace heddle::finetune {
namespace {

torch::ScalarType type_of(const std::string& precision, torch::Device device) {
  if (precision == "float16") return torch::kHalf;
  return precision == "bfloat16" || (precision == "auto" && device.is_cuda()) ? torch::kBFloat16 : torch::kFloat;
}

models::Model& load_model(Task& task, const TrainConfig& train, const Ranks& ranks,
                          const std::filesystem::path& checkpoint, const Meaning& resumed) {
  torch::manual_seed(train.seed);
  const torch::ScalarType frozen_type =
      ranks.device().is_cuda() ? type_of(train.precision, ranks.device()) : torch::kFloat;
  models::Model& model =
      task.load({ranks, train.seed, frozen_type, train.activation_checkpointing,
                 train.context_parallel ? std::optional(train.context_split) : std::nullopt, resumed, checkpoint});
  // Each rank has its own dropout masks.
  constexpr uint64_t kSpread = 0x9E3779B97F4A7C15;
  if (ranks.rank() > 0) torch::manual_seed(train.seed + (kSpread * ranks.rank()));
  return model;
}

// Returns the parameters that would train but for the patterns.
std::vector<torch::Tensor> hold_still(torch::nn::Module& model, const std::vector<std::string>& patterns) {
  std::vector<torch::Tensor> held = model.parameters();
  std::erase_if(held, [](const torch::Tensor& parameter) { return !parameter.requires_grad(); });
  freeze(model, patterns);
  std::erase_if(held, [](const torch::Tensor& parameter) { return parameter.requires_grad(); });
  return held;
}

void announce(const torch::nn::Module& model, const Ranks& ranks, torch::ScalarType type) {
  int64_t all = 0;
  int64_t frozen = 0;
  for (const torch::Tensor& parameter : model.parameters()) {
    all += parameter.numel();
    if (!parameter.requires_grad()) frozen += parameter.numel();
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
    const auto options = torch::optim::AdamWOptions(train.learning_rate).weight_decay(decays ? train.weight_decay : 0);
    groups.emplace_back(parameters, std::make_unique<torch::optim::AdamWOptions>(options));
  }
  return groups;
}

}  // namespace

Trainer::Trainer(RunConfig& config, Ranks ranks, const std::filesystem::path& checkpoint, const Meaning& resumed)
    : train_(config.train),
      task_(*config.task),
      ranks_(std::move(ranks)),
      type_(type_of(train_.precision, ranks_.device())),
      model_(load_model(task_, train_, ranks_, checkpoint, resumed)),
      held_(hold_still(model_, train_.freeze)),
      schedule_{train_.learning_rate, train_.warmup_steps, train_.steps, train_.learning_rate / 10} {
  announce(model_, ranks_, type_);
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
  if (!ranks_.device().is_cuda()) return;
  optimizer_->keep_narrow_copies(type_);
  // Several ranks gain more by sending their gradients during the backward pass.
  if (train_.cuda_graph && ranks_.size() == 1)
    captured_.emplace(model_.parameters(), std::bind_front(&Trainer::loss_of, this));
}

torch::Tensor Trainer::loss_of(const std::vector<torch::Tensor>& inputs) const {
  const AutocastGuard autocast(ranks_.device().type(), type_);
  return task_.loss(inputs);
}

torch::Tensor Trainer::take_pass(std::vector<torch::Tensor> inputs, double factor, bool is_last) {
  if (captured_) return captured_->backward(inputs, factor);
  const torch::Tensor loss = loss_of(moved_to(ranks_.device(), std::move(inputs)));
  if (parallel_) {
    is_last ? parallel_->backward(loss * factor) : (loss * factor).backward();
  } else {
    sharded_->backward(loss * factor);
  }
  return loss.detach();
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
  for (const auto& [parameter, narrow] : swaps) parameter.set_data(narrow);
}

void Trainer::with_nothing_held(const std::function<void()>& action) {
  const auto hold_again = c10::make_scope_exit([&] {
    for (const torch::Tensor& parameter : held_) parameter.requires_grad_(false);
  });
  for (const torch::Tensor& parameter : held_) parameter.requires_grad_(true);
  action();
}

torch::Tensor Trainer::take_step(int64_t& units) {
  // Ranks take their batches in turn, unless they share them.
  const int64_t shards = train_.context_parallel ? 1 : ranks_.size();
  const int64_t shard = ranks_.rank() % shards;
  if (!model_.is_training()) model_.train();
  optimizer_->zero_grad();
  // Each pass gets its share of the step's targets, so the step does not depend on how it is cut. The ranks' gradients
  // are averaged.
  const auto step_weight = static_cast<double>(
      task_.weight_of(progress.data_position, train_.accumulation_steps * shards * train_.batch_size));
  torch::Tensor total;
  for (int64_t pass = 1; pass <= train_.accumulation_steps; ++pass) {
    const int64_t first = progress.data_position + (shard * train_.batch_size);
    const double share = static_cast<double>(shards * task_.weight_of(first, train_.batch_size)) / step_weight;
    int64_t own_units = 0;
    const torch::Tensor loss =
        take_pass(task_.inputs(first, train_.batch_size, own_units), share * (scales_loss() ? scaler_.factor : 1),
                  pass == train_.accumulation_steps);
    progress.data_position += shards * train_.batch_size;
    units += shards * own_units;
    total = pass == 1 ? loss * share : total + loss * share;
  }

  schedule_.apply(*optimizer_, progress.step++);
  const torch::Tensor norm = optimizer_->clip_and_step(
      train_.clip_norm > 0 ? train_.clip_norm : std::numeric_limits<float>::max(), scales_loss() ? &scaler_ : nullptr);
  return torch::stack({ranks_.sum(total) / ranks_.size(), norm});
}

}  // namespace heddle::finetune
