#include <heddle/examples/finetune/run/rehearsal.h>
#include <heddle/heddle.h>
#include <torch/torch.h>

namespace heddle::finetune {
namespace {

constexpr int64_t kFloatBytes = sizeof(float);

/// Frees a gradient once it is complete, as a sharded optimizer does by sending it.
struct DropGradient : torch::autograd::PostAccumulateGradHook {
  void operator()(const at::Tensor& parameter) override { parameter.mutable_grad().reset(); }
};

int64_t largest_matrix_in(const torch::nn::Module& model) {
  int64_t largest = 0;
  for (const auto& module : model.modules(/*include_self=*/false)) {
    if (const auto* const linear = module->as<FusedLinear>()) {
      largest = std::max(largest, linear->weight.size(0) * linear->options.in_features() * kFloatBytes);
    }
  }
  return largest;
}

}  // namespace

Rehearsal::Rehearsal(const RunConfig& config, c10::DeviceType device, int64_t ranks, int64_t limit)
    : train_(config.train),
      device_(device),
      limit_(limit),
      is_sharded_(train_.shard_optimizer && ranks > 1),
      dry_run_(device, limit) {
  const models::BuildOptions options{at::kCPU, train_.frozen_type(device), /*is_fresh=*/false};
  state_.weights = peak_of(
      [&] { stand_in_ = config.task->stand_in(options, train_.batch_size, train_.context_parallel ? ranks : 1); });
  if (stand_in_.model) count_state(ranks);
}

void Rehearsal::count_state(int64_t ranks) {
  models::Model& model = *stand_in_.model;
  // A pattern may name a parameter that only loading adds. The trainer refuses one that matches nothing.
  for (const std::string& pattern : train_.freeze) {
    try {
      freeze(model, {pattern});
    } catch (const c10::ValueError&) {
      continue;
    }
  }
  state_.as_built = dry_run_.bytes();
  state_.largest_matrix = largest_matrix_in(model);
  int64_t trained = 0;
  for (const torch::Tensor& parameter : model.parameters()) {
    state_.largest_tensor = std::max(state_.largest_tensor, parameter.numel() * kFloatBytes);
    if (!parameter.requires_grad() || !train_.takes_steps()) continue;
    trained += parameter.numel() * kFloatBytes;
    if (!is_sharded_) continue;
    if (parameter.dim() >= 2 && !model.lora) parameter.set_data(parameter.detach().to(train_.frozen_type(device_)));
    torch::autograd::impl::set_post_acc_grad_hooks(parameter, std::make_unique<DropGradient>());
  }
  state_.weights = dry_run_.bytes();
  if (is_sharded_) {
    // A rank has its part of the master weights, the gradients and the moments, and two buckets on their way.
    state_.optimizer = (4 * trained / ranks) + (2 * std::min(state_.largest_tensor, trained));
  } else {
    state_.gradients = trained;
    state_.optimizer = (ranks > 1 ? 3 : 2) * trained;
  }
}

int64_t Rehearsal::peak_of(const std::function<void()>& work) {
  dry_run_.reset_peak();
  try {
    work();
  } catch (const c10::OutOfMemoryError&) {
    if (dry_run_.peak_bytes() <= limit_) throw;
  }
  return dry_run_.peak_bytes();
}

PeakBytes Rehearsal::peak_under(const std::optional<ActivationBudgetOptions>& options) {
  if (!stand_in_.model) return {state_.weights, state_.weights};
  models::Model& model = *stand_in_.model;
  model.checkpoints_activations = options.has_value();
  ActivationBudget budget(at::kCPU, options.value_or(ActivationBudgetOptions()));
  const auto forward = [&](const std::function<torch::Tensor()>& function, at::ScalarType type) {
    const AutocastGuard autocast(at::kCPU, type);
    std::optional<ActivationBudget::Guard> guard;
    if (options) guard.emplace(budget);
    return function();
  };
  const auto micro_batch = [&] {
    const torch::Tensor loss = forward(stand_in_.loss, train_.step_type(device_));
    if (loss.requires_grad()) loss.backward();  // The trainer refuses a model that is wholly frozen.
  };

  model.train();
  const int64_t first = train_.takes_steps() ? peak_of(micro_batch) : 0;
  const int64_t later = train_.takes_steps() && train_.accumulation_steps > 1 ? peak_of(micro_batch) : 0;
  const ActivationSavings savings = budget.savings();
  model.zero_grad();
  model.eval();
  const int64_t evaluation = peak_of([&] {
    const torch::NoGradGuard no_grad;
    forward(stand_in_.evaluate, train_.compute_type(device_));
  });

  // Loading and saving hold a matrix beside the weights, and its 16-bit or 4-bit form.
  const int64_t spare_matrix = state_.largest_matrix * 3 / 2;
  const int64_t eager = std::max(
      state_.as_built + spare_matrix,
      state_.optimizer + std::max({first, later, evaluation, state_.weights + state_.gradients + spare_matrix}));
  // The graph of a first micro-batch writes gradients into its pool, and the later ones add to copies outside.
  return {eager, later > 0 ? std::max(eager, state_.optimizer + first + state_.gradients) : eager, savings};
}

}  // namespace heddle::finetune
