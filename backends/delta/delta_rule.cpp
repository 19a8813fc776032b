#include <heddle/backends/delta/delta_rule.h>
#include <heddle/cuda/delta/workspace.h>

#include <cmath>

namespace heddle::backends {
namespace {

/// A projection leaves its heads inside the tokens, and takes their gradient in that layout.
at::Tensor empty_with_heads_inside(const at::Tensor& like) {
  return like.defined() ? empty_contiguous(like.transpose(1, 2)).transpose(1, 2) : like;
}

bool has_delta_kernel_sizes(const DeltaRule::Call& call) {
  return call.key.element_size() == 2 && call.key.sym_size(3) <= cuda::delta::kKeyChannels &&
         call.key.sym_size(3) % 8 == 0 && call.value.sym_size(3) % 8 == 0;
}

}  // namespace

c10::SymInt DeltaRule::Call::sequences() const {
  return cu_seqlens.defined() ? cu_seqlens.sym_size(0) - 1 : value.sym_size(0);
}

std::vector<c10::SymInt> DeltaRule::Call::state_sizes() const {
  return {sequences(), value.sym_size(1), key.sym_size(3), value.sym_size(3)};
}

double DeltaRule::Call::query_scale() const {
  return scale.value_or(1 / std::sqrt(static_cast<double>(std::max<int64_t>(key.size(3), 1))));
}

DeltaRule::Outputs DeltaRule::empty_outputs(const Call& call) {
  return {empty_with_heads_inside(call.value), call.beta.new_empty_symint(call.state_sizes()), empty_records(call)};
}

at::Tensor DeltaRule::empty_records(const Call& call) {
  if (!has_delta_kernel_sizes(call)) return {};
  const c10::SymInt slots = cuda::delta::slots_for(call.value.sym_size(2), call.sequences(), call.cu_seqlens.defined());
  return call.value.new_empty_symint({slots, call.value.sym_size(1), cuda::delta::kRecordBytes}, at::kByte);
}

DeltaRule::Inputs DeltaRule::empty_gradients(const Inputs& wanted, const Outputs& /*incoming*/) {
  return {empty_with_heads_inside(wanted.query), empty_with_heads_inside(wanted.key),
          empty_with_heads_inside(wanted.value), empty_contiguous(wanted.log_decay),
          empty_contiguous(wanted.beta),         empty_contiguous(wanted.initial_state)};
}

int64_t DeltaRule::workspace_bytes(const Call& call, bool is_backward) {
  constexpr int64_t kChunk = cuda::delta::kChunk;
  const int64_t slots =
      cuda::delta::slots_for(call.value.size(2), call.sequences().expect_int(), call.cu_seqlens.defined());
  const int64_t heads = call.value.size(1);
  const int64_t keys = call.key.size(3);
  const int64_t values = call.value.size(3);
  if (has_delta_kernel_sizes(call)) {
    const int64_t unit_heads = call.normalizes_ahead() ? 2 * call.key.numel() * call.key.element_size() : 0;
    return unit_heads + (is_backward ? cuda::delta::workspace_bytes(slots, heads, values) : 0);
  }
  // An estimate of the composition's matrices for each chunk: states, those of a row for each token, and those of
  // pairs.
  const int64_t numbers = (3 * keys * values) + (6 * (keys + values + (2 * kChunk)) * kChunk);
  return (is_backward ? 2 : 1) * slots * heads * numbers * call.beta.element_size();
}

bool DeltaRule::suits_kernels(const Call& call) {
  return backends::suits_kernels(call.key) && call.value.sym_numel() > 0 && has_delta_kernel_sizes(call);
}

}  // namespace heddle::backends
