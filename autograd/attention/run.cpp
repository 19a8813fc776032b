#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/TracerMode.h>
#include <heddle/autograd/attention/prepass.h>
#include <heddle/autograd/attention/run.h>
#include <heddle/autograd/saved/recipes.h>
#include <heddle/autograd/support/fused_operation.h>
#include <heddle/backends/attention/attention.h>
#include <heddle/backends/dropout/dropout.h>

namespace heddle::autograd {
namespace {

const FusedOperation<backends::Attention> kAttention("_attention_forward", "_attention_backward",
                                                     offer_results<backends::Attention, Cost::kAttention>);

// A tracer or a transform would not see the prepass of a `keep`. Under those, each pass runs its own.
bool is_eager(const AttentionCall& call) {
  return !at::tracer::impl::is_dispatch_enabled() &&
         !at::areAnyTensorSubclassLike({call.query, call.key, call.tables, call.expressions.integer_tables,
                                        call.key_lengths, call.query_starts, call.key_starts});
}

}  // namespace

AttentionCall plan_attention(const Checks& check, AttentionCall call) {
  const NoAutocast no_autocast;
  // A backend that needs a GPU saves what the others do.
  if (is_dry_run_for_gpu() && backends::select(check.function(), call).backend == nullptr) call.backend = "auto";
  const backends::Backend& backend = backends::require(check.function(), call);
  call.backend = backend.name;
  if (call.dropout_p > 0) call.dropout_seed = backends::draw_dropout_seed(call.query.device());
  if (!backend.needs_prepass) return call;
  if (call.mask.defined() && !call.mask_summary.defined()) call.mask_summary = run_prepass(call.mask);
  if (call.layout.defined() && !call.block_lists.defined())
    call.block_lists = run_prepass(call.layout, call.block_size);
  if (call.find_keep_summary && is_eager(call) && !call.has_no_scores())
    call.expressions.keep_summary = call.find_keep_summary(call);
  return call;
}

AttentionResult run_attention(const Checks& check, const AttentionCall& call) {
  return kAttention(plan_attention(check, call));
}

}  // namespace heddle::autograd
