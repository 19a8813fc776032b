#include <ATen/ExpandUtils.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <heddle/autograd/attention/mask_forms.h>
#include <heddle/autograd/softmax.h>
#include <heddle/autograd/support/checks.h>
#include <heddle/autograd/support/function.h>
#include <heddle/autograd/support/inner_operator.h>
#include <heddle/backends/dropout/dropout.h>
#include <heddle/backends/softmax/softmax.h>

namespace heddle {
namespace autograd {
namespace {

namespace backend = backends::softmax;

// A tensor of any rank as [batch, heads, rows, columns].
at::Tensor four_axes(const at::Tensor& tensor) {
  return tensor.defined() ? with_rank(tensor, 4).flatten(0, -4) : tensor;
}

void softmax_forward_kernel(const at::Tensor& input, const MaybeTensor& mask, const MaybeTensor& seed, bool causal,
                            bool log, double scale, double dropout_p, const at::Tensor& output,
                            const MaybeTensor& dropped, const MaybeTensor& keeps) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  backend::forward({{causal, log, scale, dropout_p}, four_axes(input), plain(mask), plain(seed)},
                   {four_axes(output), four_axes(plain(dropped)), four_axes(plain(keeps))});
}

const InnerOperator<softmax_forward_kernel> kSoftmaxForward(
    "_softmax_forward(Tensor input, Tensor? mask, Tensor? seed, bool causal, bool log, float scale, float dropout_p, "
    "Tensor(a!) output, Tensor(b!)? dropped, Tensor(c!)? keeps) -> ()");

void softmax_backward_kernel(const at::Tensor& output, const MaybeTensor& keeps, const MaybeTensor& grad_output,
                             const MaybeTensor& grad_dropped, bool causal, bool log, double scale, double dropout_p,
                             const at::Tensor& grad_input, const MaybeTensor& grad_mask) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  backend::backward(
      {causal, log, scale, dropout_p}, {.output = four_axes(output), .keeps = four_axes(plain(keeps))},
      {four_axes(plain(grad_output)), four_axes(plain(grad_dropped)), four_axes(grad_input), plain(grad_mask)});
}

const InnerOperator<softmax_backward_kernel> kSoftmaxBackward(
    "_softmax_backward(Tensor output, Tensor? keeps, Tensor? grad_output, Tensor? grad_dropped, bool causal, bool log, "
    "float scale, float dropout_p, Tensor(a!) grad_input, Tensor(b!)? grad_mask) -> ()");

enum SoftmaxOutput : uint8_t { kSoftmax, kDropped, kKeeps };

struct SoftmaxSteps {
  enum Input : uint8_t { kInput, kMask };

  static Tensors forward(Context& context, const backend::Call& call) {
    const auto empty = [&](at::ScalarType type) { return call.input.new_empty_symint(call.input.sym_sizes(), type); };
    const at::Tensor output = empty(call.input.scalar_type());
    const at::Tensor dropped = call.dropout_p > 0 ? empty(call.input.scalar_type()) : at::Tensor();
    const at::Tensor keeps = call.dropout_p > 0 ? empty(at::kBool) : at::Tensor();
    kSoftmaxForward(call.input, maybe(call.mask), maybe(call.dropout_seed), call.causal, call.log, call.scale,
                    call.dropout_p, output, maybe(dropped), maybe(keeps));
    // Of the mask, backward needs only the sizes.
    const at::Tensor mask = call.mask.defined() ? call.mask.new_empty({}).expand_as(call.mask) : at::Tensor();
    context.save_for_backward({output, keeps, mask});
    context.saved_data["settings"] = std::tuple(call.causal, call.log, call.scale, call.dropout_p);
    return {output, dropped, keeps};
  }

  static Tensors backward(const Backward& state) {
    const auto [causal, log, scale, dropout_p] =
        state.context.saved_data.at("settings").to<std::tuple<bool, bool, double, double>>();
    const auto [output, keeps, mask] = std::tie(state.saved[0], state.saved[1], state.saved[2]);
    const Tensors& incoming = state.incoming;
    if (!incoming[kSoftmax].defined() && !incoming[kDropped].defined()) return Tensors(2);
    if (at::GradMode::is_enabled()) {
      const at::Tensor scores =
          backend::score_gradient({causal, log, scale, dropout_p}, {.output = output, .keeps = keeps},
                                  {incoming[kSoftmax], incoming[kDropped]});
      return {scores.mul(scale), state.needed[kMask] ? at::sum_to(four_axes(scores), mask.sym_sizes()) : at::Tensor()};
    }
    const at::Tensor grad_input = output.new_empty_symint(output.sym_sizes());
    const at::Tensor grad_mask = state.needed[kMask] ? mask.new_empty_symint(mask.sym_sizes()) : at::Tensor();
    kSoftmaxBackward(output, maybe(keeps), maybe(incoming[kSoftmax]), maybe(incoming[kDropped]), causal, log, scale,
                     dropout_p, grad_input, maybe(grad_mask));
    return {grad_input, grad_mask};
  }
};

Tensors run(const Checks& check, const at::Tensor& input, const MaybeTensor& given_mask,
            const backend::Settings& settings) {
  check.floats("input", input);
  check(!settings.causal || input.dim() >= 2, "is_causal needs an input of [..., rows, columns], but it is ",
        input.sym_sizes());
  check.finite("scale", settings.scale);
  check.probability("dropout_p", settings.dropout_p);
  const NoAutocast no_autocast;
  backend::Call call{settings, input};
  if (const at::Tensor mask = plain(given_mask); mask.defined()) {
    check.mask(mask, input.sym_sizes(), "the input's shape", "input", input);
    const at::Tensor widened = with_rank(input, 4);
    call.mask = four_axis_mask(mask, widened.sym_sizes().slice(0, widened.dim() - 3));
  }
  if (settings.dropout_p > 0) call.dropout_seed = backends::draw_dropout_seed(input.device());
  return Function<SoftmaxSteps>::run({input, call.mask}, call);
}

}  // namespace
}  // namespace autograd

at::Tensor softmax(const at::Tensor& input, const std::optional<at::Tensor>& mask, const SoftmaxOptions& options) {
  return autograd::run(autograd::Checks("softmax"), input, mask,
                       {.causal = options.is_causal(), .scale = options.scale()})
      .front();
}

at::Tensor log_softmax(const at::Tensor& input, const std::optional<at::Tensor>& mask, const SoftmaxOptions& options) {
  return autograd::run(autograd::Checks("log_softmax"), input, mask,
                       {.causal = options.is_causal(), .log = true, .scale = options.scale()})
      .front();
}

std::tuple<at::Tensor, at::Tensor, at::Tensor> softmax_dropout(const at::Tensor& input,
                                                               const std::optional<at::Tensor>& mask, double dropout_p,
                                                               const SoftmaxOptions& options) {
  const autograd::Tensors outputs =
      autograd::run(autograd::Checks("softmax_dropout"), input, mask,
                    {.causal = options.is_causal(), .scale = options.scale(), .dropout_p = dropout_p});
  const at::Tensor& probabilities = outputs[autograd::kSoftmax];
  return {dropout_p > 0 ? outputs[autograd::kDropped] : probabilities, probabilities,
          autograd::dropout_mask_or_ones(outputs[autograd::kKeeps], probabilities)};
}

}  // namespace heddle
