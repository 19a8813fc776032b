#include <heddle/autograd/layers/names.h>
#include <heddle/modules/fused_linear.h>
#include <heddle/modules/linear_cross_entropy.h>
#include <heddle/modules/support/options.h>

namespace heddle {

void describe(yaml::Fields& fields, LinearCrossEntropyOptions& options) {
  modules::describe_type(fields, LinearCrossEntropyOptions::kType);
  modules::describe_size(fields, "embed_dim", options.embed_dim());
  modules::describe_size(fields, "classes", options.classes());
  fields.optional("ignore_index", options.ignore_index());
  fields.choice("reduction", options.reduction(), autograd::kReductionNames);
  fields.optional("softcap", options.softcap());
  fields.check(options.softcap() >= 0, "softcap", "must not be negative");
}

LinearCrossEntropyImpl::LinearCrossEntropyImpl(LinearCrossEntropyOptions settings) : options(settings) {
  LinearCrossEntropyImpl::reset();
}

void LinearCrossEntropyImpl::reset() {
  modules::validate(options);
  weight = register_parameter(
      "weight", FusedLinear(FusedLinearOptions(options.embed_dim(), options.classes()).bias(false))->weight);
}

void LinearCrossEntropyImpl::pretty_print(std::ostream& stream) const { modules::print(stream, options); }

at::Tensor LinearCrossEntropyImpl::forward(const at::Tensor& input, const at::Tensor& target) {
  return linear_cross_entropy(input, weight, target,
                              LinearCrossEntropyFuncOptions()
                                  .ignore_index(options.ignore_index())
                                  .reduction(options.reduction())
                                  .softcap(options.softcap()));
}

at::Tensor LinearCrossEntropyImpl::logits(const at::Tensor& input) const {
  const at::Tensor raw = fused_linear(input, {weight});
  return options.softcap() != 0 ? (raw / options.softcap()).tanh() * options.softcap() : raw;
}

}  // namespace heddle
