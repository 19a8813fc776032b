#include <heddle/autograd/attention/prepass.h>
#include <heddle/autograd/attention/run.h>
#include <heddle/autograd/support/fused_operation.h>
#include <heddle/backends/attention/attention.h>
#include <heddle/backends/dropout/dropout.h>

namespace heddle::autograd {
namespace {

const FusedOperation<backends::Attention> kAttention("_attention_forward", "_attention_backward");

}  // namespace

AttentionCall plan_attention(const Checks& check, AttentionCall call) {
  const NoAutocast no_autocast;
  const backends::Backend& backend = backends::require(check.function(), call);
  call.backend = backend.name;
  if (call.dropout_p > 0) call.dropout_seed = backends::draw_dropout_seed(call.query.device());
  if (!backend.needs_prepass) return call;
  if (call.mask.defined() && !call.mask_summary.defined()) call.mask_summary = run_prepass(call.mask);
  if (call.layout.defined() && !call.block_lists.defined())
    call.block_lists = run_prepass(call.layout, call.block_size);
  return call;
}

AttentionResult run_attention(const Checks& check, const AttentionCall& call) {
  return kAttention(plan_attention(check, call));
}

}  // namespace heddle::autograd
