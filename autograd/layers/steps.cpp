#include <c10/core/GradMode.h>
#include <heddle/autograd/layers/steps.h>
#include <heddle/autograd/support/fused_operation.h>

namespace heddle::autograd {
namespace {

const FusedOperation<backends::Norm> kNorm("_norm_forward", "_norm_backward");
const FusedOperation<backends::Projection> kProjection("_projection_forward", "_projection_backward");
const FusedOperation<backends::Rotary> kRotary("_rotary_forward", "_rotary_backward");

double weight_offset_of(NormType type) { return type == NormType::kZeroCenteredRms ? 1 : 0; }

}  // namespace

backends::Norm::Call checked_norm(const Checks& check, const std::string& prefix, const backends::Norm::Inputs& inputs,
                                  NormType type, double eps, bool narrows) {
  const auto& [input, weight, bias] = inputs;
  check.floats("input", input);
  check(input.dim() > 0, "input must be [..., E], but has no axes");
  check.float_vector(prefix + "weight", weight, input.sym_size(-1), "input", input);
  if (bias.defined()) check.float_vector(prefix + "bias", bias, input.sym_size(-1), "input", input);
  check.epsilon("eps", eps);
  backends::Norm::Call call{inputs, {eps, type == NormType::kLayer, weight_offset_of(type)}};
  if (narrows && autocast_type(input) != input.scalar_type()) call.narrow_type = autocast_type(input);
  return call;
}

backends::Projection::Call checked_projection(const Checks& check, const std::string& prefix, const at::Tensor& like,
                                              const LinearWeights& weights) {
  const LoraWeights& lora = weights.lora;
  backends::Projection::Call call{{like}};
  auto& [weight, bias, down, up] = call.linear;
  const auto matrix = [&](const std::string& name, const at::Tensor& given, const c10::SymInt& columns) {
    at::Tensor tensor = checked_weight(check, prefix + name, given, "input", like);
    check(tensor.dim() == 2 && tensor.sym_size(1) == columns, prefix, name, " must be a matrix of ", columns,
          " columns, but is ", tensor.sym_sizes());
    return tensor;
  };
  weight = matrix("weight", weights.weight, like.sym_size(-1));
  if (weights.bias.defined()) {
    bias = checked_weight(check, prefix + "bias", weights.bias, prefix + "weight", like);
    check.float_vector(prefix + "bias", bias, weight.sym_size(0), prefix + "weight", weight);
  }
  if (!lora.down.defined() && !lora.up.defined()) return call;

  down = matrix("lora.down", lora.down, like.sym_size(-1));
  up = matrix("lora.up", lora.up, down.sym_size(0));
  check(up.sym_size(0) == weight.sym_size(0), prefix, "lora.up must have the weight's ", weight.sym_size(0),
        " rows, but is ", up.sym_sizes());
  check(lora.dropout_p >= 0 && lora.dropout_p < 1, prefix, "lora.dropout_p must be in [0, 1), but is ", lora.dropout_p);
  if (lora.dropout_p > 0) {
    call.keeps = empty_contiguous(like, at::kBool).bernoulli_(1 - lora.dropout_p);
    up = matrix("lora.up", lora.up.div(1 - lora.dropout_p), down.sym_size(0));
  }
  return call;
}

backends::Rotary::Settings checked_rotary(const Checks& check, const at::Tensor& heads, const RotaryTables& tables,
                                          NormType norm, double eps) {
  check(norm != NormType::kLayer, "QK-norm is an RMSNorm, but its type is kLayer");
  check.epsilon("QK-norm's eps", eps);
  backends::Rotary::Settings settings{
      .interleaved = tables.interleaved, .epsilon = eps, .weight_offset = weight_offset_of(norm)};
  if (!tables.cos.defined() && !tables.sin.defined()) return settings;
  const auto checked = [&](std::string_view name, const at::Tensor& given) {
    check.floats(name, given);
    check.same_device(name, given, "the input", heads);
    check(!given.requires_grad() || !c10::GradMode::is_enabled(), name, " has no gradient, but requires one");
    const at::Tensor table = with_rank(given, 3);
    check(given.dim() >= 2 && table.dim() == 3 && table.sym_size(1) == heads.sym_size(2) &&
              (table.sym_size(0) == 1 || table.sym_size(0) == heads.sym_size(0)) && table.sym_size(2) > 0 &&
              2 * table.sym_size(2) <= heads.sym_size(3),
          name, " must be [S, pairs] or [B, S, pairs] with B = ", heads.sym_size(0), ", S = ", heads.sym_size(2),
          " and one column for each of up to ", heads.sym_size(3) / 2, " pairs of channels, but is ",
          given.sym_sizes());
    return table.to(accumulation_type(heads)).contiguous().unsqueeze(1);
  };
  settings.cos = checked("cos", tables.cos);
  settings.sin = checked("sin", tables.sin);
  check(settings.cos.sym_sizes() == settings.sin.sym_sizes(), "cos and sin must have one shape, but are ",
        tables.cos.sym_sizes(), " and ", tables.sin.sym_sizes());
  return settings;
}

backends::Norm::Outputs run_norm(const backends::Norm::Call& call) { return kNorm(call); }
backends::Projection::Outputs run_projection(const backends::Projection::Call& call) { return kProjection(call); }
backends::Rotary::Outputs run_rotary(const backends::Rotary::Call& call) { return kRotary(call); }

}  // namespace heddle::autograd
