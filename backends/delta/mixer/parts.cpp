#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/softplus.h>
#include <ATen/ops/stack.h>
#include <heddle/backends/delta/mixer/parts.h>
#include <heddle/backends/norm/norm.h>
#include <heddle/cuda/delta/mixer/limits.h>

namespace heddle::backends {
namespace {

at::Tensor in_accumulation_type(const at::Tensor& tensor) { return tensor.to(accumulation_type(tensor)); }

at::Tensor silu_derivative(const at::Tensor& x) {
  const at::Tensor sigmoid = x.sigmoid();
  return sigmoid * (1 + x * (1 - sigmoid));
}

bool suits_row_kernels(const at::Tensor& rows) {
  constexpr int64_t kAlignment = cuda::delta::kRowAlignment;
  return suits_kernels(rows) && rows.size(1) % kAlignment == 0 && rows.stride(0) % kAlignment == 0 &&
         rows.storage_offset() % kAlignment == 0;
}

/// Moves rows along their sequences, as a convolution's taps do.
class TapShifts {
 public:
  explicit TapShifts(const CausalConvolution::Call& call) : weight_(call.weight) {
    const int64_t tokens = call.input.size(0);
    const at::Tensor numbers = at::arange(tokens + 1, call.input.options().dtype(at::kLong));
    if (call.cu_seqlens.defined()) {
      const at::Tensor starts = call.cu_seqlens.to(at::kLong).clamp(0, tokens);
      places_ = numbers - std::get<0>(numbers.new_zeros({tokens + 1}).scatter(0, starts, starts).cummax(0));
    } else {
      places_ = numbers.remainder(std::max<int64_t>(call.length, 1));
    }
    places_ = places_.narrow(0, 0, tokens).unsqueeze(1);
  }

  /// Returns the row that each token reads through a tap, which is 0 before the token's sequence.
  [[nodiscard]] at::Tensor read_by(int64_t tap, const at::Tensor& rows) const {
    if (distance(tap) == 0) return rows;
    const at::Tensor moved = at::constant_pad_nd(rows, {0, 0, distance(tap), 0}).narrow(0, 0, rows.size(0));
    return moved.masked_fill(places_ < distance(tap), 0);
  }

  /// The transpose of `read_by`: each token gets the row of its reader.
  [[nodiscard]] at::Tensor of_reader(int64_t tap, const at::Tensor& rows) const {
    if (distance(tap) == 0) return rows;
    const at::Tensor readers = rows.masked_fill(places_ < distance(tap), 0);
    return at::constant_pad_nd(readers, {0, 0, 0, distance(tap)}).slice(0, distance(tap));
  }

  /// Returns the sum over the taps of their weights times `shifted(tap)`.
  [[nodiscard]] at::Tensor weighted_sum(const auto& shifted) const {
    const at::Tensor by_tap = weight_.squeeze(1).t().contiguous();
    at::Tensor sum = shifted(0) * by_tap[0];
    for (int64_t tap = 1; tap < by_tap.size(0); ++tap) sum = sum.addcmul(shifted(tap), by_tap[tap]);
    return sum;
  }

 private:
  [[nodiscard]] int64_t distance(int64_t tap) const { return weight_.size(2) - 1 - tap; }

