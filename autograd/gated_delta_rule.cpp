#include <heddle/autograd/attention/options.h>
#include <heddle/autograd/gated_delta_rule.h>
#include <heddle/autograd/support/fused_operation.h>
#include <heddle/backends/delta/delta_rule.h>
#include <torch/library.h>

namespace heddle {
namespace {

using backends::DeltaRule;

const autograd::FusedOperation<DeltaRule> kDeltaRule("_gated_delta_rule_forward", "_gated_delta_rule_backward");

void check_delta_heads(const autograd::Checks& check, const DeltaRule::Inputs& heads) {
  const auto& [query, key, value] = std::tie(heads.query, heads.key, heads.value);
  check.floats("query", query);
  check.same_kind("key", key, "query", query);
  check.same_kind("value", value, "query", query);
  check(query.dim() == 4 && query.sym_sizes() == key.sym_sizes(), "query and key must both be [B, Hk, S, Dk], but are ",
        query.sym_sizes(), " and ", key.sym_sizes());
  check(value.dim() == 4 && value.sym_size(0) == key.sym_size(0) && value.sym_size(2) == key.sym_size(2),
        "value must be [B, Hv, S, Dv] with the B and S of key, ", key.sym_sizes(), ", but is ", value.sym_sizes());
  check(key.sym_size(1) > 0 && value.sym_size(1) % key.sym_size(1) == 0, "the ", key.sym_size(1),
        " heads of key must divide the ", value.sym_size(1), " heads of value");
}

/// Returns a gate or a state in the type that the rule computes in.
at::Tensor checked_delta_floats(const autograd::Checks& check, std::string_view name, const at::Tensor& tensor,
                                std::string_view meaning, c10::SymIntArrayRef sizes, const at::Tensor& query) {
  check.floats(name, tensor);
  check.same_device(name, tensor, "query", query);
  check(tensor.sym_sizes() == sizes, name, " must be ", meaning, ", which is ", sizes, ", but is ", tensor.sym_sizes());
  return tensor.to(accumulation_type(query));
}

std::tuple<at::Tensor, at::Tensor> delta_rule_operator(const at::Tensor& query, const at::Tensor& key,
                                                       const at::Tensor& value, const at::Tensor& log_decay,
                                                       const at::Tensor& beta, std::optional<double> scale,
                                                       bool normalize, const std::optional<at::Tensor>& initial_state,
                                                       const std::optional<at::Tensor>& cu_seqlens) {
  return gated_delta_rule(query, key, value, log_decay, beta,
                          GatedDeltaRuleOptions()
                              .scale(scale)
                              .normalize(normalize)
                              .initial_state(initial_state.value_or(at::Tensor()))
                              .cu_seqlens(cu_seqlens.value_or(at::Tensor())));
}

TORCH_LIBRARY_FRAGMENT(heddle, library) {
  library.def(R"(gated_delta_rule(
      Tensor query, Tensor key, Tensor value, Tensor log_decay, Tensor beta, *, float? scale=None, bool normalize=True,
      Tensor? initial_state=None, Tensor? cu_seqlens=None
      ) -> (Tensor, Tensor))",
              delta_rule_operator);
}

}  // namespace

std::tuple<at::Tensor, at::Tensor> gated_delta_rule(const at::Tensor& query, const at::Tensor& key,
                                                    const at::Tensor& value, const at::Tensor& log_decay,
                                                    const at::Tensor& beta, const GatedDeltaRuleOptions& options) {
  const autograd::Checks check("gated_delta_rule");
  DeltaRule::Call call{{autograd::autocast(query), autograd::autocast(key), autograd::autocast(value)},
                       {.scale = options.scale(), .normalize = options.normalize()}};
  check_delta_heads(check, call);
  if (call.scale) check.finite("scale", *call.scale);
  const c10::SymIntArrayRef by_token = value.sym_sizes().slice(0, 3);
  call.log_decay = checked_delta_floats(check, "log_decay", log_decay, "[B, Hv, S]", by_token, call.query);
  call.beta = checked_delta_floats(check, "beta", beta, "[B, Hv, S]", by_token, call.query);
  if (options.cu_seqlens().defined()) {
    call.cu_seqlens = checked_lengths(check, "cu_seqlens", options.cu_seqlens(), query);
    check(call.cu_seqlens.sym_size(0) > 1, "cu_seqlens must be [sequences + 1], with at least one sequence, but is ",
          call.cu_seqlens.sym_sizes());
    check(query.sym_size(0) == 1, "with cu_seqlens, B must be 1, but query is ", query.sym_sizes());
  }
  if (options.initial_state().defined()) {
    call.initial_state = checked_delta_floats(check, "initial_state", options.initial_state(),
                                              "[sequences, Hv, Dk, Dv]", call.state_sizes(), call.query);
  }
  const DeltaRule::Outputs outputs = kDeltaRule(call);
  return {outputs.output, outputs.final_state};
}

}  // namespace heddle
