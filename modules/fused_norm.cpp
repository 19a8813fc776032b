#include <heddle/autograd/layers/modulation.h>
#include <heddle/autograd/layers/operations.h>
#include <heddle/autograd/layers/residual.h>
#include <heddle/modules/fused_norm.h>
#include <heddle/modules/support/options.h>
#include <torch/types.h>

namespace heddle {

void describe(yaml::Fields& fields, FusedNormOptions& options) {
  modules::describe_type(fields, FusedNormOptions::kType);
  modules::describe_size(fields, "embed_dim", options.embed_dim());
  modules::describe_norm(fields, options.norm_type(), options.eps());
  fields.optional("bias", options.bias());
  fields.optional("elementwise_affine", options.elementwise_affine());
}

FusedNormImpl::FusedNormImpl(FusedNormOptions settings) : options(settings) { FusedNormImpl::reset(); }

void FusedNormImpl::reset() {
  modules::validate(options);
  if (!options.elementwise_affine()) return;
  const double start = options.norm_type() == NormType::kZeroCenteredRms ? 0 : 1;
  weight = register_parameter("weight", torch::full({options.embed_dim()}, start));
  if (options.norm_type() == NormType::kLayer && options.bias()) {
    bias = register_parameter("bias", torch::zeros({options.embed_dim()}));
  }
}

void FusedNormImpl::pretty_print(std::ostream& stream) const { modules::print(stream, options); }

// NOLINTNEXTLINE(readability-make-member-function-const): AnyModule takes no const `forward`
at::Tensor FusedNormImpl::forward(const at::Tensor& input, const at::Tensor& scale, const at::Tensor& shift) {
  const autograd::Checks check(FusedNormOptions::kType);
  return autograd::run_norm(modulated_norm(check, input, weights(scale, shift), /*rounds=*/false)).output;
}

at::Tensor FusedNormImpl::forward_to_projection(Residual& residual, const at::Tensor& scale,
                                                const at::Tensor& shift) const {
  const ResidualNormOutputs outputs = fused_residual_norm(residual, weights(scale, shift), NormedForms::kForProjection);
  residual = {outputs.sum};
  return outputs.for_projection;
}

Residual FusedNormImpl::forward_residual(const Residual& residual, const at::Tensor& scale,
                                         const at::Tensor& shift) const {
  return autograd::run_post_norm(residual, weights(scale, shift));
}

}  // namespace heddle
