#include <heddle/autograd/softmax.h>
#include <heddle/modules/fused_softmax.h>
#include <heddle/modules/support/options.h>

namespace heddle {

FusedSoftmaxOptions& FusedSoftmaxOptions::keep_prob(double probability) {
  return dropout(modules::dropout_from_keep_prob(kType, probability));
}

void describe(yaml::Fields& fields, FusedSoftmaxOptions& options) {
  modules::describe_type(fields, FusedSoftmaxOptions::kType);
  fields.optional("log", options.log());
  fields.optional("causal", options.causal());
  fields.optional("scale", options.scale());
  modules::describe_dropout(fields, options.dropout());
  fields.check(!options.log() || options.dropout() == 0, "log",
               "excludes dropout, which has no meaning for log-probabilities");
}

FusedSoftmaxImpl::FusedSoftmaxImpl(const FusedSoftmaxOptions& settings) : options(settings) {
  FusedSoftmaxImpl::reset();
}

void FusedSoftmaxImpl::reset() { modules::validate(options); }

void FusedSoftmaxImpl::pretty_print(std::ostream& stream) const { modules::print(stream, options); }

// NOLINTNEXTLINE(readability-make-member-function-const): AnyModule takes no const forward
at::Tensor FusedSoftmaxImpl::forward(const at::Tensor& input, const at::Tensor& mask) {
  const auto call = SoftmaxOptions().is_causal(options.causal()).scale(options.scale());
  if (options.log()) return heddle::log_softmax(input, mask, call);
  if (!is_training() || options.dropout() == 0) return heddle::softmax(input, mask, call);
  return std::get<0>(softmax_dropout(input, mask, options.dropout(), call));
}

}  // namespace heddle
