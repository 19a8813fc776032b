// Launches the fused kernels.

#include <ATen/Context.h>
#include <ATen/ExpandUtils.h>
#include <heddle/backends/attention/flash/flash.h>
#include <heddle/backends/attention/flash/operands_cuda.h>
#include <heddle/backends/runtime/kernels_cuda.h>
#include <heddle/cuda/attention/launch.h>

#include <algorithm>
#include <array>
#include <limits>

namespace heddle::backends::flash {

namespace kernels = cuda::attention;

void list_blocks(const at::Tensor& layout, int64_t block_size, const at::Tensor& lists) {
  if (layout.numel() > 0) kernels::list_blocks(layout_of(layout, block_size, lists), LaunchScope(layout).stream());
}

void summarize_mask(const at::Tensor& mask, const at::Tensor& summary) {
  if (summary.numel() == 0) return;
  kernels::summarize_mask(heads_view(mask), element_type(mask), address_of<kernels::MaskTile>(summary),
                          LaunchScope(mask).stream());
}

namespace {

const kernels::Kernels& kernels_of(Mainloop mainloop) {
  if (mainloop == Mainloop::kFewKeys) return kernels::kFewKeysKernels;
#ifdef HEDDLE_WITH_HOPPER
  if (mainloop == Mainloop::kHopper) return kernels::kHopperKernels;
#endif
  return kernels::kSm80Kernels;
}

// A thread block sums each tile of the bias's gradient. Where the bias has too few tiles to fill a GPU, the axes along
// which it broadcasts are summed in parts.
at::Tensor bias_gradient_target(const at::Tensor& destination, const at::Tensor& bias,
                                const kernels::Geometry& geometry, int64_t enough_tiles) {
  const auto tiles = [](int64_t size) { return cuda::ceil_div<int64_t>(size, kernels::kMaskTile); };
  int64_t wanted = enough_tiles / (bias.size(0) * bias.size(1) * tiles(bias.size(2)) * tiles(bias.size(3)));
  const auto size = [&](int axis, int64_t most_parts, int64_t part_size) {
    if (bias.size(axis) > 1) return bias.size(axis);
    const int64_t parts = std::clamp<int64_t>(wanted, 1, most_parts);
    wanted /= parts;
    return parts * part_size;
  };
  const std::array sizes{size(0, geometry.sequences, 1), size(1, geometry.heads, 1),
                         size(2, tiles(geometry.max_queries), kernels::kBiasPartRows), bias.size(3)};
  const bool fits = bias.sizes() == at::IntArrayRef(sizes) && destination.scalar_type() == bias.scalar_type();
  return fits ? destination : bias.new_empty(sizes, at::kFloat);
}

}  // namespace

void forward(Instructions instructions, const AttentionCall& call, const AttentionResult& result) {
  const LaunchScope scope(call.query);
  const Mainloop mainloop = forward_family(instructions, call, result.output).mainloop;
  Operands operands(mainloop, call, result);
  const Target output(call, Tokens::kQueries, operands.arrangement, result.output, result.output);
  if (call.is_packed()) result.row_stats.fill_(-std::numeric_limits<float>::infinity());
  operands.params.output = output.view();
  if (mainloop == Mainloop::kDecode) {
    const kernels::DecodePlan plan = kernels::plan_decode(operands.params);
    kernels::decode(operands.params, plan, scratch<std::byte>(plan.scratch_bytes).get(), scope.stream());
  } else {
    kernels_of(mainloop).forward(operands.params, scope.stream());
  }
  output.finish();
}

void backward(Instructions instructions, const AttentionCall& call, const AttentionResult& result,
              const AttentionGradients& gradients) {
  const LaunchScope scope(call.query);
  const Mainloop mainloop = backward_family(instructions, call, result.output).mainloop;
  const Operands operands(mainloop, call, result, gradients.tables);
  // The main backward kernel also sums the tables' gradients.
  const bool needs_keys = gradients.key.defined() || gradients.value.defined() || gradients.tables.defined();
  const kernels::BackwardPlan plan = kernels_of(mainloop).plan_backward(
      operands.params, gradients.query.defined(), needs_keys, at::globalContext().deterministicAlgorithms());

  const Arrangement arrangement = operands.arrangement;
  const at::Tensor output = arrangement.readable(result.output);
  const at::Tensor grad_output = arrangement.readable(gradients.output);
  const c10::DataPtr lse_delta = scratch<float>(plan.lse_delta_floats);
  const c10::DataPtr accumulators = scratch<float>(plan.accumulator_floats);
  const c10::DataPtr stored = scratch<uint16_t>(2 * plan.stored_scores);
  const Target grad_query = gradients.query.defined()
                                ? Target(call, Tokens::kQueries, arrangement, gradients.query, operands.query)
                                : Target();
  const Target grad_key =
      needs_keys ? Target(call, Tokens::kKeys, arrangement, gradients.key, operands.key, plan.splits) : Target();
  const Target grad_value =
      needs_keys ? Target(call, Tokens::kKeys, arrangement, gradients.value, operands.value, plan.splits) : Target();
  const at::Tensor grad_bias =
      gradients.mask.defined()
          ? bias_gradient_target(gradients.mask, operands.bias, operands.params.geometry, plan.bias_tiles)
          : at::Tensor();
  const at::Tensor bias_accumulator =
      grad_bias.defined() && plan.bias_floats > 0 ? grad_bias.new_zeros({plan.bias_floats}, at::kFloat) : at::Tensor();

  kernels::BackwardParams params{operands.params};
  params.plan = plan;
  params.output = heads_view(output);
  params.grad_output = heads_view(grad_output);
  if (gradients.lse.defined()) params.grad_lse = heads_view(gradients.lse.unsqueeze(3));
  params.grad_query = grad_query.view();
  params.grad_key = grad_key.view();
  params.grad_value = grad_value.view();
  params.grad_bias = heads_view(grad_bias);
  params.grad_bias_is_float32 = grad_bias.defined() && grad_bias.scalar_type() == at::kFloat;
  params.lse_delta = static_cast<float*>(lse_delta.get());
  params.accumulators = static_cast<float*>(accumulators.get());
  params.bias_accumulator = address_of<float>(bias_accumulator);
  params.probabilities = stored.get();
  params.grad_scores = static_cast<uint16_t*>(stored.get()) + plan.stored_scores;
  kernels_of(mainloop).backward(params, scope.stream());

  for (const Target* target : {&grad_query, &grad_key, &grad_value}) target->finish();
  operands.expressions.finish();
  if (grad_bias.defined()) gradients.mask.copy_(at::sum_to(grad_bias, gradients.mask.sizes()));
}

}  // namespace heddle::backends::flash
