#include <c10/core/GradMode.h>
#include <heddle/autograd/layers/operations.h>
#include <heddle/autograd/saved/recipes.h>
#include <heddle/autograd/support/fused_operation.h>

namespace heddle::autograd {
namespace {

const FusedOperation<backends::Norm> kNorm("_norm_forward", "_norm_backward", offer_norm);
const FusedOperation<backends::Linear> kLinear("_linear_forward", "_linear_backward", offer_linear);
const FusedOperation<backends::Rotary> kRotary("_rotary_forward", "_rotary_backward",
                                               offer_elementwise<backends::Rotary>);

double weight_offset_of(NormType type) { return type == NormType::kZeroCenteredRms ? 1 : 0; }

backends::gemm::Operand checked_operand(const Checks& check, const std::string& name, backends::gemm::Operand matrix,
                                        const at::Tensor& like, const c10::SymInt& columns) {
  if (matrix.is_quantized()) {
    for (const auto& [label, tensor] : {std::pair{name, matrix.values}, {name + "'s scales", matrix.scales}}) {
      check.defined(label, tensor);
      check.same_device(label, tensor, "input", like);
      check(!tensor.requires_grad(), name, " is quantized, so it has no gradient, but requires one");
    }
  } else {
    check(!matrix.scales.defined(), name, " has scales, but its format is kFloat");
    matrix.values = checked_weight(check, name, matrix.values, "input", like);
  }
  check(matrix.values.dim() == 2 && matrix.size(1) == columns, name, " must be a matrix of ", columns,
        " columns, but is ", matrix.values.sym_sizes());
  return matrix;
}

// The CPU emulates FP8 in every layer, whatever its size.
backends::Float8Use checked_float8(const Checks& check, const at::Tensor& like, const backends::Linear::Layer& layer) {
  if (!uses_float8() || like.scalar_type() != at::kBFloat16 || like.numel() == 0 || layer.out_features() == 0)
    return {};
  const std::string lack = backends::gemm::lack_of_float8(like.device());
  check(lack.empty(), lack);
  const int64_t width = like.size(-1);
  return {.is_on = (like.is_cpu() && !is_dry_run_for_gpu()) ||
                   backends::gemm::gains_from_float8(like.numel() / width, width, layer.out_features().expect_int()),
          .trains_weight = layer.weight.values.requires_grad() && c10::GradMode::is_enabled()};
}

}  // namespace

backends::Norm::Call checked_norm(const Checks& check, const std::string& prefix, const backends::Norm::Inputs& inputs,
                                  NormType type, double eps, bool rounds) {
  const auto& [input, weight, bias] = inputs;
  check.floats("input", input);
  check(input.dim() > 0, "input must be [..., E], but has no axes");
  if (weight.defined()) check.float_vector(prefix + "weight", weight, input.sym_size(-1), "input", input);
  if (bias.defined()) check.float_vector(prefix + "bias", bias, input.sym_size(-1), "input", input);
  check.epsilon("eps", eps);
  backends::Norm::Call call{inputs, {eps, type == NormType::kLayer, weight.defined() ? weight_offset_of(type) : 1}};
  if (rounds && autocast_type(input) != input.scalar_type()) call.rounded_type = autocast_type(input);
  return call;
}

at::Tensor stand_in_with_width(const at::Tensor& tokens, const c10::SymInt& width) {
  std::vector<c10::SymInt> sizes = tokens.sym_sizes().vec();
  sizes.back() = width;
  return tokens.new_empty({}, autocast_type(tokens)).expand_symint(sizes);
}

backends::Linear::Layer checked_linear(const Checks& check, const std::string& prefix, const at::Tensor& like,
                                       const LinearWeights& weights) {
  const auto& [weight, bias, lora, scales, format] = weights;
  backends::Linear::Layer layer{
      checked_operand(check, prefix + "weight", {weight, scales, format}, like, like.sym_size(-1))};
  layer.float8 = checked_float8(check, like, layer);
  if (bias.defined()) {
    layer.bias = checked_weight(check, prefix + "bias", bias, prefix + "weight", like);
    check.float_vector(prefix + "bias", layer.bias, layer.out_features(), prefix + "weight", weight);
  }
  if (!lora.down.defined() && !lora.up.defined()) return layer;

  layer.lora_a = checked_operand(check, prefix + "lora.down", lora.down, like, like.sym_size(-1)).values;
  const auto checked_b = [&](const at::Tensor& given) {
    return checked_operand(check, prefix + "lora.up", given, like, layer.lora_a.sym_size(0)).values;
  };
  layer.lora_b = checked_b(lora.up);
  check(layer.lora_b.sym_size(0) == layer.out_features(), prefix, "lora.up must have the weight's ",
        layer.out_features(), " rows, but is ", lora.up.sym_sizes());
  check(lora.blocks > 0 && layer.lora_b.sym_size(0) % lora.blocks == 0 && layer.lora_b.sym_size(1) % lora.blocks == 0,
        prefix, "lora.blocks must divide both sizes of lora.up, ", lora.up.sym_sizes(), ", but is ", lora.blocks);
  check(lora.dropout_p >= 0 && lora.dropout_p < 1, prefix, "lora.dropout_p must be in [0, 1), but is ", lora.dropout_p);
  if (lora.dropout_p > 0) {
    layer.dropout_mask = empty_contiguous(like, at::kBool).bernoulli_(1 - lora.dropout_p);
    layer.lora_b = checked_b(lora.up.div(1 - lora.dropout_p));
  }
  return layer;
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
at::Tensor run_linear(const at::Tensor& input, const backends::Linear::Layer& layer) {
  return kLinear({{input, layer}}).output;
}
backends::Rotary::Outputs run_rotary(const backends::Rotary::Call& call) { return kRotary(call); }

}  // namespace heddle::autograd
