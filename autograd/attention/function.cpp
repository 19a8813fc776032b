#include <ATen/TensorOperators.h>
#include <ATen/ops/empty_strided.h>
#include <heddle/autograd/attention/function.h>
#include <heddle/autograd/attention/pass.h>
#include <heddle/backends/attention/aten/reference.h>

#include <ranges>

namespace heddle::autograd {
namespace {

// Uninitialized [B, H, S, width]: channels first, or with the heads inside the tokens if they are in `like`.
at::Tensor empty_heads(const at::Tensor& like, const c10::SymInt& width, bool channels_first) {
  std::array<int64_t, 4> order{0, 1, 2, 3};
  if (channels_first) {
    order = {0, 1, 3, 2};
  } else if (like.sym_stride(1) < like.sym_stride(2)) {
    order = {0, 2, 1, 3};
  }
  const std::array sizes{like.sym_size(0), like.sym_size(1), like.sym_size(2), width};
  std::array<c10::SymInt, 4> strides;
  c10::SymInt stride = 1;
  for (const int64_t axis : order | std::views::reverse) {
    strides[axis] = std::exchange(stride, stride * sizes[axis].max(1));
  }
  return at::empty_strided_symint(sizes, strides, like.options());
}

class AttentionSteps {
 public:
  enum Input : uint8_t { kQuery, kKey, kValue, kMask, kSinks, kInputs };

  static Tensors inputs(const AttentionCall& call) { return {call.query, call.key, call.value, call.mask, call.sinks}; }

  static Tensors forward(Context& context, AttentionPass pass) {
    pass.forward(empty_heads(pass.call.query, pass.call.value.sym_size(3), pass.call.returns_channels_first));
    pass.save(context, inputs(pass.call));
    const AttentionResult& result = pass.result;
    const at::Tensor lse = pass.call.returns_lse ? result.row_stats[0] + result.row_stats[1] : at::Tensor();
    return {result.output, lse, result.probabilities, result.dropout_mask};
  }

  static Tensors backward(const Backward& state) {
    const AttentionPass pass = AttentionPass::restore(state);
    if (at::GradMode::is_enabled()) {
      return state.recompute([&](const Tensors& aliases) { return compose(pass.call, aliases); });
    }
    Tensors wanted(kInputs);
    for (size_t i = 0; i < kInputs; ++i) {
      if (!state.needed[i]) continue;
      const at::Tensor& input = state.saved[i];
      wanted[i] = i <= kValue ? empty_heads(input, input.sym_size(3), is_channels_first_view(input))
                              : input.new_empty_symint(input.sym_sizes());
    }
    pass.backward({state.incoming[kOutput], state.incoming[kLse], state.incoming[kProbabilities], wanted[kQuery],
                   wanted[kKey], wanted[kValue], wanted[kMask], wanted[kSinks]});
    return wanted;
  }

 private:
  static Tensors compose(AttentionCall call, const Tensors& inputs) {
    std::tie(call.query, call.key, call.value, call.mask, call.sinks) =
        std::tie(inputs[kQuery], inputs[kKey], inputs[kValue], inputs[kMask], inputs[kSinks]);
    const backends::Composed composed = backends::reference::compose(call);
    return {composed.output, composed.lse, composed.probabilities};
  }
};

}  // namespace

Tensors run_attention(const Checks& check, const AttentionCall& call, std::string_view backend_names) {
  const NoAutocast no_autocast;
  const AttentionPass pass = AttentionPass::plan(check.function(), call, backend_names);
  if (pass.backend->compose == nullptr) return Function<AttentionSteps>::run(AttentionSteps::inputs(call), pass);
  const backends::Composed composed = pass.backend->compose(pass.call);
  return {composed.output, composed.lse};
}

}  // namespace heddle::autograd
