#include <heddle/backends/gemm/float8_cuda.h>
#include <heddle/backends/gemm/gemm.h>
#include <heddle/backends/linear/float8_gradient.h>
#include <heddle/backends/rotary/packed.h>
#include <heddle/backends/runtime/kernels_cuda.h>
#include <heddle/core/attention/heads.h>
#include <heddle/cuda/rotary/launch.h>

#include <algorithm>

namespace heddle::backends {
namespace {

at::Tensor readable_weight(const at::Tensor& weight) {
  return weight.defined() ? weight.to(at::kFloat).contiguous() : weight;
}

bool suits_packed_kernel(const at::Tensor& array) {
  constexpr int64_t kVector = 8;
  return !array.defined() ||
         (array.is_contiguous() && array.size(-1) % kVector == 0 && is_aligned(array, kVector * sizeof(float)));
}

/// A call's inputs as the kernels read them.
struct RotaryOperands {
  explicit RotaryOperands(const Rotary::Call& call)
      : input(with_dense_rows(call.input)),
        weight(readable_weight(call.weight)),
        params{.type = element_type(input),
               .input = heads_view(input),
               .weight = address_of<float>(weight),
               .weight_offset = static_cast<float>(call.weight_offset),
               .epsilon = static_cast<float>(call.epsilon),
               .cos = heads_view(call.cos),
               .sin = heads_view(call.sin),
               .interleaved = call.interleaved} {}

  at::Tensor input;
  at::Tensor weight;
  cuda::rotary::Params params;
};

}  // namespace

void Rotary::forward_cuda(const Call& call, const Outputs& outputs) {
  const LaunchScope scope(call.input);
  RotaryOperands operands(call);
  operands.params.output = heads_view(outputs.output);
  cuda::rotary::forward(operands.params, scope.stream());
}

void Rotary::backward_cuda(const Call& call, const Outputs& /*outputs*/, const Outputs& incoming,
                           const Inputs& gradients) {
  const LaunchScope scope(call.input);
  const RotaryOperands operands(call);
  const at::Tensor grad_output = with_dense_rows(incoming.output);
  const at::Tensor grad_input = gradients.input.defined() ? gradients.input : empty_contiguous(call.input);
  cuda::rotary::BackwardParams params{operands.params, heads_view(grad_output)};
  params.output = heads_view(grad_input);
  at::Tensor partial_sums;
  if (gradients.weight.defined()) {
    partial_sums = operands.weight.new_empty({cuda::rotary::backward_blocks(params.input), params.input.columns});
  }
  params.partial_sums = address_of<float>(partial_sums);
  cuda::rotary::backward(params, scope.stream());
  if (partial_sums.defined()) gemm::sum_rows(partial_sums, gradients.weight);
}

bool packed_backward_to_float8_cuda(const QkvLayout& packing, const Rotary::Settings& settings,
                                    const PackedRotaryInputs& inputs, const at::Tensor& incoming,
                                    const PackedRotaryInputs& gradients) {
  Float8Gradient* const float8 = Float8Gradient::of(gradients.qkv);
  const bool has_norm = inputs.query_norm.defined();
  if (float8 == nullptr || !incoming.is_cuda()) return false;
  const auto heads_of = [&](const at::Tensor& qkv) {
    return split_heads(qkv, packing.query_width() + packing.key_width());
  };
  const Rotary::Call call{{heads_of(has_norm ? inputs.qkv : incoming), inputs.query_norm}, settings};
  const LaunchScope scope(incoming);
  const RotaryOperands operands(call);
  const at::Tensor key_weight = readable_weight(inputs.key_norm);
  const std::array arrays{call.input.transpose(1, 2), incoming, call.cos, call.sin, operands.weight, key_weight};
  if (!Rotary::suits_kernels(call) || !std::ranges::all_of(arrays, suits_packed_kernel)) return false;

  cuda::rotary::PackedParams params{{operands.params, heads_view(heads_of(incoming))},
                                    static_cast<int>(packing.query_width()),
                                    static_cast<int>(packing.key_heads),
                                    packing.is_gated,
                                    address_of<float>(key_weight)};
  float8->accept(gradients.qkv, cuda::rotary::partial_rows(params));
  if (float8->needs.floats) params.output = heads_view(heads_of(gradients.qkv));
  const bool trains_norm = gradients.query_norm.defined() || gradients.key_norm.defined();
  const at::Tensor by_head =
      trains_norm ? incoming.new_empty({packing.heads + packing.key_heads, call.input.size(3)}, at::kFloat)
                  : at::Tensor();
  const gemm::PartialSums of_norm(by_head, cuda::rotary::partial_rows(params));
  params.partial_sums = of_norm.address();
  gemm::Float8Launch launch(as_matrix(gradients.qkv), {float8->plain});
  launch.copies.partial_sums = address_of<float>(float8->partial_sums);
  cuda::rotary::backward_to_float8(params, launch.copies, scope.stream());
  of_norm.add_up();
  if (gradients.query_norm.defined()) gemm::sum_rows(by_head.slice(0, 0, packing.heads), gradients.query_norm);
  if (gradients.key_norm.defined()) gemm::sum_rows(by_head.slice(0, packing.heads), gradients.key_norm);
  return true;
}

}  // namespace heddle::backends
