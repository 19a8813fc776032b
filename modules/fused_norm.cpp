#include <heddle/autograd/layers/steps.h>
#include <heddle/modules/fused_norm.h>
#include <heddle/modules/support/options.h>
#include <torch/types.h>

namespace heddle {
namespace {

at::Tensor normalize_with(const FusedNormImpl& norm, const at::Tensor& input, bool narrows) {
  backends::Norm::Call call =
      checked_norm(autograd::Checks(FusedNormOptions::kType), "", {input, norm.weight, norm.bias},
                   norm.options.norm_type(), norm.options.eps(), narrows);
  call.is_only_narrow = call.narrow_type.has_value();
  const backends::Norm::Outputs outputs = autograd::run_norm(call);
  return call.is_only_narrow ? outputs.narrow_output : outputs.output;
}

}  // namespace

void describe(yaml::Fields& fields, FusedNormOptions& options) {
  modules::describe_type(fields, FusedNormOptions::kType);
  modules::describe_size(fields, "embed_dim", options.embed_dim());
  modules::describe_norm(fields, options.norm_type(), options.eps());
}

FusedNormImpl::FusedNormImpl(FusedNormOptions settings) : options(settings) { FusedNormImpl::reset(); }

void FusedNormImpl::reset() {
  modules::validate(options);
  const double start = options.norm_type() == NormType::kZeroCenteredRms ? 0 : 1;
  weight = register_parameter("weight", torch::full({options.embed_dim()}, start));
  if (options.norm_type() == NormType::kLayer) bias = register_parameter("bias", torch::zeros({options.embed_dim()}));
}

void FusedNormImpl::pretty_print(std::ostream& stream) const { modules::print(stream, options); }

// NOLINTNEXTLINE(readability-make-member-function-const): AnyModule takes no const `forward`
at::Tensor FusedNormImpl::forward(const at::Tensor& input) { return normalize_with(*this, input, /*narrows=*/false); }

at::Tensor FusedNormImpl::forward_to_projection(const at::Tensor& input) const {
  return normalize_with(*this, input, /*narrows=*/true);
}

}  // namespace heddle
