#include <heddle/backends/attention/flash/flash.h>
#include <heddle/backends/attention/flash/sage.h>

namespace heddle::backends::sage {

Refusal refusal(const AttentionCall& call) {
  constexpr int64_t kWidestHead = 128;
  if (Refusal extra = refuse_extras(call)) return extra;
  if (call.dropout_p > 0) return "it has no dropout";
  if (call.alibi_slopes.defined()) return "it has no ALiBi";
  if (call.layout.defined()) return "it takes no block layout";
  if (call.mask.defined() && call.mask.is_floating_point()) return "it takes bool masks, and this one is a float mask";
  if (call.scale <= 0) return c10::str("it needs a positive scale, and this one is ", call.scale);
  const c10::SymInt head_dim = call.query.sym_size(3).max(call.value.sym_size(3));
  if (head_dim > kWidestHead) {
    return c10::str("it takes head sizes up to ", kWidestHead, ", and this one is ", head_dim);
  }
  if (c10::elementSize(call.query.scalar_type()) != 2) {
    return c10::str("it needs float16 or bfloat16, and the inputs are ", call.query.scalar_type());
  }
  if (Refusal fused = flash::refusal(flash::Mainloop::kHopper, call)) return fused;
  if (flash::best_mainloop(call) != flash::Mainloop::kHopper) return "it needs a Hopper GPU (compute capability 9.0)";
  return std::nullopt;
}

}  // namespace heddle::backends::sage