  at::Tensor weight_;
  at::Tensor places_;  ///< [tokens, 1]: how many tokens of its sequence come before each
};

at::Tensor as_norm_heads(const GatedNorm::Call& call, const at::Tensor& rows) {
  const int64_t width = call.weight.size(0);
  return in_accumulation_type(rows).unflatten(1, {rows.size(1) / width, width});
}

Norm::Call ungated_norm(const GatedNorm::Call& call) {
  return {{as_norm_heads(call, call.input), call.weight}, {.epsilon = call.epsilon, .subtracts_mean = false}};
}

}  // namespace

CausalConvolution::Outputs CausalConvolution::compose(const Call& call) {
  const TapShifts shifts(call);
  const at::Tensor input = in_accumulation_type(call.input);
  const at::Tensor sum = shifts.weighted_sum([&](int64_t tap) { return shifts.read_by(tap, input); });
  return {at::silu(sum).to(call.input.scalar_type())};
}

CausalConvolution::Inputs CausalConvolution::compose_backward(const Call& call, const Outputs& /*outputs*/,
                                                              const Outputs& incoming, const Inputs& wanted) {
  const TapShifts shifts(call);
  const at::Tensor input = in_accumulation_type(call.input);
  std::vector<at::Tensor> taps(call.weight.size(2));
  const at::Tensor sum = shifts.weighted_sum([&](int64_t tap) { return taps[tap] = shifts.read_by(tap, input); });
  const at::Tensor grad_sum = incoming.output * silu_derivative(sum);
  Inputs gradients{shifts.weighted_sum([&](int64_t tap) { return shifts.of_reader(tap, grad_sum); })};
  if (!wanted.weight.defined()) return gradients;
  for (at::Tensor& tap : taps) tap = (tap * grad_sum).sum(0);
  gradients.weight = at::stack(taps, 1).unsqueeze(1);
  return gradients;
}

bool CausalConvolution::suits_kernels(const Call& call) {
  return suits_row_kernels(call.input) && call.input.size(0) <= cuda::delta::kMaxRows &&
         call.weight.size(2) == cuda::delta::kConvolutionTaps;
}

DeltaGates::Outputs DeltaGates::compose(const Call& call) {
  // Above this, softplus is its argument in float64 too.
  constexpr double kLinearFrom = 40;
  const std::vector<at::Tensor> b_and_a = in_accumulation_type(call.input).chunk(2, 1);
  return {-call.a_log.exp() * at::softplus(b_and_a[1] + call.dt_bias, 1, kLinearFrom), b_and_a[0].sigmoid()};
}

DeltaGates::Inputs DeltaGates::compose_backward(const Call& call, const Outputs& /*outputs*/, const Outputs& incoming,
                                                const Inputs& /*wanted*/) {
  const auto [log_decay, beta] = compose(call);
  const at::Tensor a = call.input.chunk(2, 1)[1] + call.dt_bias;
  const at::Tensor grad_a = incoming.log_decay * -call.a_log.exp() * a.sigmoid();
  return {at::cat({incoming.beta * beta * (1 - beta), grad_a}, 1), (incoming.log_decay * log_decay).sum(0),
          grad_a.sum(0)};
}

bool DeltaGates::suits_kernels(const Call& call) { return backends::suits_kernels(call.input); }

GatedNorm::Outputs GatedNorm::compose(const Call& call) {
  const at::Tensor normed = Norm::compose(ungated_norm(call)).output.flatten(1);
  return {(normed * at::silu(in_accumulation_type(call.gate))).to(call.input.scalar_type())};
}

GatedNorm::Inputs GatedNorm::compose_backward(const Call& call, const Outputs& /*outputs*/, const Outputs& incoming,
                                              const Inputs& wanted) {
  const Norm::Call norm = ungated_norm(call);
  const at::Tensor gate = as_norm_heads(call, call.gate);
  const at::Tensor gradient = as_norm_heads(call, incoming.output);
  const Norm::Inputs of_norm =
      Norm::compose_backward(norm, {}, {gradient * at::silu(gate)}, {call.input, wanted.weight});
  return {of_norm.input.flatten(1), (gradient * Norm::compose(norm).output * silu_derivative(gate)).flatten(1),
          of_norm.weight};
}

bool GatedNorm::suits_kernels(const Call& call) {
  const int64_t width = call.weight.size(0);
  return suits_row_kernels(call.gate) && width % cuda::delta::kRowAlignment == 0 &&
         width <= cuda::delta::kMaxNormWidth && call.input.numel() / width <= cuda::delta::kMaxRows;
}

}  // namespace heddle::backends
