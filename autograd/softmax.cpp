#include <heddle/autograd/attention/mask_forms.h>
#include <heddle/autograd/softmax.h>
#include <heddle/autograd/support/checks.h>
#include <heddle/autograd/support/fused_operation.h>
#include <heddle/backends/dropout/dropout.h>
#include <heddle/backends/softmax/softmax.h>

namespace heddle {
namespace autograd {
namespace {

using backends::Softmax;

const FusedOperation<Softmax> kSoftmax("_softmax_forward", "_softmax_backward");

Softmax::Outputs run_softmax(const Checks& check, const at::Tensor& input, const std::optional<at::Tensor>& given_mask,
                             const Softmax::Settings& settings) {
  check.floats("input", input);
  check(!settings.causal || input.dim() >= 2, "is_causal needs an input of [..., rows, columns], but it is ",
        input.sym_sizes());
  check.finite("scale", settings.scale);
  check.probability("dropout_p", settings.dropout_p);
  Softmax::Call call{{input}, settings};
  if (const at::Tensor mask = given_mask.value_or(at::Tensor()); mask.defined()) {
    check.mask(mask, input.sym_sizes(), "the input's shape", "input", input);
    const at::Tensor widened = with_rank(input, 4);
    call.mask = four_axis_mask(mask, widened.sym_sizes().slice(0, widened.dim() - 3));
  }
  if (settings.dropout_p > 0) call.dropout_seed = backends::draw_dropout_seed(input.device());
  return kSoftmax(call);
}

template <auto& kFunction>
at::Tensor softmax_operator(const at::Tensor& input, const std::optional<at::Tensor>& mask, bool is_causal,
                            double scale) {
  return kFunction(input, mask, SoftmaxOptions().is_causal(is_causal).scale(scale));
}

auto softmax_dropout_operator(const at::Tensor& input, const std::optional<at::Tensor>& mask, bool is_causal,
                              double dropout_p, double scale) {
  return softmax_dropout(input, mask, dropout_p, SoftmaxOptions().is_causal(is_causal).scale(scale));
}

TORCH_LIBRARY_FRAGMENT(heddle, library) {
  library.def("softmax(Tensor input, Tensor? mask=None, bool is_causal=False, *, float scale=1.0) -> Tensor",
              softmax_operator<heddle::softmax>);
  library.def("log_softmax(Tensor input, Tensor? mask=None, bool is_causal=False, *, float scale=1.0) -> Tensor",
              softmax_operator<heddle::log_softmax>);
  library.def(R"(softmax_dropout(Tensor input, Tensor? mask=None, bool is_causal=False, float dropout_p=0.0, *,
                 float scale=1.0) -> (Tensor output, Tensor probabilities, Tensor dropout_mask))",
              softmax_dropout_operator);
  library.impl("softmax_dropout", c10::DispatchKey::FuncTorchBatchedDecomposition, softmax_dropout_operator);
}

}  // namespace
}  // namespace autograd

at::Tensor softmax(const at::Tensor& input, const std::optional<at::Tensor>& mask, const SoftmaxOptions& options) {
  return autograd::run_softmax(autograd::Checks("softmax"), input, mask,
                               {.causal = options.is_causal(), .scale = options.scale()})
      .output;
}

at::Tensor log_softmax(const at::Tensor& input, const std::optional<at::Tensor>& mask, const SoftmaxOptions& options) {
  return autograd::run_softmax(autograd::Checks("log_softmax"), input, mask,
                               {.causal = options.is_causal(), .log = true, .scale = options.scale()})
      .output;
}

std::tuple<at::Tensor, at::Tensor, at::Tensor> softmax_dropout(const at::Tensor& input,
                                                               const std::optional<at::Tensor>& mask, double dropout_p,
                                                               const SoftmaxOptions& options) {
  const auto [probabilities, dropped, drawn_mask] =
      autograd::run_softmax(autograd::Checks("softmax_dropout"), input, mask,
                            {.causal = options.is_causal(), .scale = options.scale(), .dropout_p = dropout_p});
  return {dropout_p > 0 ? dropped : probabilities, probabilities,
          autograd::dropout_mask_or_ones(drawn_mask, probabilities)};
}

}  // namespace heddle
