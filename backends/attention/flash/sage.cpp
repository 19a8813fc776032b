#include <heddle/backends/attention/flash/flash.h>
#include <heddle/backends/attention/flash/sage.h>
#include <heddle/backends/runtime/kernels.h>

namespace heddle::backends::sage {

Refusal limits(const AttentionCall& call) {
  constexpr int64_t kWidestHead = 128;
  if (call.given_scale.value_or(1) <= 0) return c10::str("it needs a positive scale, and this one is ", call.scale());
  const c10::SymInt head_dim = call.query.sym_size(3).max(call.value.sym_size(3));
  if (head_dim > kWidestHead) {
    return c10::str("it takes head sizes up to ", kWidestHead, ", and this one is ", head_dim);
  }
  if (Refusal fused = flash::limits(flash::Instructions::kBest, call)) return fused;
  if (!runs_hopper_kernels(call.query.device())) return "it needs a Hopper GPU (compute capability 9.0)";
  return std::nullopt;
}

}  // namespace heddle::backends::sage
