#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>
#include <heddle/backends/norm/norm.h>
#include <heddle/backends/rotary/rotary.h>
#include <heddle/cuda/rotary/limits.h>

namespace heddle::backends {
namespace {

at::Tensor rotated(const at::Tensor& heads, const at::Tensor& cos, const at::Tensor& sin, bool interleaved) {
  const c10::SymInt pairs = cos.sym_size(3);
  const int64_t axis = interleaved ? 4 : 3;
  const at::Tensor both = heads.slice_symint(3, 0, 2 * pairs)
                              .unflatten_symint(3, interleaved ? std::array<c10::SymInt, 2>{pairs, 2}
                                                               : std::array<c10::SymInt, 2>{2, pairs});
  const at::Tensor x = both.select(axis, 0);
  const at::Tensor y = both.select(axis, 1);
  const at::Tensor turned = at::stack({x * cos - y * sin, y * cos + x * sin}, axis).flatten(3);
  return 2 * pairs == heads.sym_size(3) ? turned : at::cat({turned, heads.slice_symint(3, 2 * pairs)}, 3);
}

Norm::Call head_norm(const Rotary::Call& call) {
  return {{call.input.to(accumulation_type(call.input)), call.weight},
          {.epsilon = call.epsilon, .subtracts_mean = false, .weight_offset = call.weight_offset}};
}

}  // namespace

Rotary::Outputs Rotary::compose(const Call& call) {
  at::Tensor heads = call.weight.defined() ? Norm::compose(head_norm(call)).output : call.input;
  if (call.cos.defined()) heads = rotated(heads, call.cos, call.sin, call.interleaved);
  return {heads.to(call.input.scalar_type())};
}

Rotary::Inputs Rotary::compose_backward(const Call& call, const Outputs& /*outputs*/, const Outputs& incoming,
                                        const Inputs& wanted) {
  const at::Tensor gradient =
      call.cos.defined() ? rotated(incoming.output, call.cos, -call.sin, call.interleaved) : incoming.output;
  if (!call.weight.defined()) return {gradient};
  const Norm::Inputs of_norm = Norm::compose_backward(head_norm(call), {}, {gradient}, {call.input, wanted.weight});
  return {of_norm.input, of_norm.weight};
}

Rotary::Outputs Rotary::empty_outputs(const Call& call) {
  return {empty_contiguous(call.input.transpose(1, 2)).transpose(1, 2)};
}

bool Rotary::suits_kernels(const Call& call) {
  return backends::suits_kernels(call.input) && call.input.sym_size(3) <= cuda::rotary::kMaxHeadDim &&
         call.input.sym_numel() / call.input.sym_size(3) <= INT32_MAX;
}

}  // namespace heddle::backends
