#include <ATen/ExpandUtils.h>
#include <ATen/TensorOperators.h>
#include <heddle/backends/attention/aten/scores.h>
#include <heddle/backends/dropout/dropout.h>
#include <heddle/backends/runtime/kernels.h>
#include <heddle/backends/softmax/softmax.h>

namespace heddle::backends::softmax {
namespace {

// The gradient of the output before dropout, from both ways in which a loss may read it.
at::Tensor total_incoming(const Settings& settings, const Result& result, const Gradients& gradients) {
  const at::ScalarType type = accumulation_type(result.output);
  if (!gradients.dropped.defined()) return gradients.output.to(type);
  const at::Tensor through_dropout = apply_dropout(gradients.dropped.to(type), result.keeps, settings.dropout_p);
  return gradients.output.defined() ? through_dropout + gradients.output : through_dropout;
}

}  // namespace

void forward(const Call& call, const Result& result) {
  if (result.output.numel() == 0) return;
  if constexpr (kWithCuda) {
    if (suits_cuda(result.output)) return forward_cuda(call, result);
  }
  at::Tensor scores = call.input.to(accumulation_type(call.input)) * call.scale;
  if (call.mask.defined()) {
    if (call.mask.is_floating_point()) scores += call.mask;
    scores.masked_fill_(hidden_by(call.mask), -kInfinity);
  }
  if (call.causal) scores.masked_fill_(scores.new_ones(scores.sizes().slice(2), at::kBool).triu_(1), -kInfinity);
  const at::Tensor sees_nothing = scores.amax(-1, /*keepdim=*/true) == -kInfinity;
  const at::Tensor output =
      (call.log ? scores.log_softmax(-1) : scores.softmax(-1)).masked_fill_(sees_nothing, call.log ? -kInfinity : 0);
  result.output.copy_(output);
  if (!result.keeps.defined()) return;
  const Region all{.batch = {0, scores.size(0)},
                   .heads = {0, scores.size(1)},
                   .queries = {0, scores.size(2)},
                   .keys = {0, scores.size(3)}};
  result.keeps.copy_(dropout_keeps(call.dropout_seed, call.dropout_p, scores.size(1), all));
  result.dropped.copy_(apply_dropout(output, result.keeps, call.dropout_p));
}

at::Tensor score_gradient(const Settings& settings, const Result& result, const Gradients& gradients) {
  const at::Tensor output = result.output.to(accumulation_type(result.output));
  const at::Tensor incoming = total_incoming(settings, result, gradients);
  if (!settings.log) return output * (incoming - (output * incoming).sum(-1, /*keepdim=*/true));
  const at::Tensor visible = incoming.masked_fill(output == -kInfinity, 0);
  return visible - output.exp() * visible.sum(-1, /*keepdim=*/true);
}

void backward(const Settings& settings, const Result& result, const Gradients& gradients) {
  if constexpr (kWithCuda) {
    if (suits_cuda(result.output)) {
      // The kernel takes one incoming gradient. The mask's gradient is the input's before the scale.
      Settings unscaled = settings;
      if (gradients.mask.defined()) unscaled.scale = 1;
      if (!gradients.output.defined()) {
        backward_cuda(unscaled, result, gradients.dropped, gradients.input);
      } else {
        const at::Tensor incoming =
            gradients.dropped.defined() ? total_incoming(settings, result, gradients) : gradients.output;
        backward_cuda(unscaled, {.output = result.output}, incoming, gradients.input);
      }
      if (!gradients.mask.defined()) return;
      gradients.mask.copy_(at::sum_to(gradients.input.to(at::kFloat), gradients.mask.sizes()));
      gradients.input.mul_(settings.scale);
      return;
    }
  }
  const at::Tensor grad_scores = score_gradient(settings, result, gradients);
  if (gradients.mask.defined()) gradients.mask.copy_(at::sum_to(grad_scores, gradients.mask.sizes()));
  gradients.input.copy_(grad_scores.mul_(settings.scale));
}

}  // namespace heddle::backends::softmax
