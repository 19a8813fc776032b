#include <ATen/Context.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/_fused_sdp_choice.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <ATen/ops/where.h>
#include <heddle/backends/attention/aten/scores.h>
#include <heddle/backends/attention/aten/sdpa.h>

#include <array>
#include <mutex>
#include <shared_mutex>
#include <utility>

namespace heddle::backends::sdpa {
namespace {

// LibTorch's only way to pin a kernel is its process-wide switches. A call that pins one holds this alone, and the
// others share it.
std::shared_mutex& switches_mutex() {
  static std::shared_mutex instance;
  return instance;
}

class Pin {
 public:
  explicit Pin(Kernel kernel) : lock_(switches_mutex()) {
    set({kernel == Kernel::kCudnn, kernel == Kernel::kFlash, kernel == Kernel::kEfficient, false});
  }
  Pin(const Pin&) = delete;
  Pin& operator=(const Pin&) = delete;
  ~Pin() { set(previous_); }

 private:
  using Switches = std::array<bool, 4>;

  static void set(const Switches& on) {
    at::globalContext().setSDPUseCuDNN(on[0]);
    at::globalContext().setSDPUseFlash(on[1]);
    at::globalContext().setSDPUseMemEfficient(on[2]);
    at::globalContext().setSDPUseMath(on[3]);
  }

  std::scoped_lock<std::shared_mutex> lock_;
  Switches previous_{at::globalContext().userEnabledCuDNNSDP(), at::globalContext().userEnabledFlashSDP(),
                     at::globalContext().userEnabledMemEfficientSDP(), at::globalContext().userEnabledMathSDP()};
};

// LibTorch's fused kernels need dense rows, and on a GPU they fault on rows that are not aligned.
at::Tensor aligned(const at::Tensor& tensor) {
  const auto is_aligned = [&](const c10::SymInt& offset) { return tensor.is_cpu() || offset % 8 == 0; };
  bool fits = tensor.sym_stride(3) == 1 && is_aligned(tensor.sym_storage_offset());
  for (int axis = 0; axis < 3; ++axis)
    fits = fits && is_aligned(tensor.sym_stride(axis)) && tensor.sym_stride(axis) != 0;
  return fits ? tensor : tensor.clone(at::MemoryFormat::Contiguous);
}

struct Arguments {
  at::Tensor query;
  at::Tensor key;
  at::Tensor value;
  std::optional<at::Tensor> mask;
  at::Tensor sees_nothing;  ///< defined with the mask
  bool is_causal = false;
  std::optional<double> scale;
  bool enable_gqa;

  explicit Arguments(const AttentionCall& call)
      : query(call.query),
        key(aligned(without_padding(call, call.key))),
        value(aligned(without_padding(call, call.value))),
        scale(call.given_scale),
        enable_gqa(call.query.sym_size(1) != call.key.sym_size(1)) {
    // LibTorch's kernels mask before they scale, which a scale of 0 or less turns into NaN.
    if (scale && *scale <= 0) query = query * std::exchange(*scale, 1);
    query = aligned(query);
    is_causal = call.band.is_causal() && !call.mask.defined() && has_only_mask_and_causality(call);
    if (is_causal) return;
    const ScoreTerms terms(call);
    if (!terms.bias.defined() && !terms.hidden.defined()) return;

    // LibTorch's mask has the inputs' type and its log-sum-exp is one number, so each row's largest entry is moved to
    // 0.
    at::Tensor bias = terms.bias.defined() ? terms.bias : query.new_zeros({});
    if (terms.hidden.defined()) bias = at::where(terms.hidden, -kInfinity, bias);
    // A mask that is constant along the keys has no gradient but rounding errors, which cancel through the maximum.
    const bool is_row_constant = call.mask.defined() && call.mask.sym_size(3) == 1;
    const at::Tensor largest = (is_row_constant ? bias : bias.detach()).amax(-1, /*keepdim=*/true);
    sees_nothing = largest == -kInfinity;
    bias = (bias - largest).masked_fill(sees_nothing, 0).to(query.scalar_type());
    mask = bias.expand_symint({-1, -1, -1, key.sym_size(2)}).contiguous();
    // LibTorch's kernel saves nothing for backward unless an input other than the mask needs a gradient.
    if (mask->requires_grad() && !value.requires_grad()) value = value.detach().requires_grad_();
  }
};

}  // namespace

Refusal limits(const AttentionCall& call, Kernel kernel) {
  if (call.query.sym_numel() == 0 || call.value.sym_numel() == 0) return "it takes no empty tensors";
  if (call.dropout_p == 1) return "it needs a dropout_p below 1";
  if (call.query.is_cuda() && call.query.sym_size(0).max(call.query.sym_size(1)) > 65535) {
    return "it takes at most 65,535 batch entries or heads on a GPU";
  }
  if (kernel == Kernel::kAny) return std::nullopt;
  const Arguments a(call);
  const Pin pin(kernel);
  try {
    at::_fused_sdp_choice(a.query, a.key, a.value, a.mask, call.dropout_p, a.is_causal, a.scale, a.enable_gqa);
  } catch (const c10::Error& error) {
    return c10::str("LibTorch's kernel does not take it, for reasons that it prints as warnings: ", error.msg());
  }
  return std::nullopt;
}

AttentionResult compose(const AttentionCall& call, Kernel kernel) {
  const Arguments a(call);
  std::shared_lock unpinned(switches_mutex(), std::defer_lock);
  std::optional<Pin> pin;
  if (kernel == Kernel::kAny) {
    unpinned.lock();
  } else {
    pin.emplace(kernel);
  }
  const at::Tensor output = at::scaled_dot_product_attention(a.query, a.key, a.value, a.mask, call.dropout_p,
                                                             a.is_causal, a.scale, a.enable_gqa);
  return {.output = a.mask ? at::where(a.sees_nothing, 0, output) : output};
}

}  // namespace heddle::backends::sdpa
