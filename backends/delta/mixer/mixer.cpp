#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <heddle/backends/delta/delta_rule.h>
#include <heddle/backends/delta/mixer/mixer.h>
#include <heddle/backends/delta/mixer/parts.h>
#include <heddle/core/attention/heads.h>
#include <heddle/cuda/delta/mixer/limits.h>

namespace heddle::backends {
namespace {

at::Tensor as_token_rows(const at::Tensor& sequences) { return sequences.flatten(0, 1); }

at::Tensor aligned_contiguous(const at::Tensor& tensor) {
  const bool is_aligned = tensor.sym_storage_offset() % cuda::delta::kRowAlignment == 0;
  return is_aligned ? tensor.contiguous() : tensor.clone(at::MemoryFormat::Contiguous);
}

/// The calls that a DeltaMixer is made of. The functions that take tensors also view those tensors' gradients.
class MixerCalls {
 public:
  explicit MixerCalls(const DeltaMixer::Call& call) : call_(call) {}

  [[nodiscard]] at::Tensor qkv_in(const at::Tensor& qkvz) const { return qkvz.slice(-1, 0, call_.convolution.size(0)); }
  [[nodiscard]] at::Tensor z_in(const at::Tensor& qkvz) const { return qkvz.slice(-1, call_.convolution.size(0)); }

  [[nodiscard]] DeltaRule::Inputs heads_of(const DeltaMixer::Outputs& tensors) const {
    const c10::SymInt value_heads = call_.a_log.sym_size(0);
    const c10::SymInt keys = (call_.convolution.sym_size(0) - (value_heads * call_.norm.sym_size(0))) / 2;
    const at::Tensor& qkv = tensors.convolved;
    return {split_heads(qkv.slice_symint(2, 0, keys), call_.key_heads),
            split_heads(qkv.slice_symint(2, keys, 2 * keys), call_.key_heads),
            split_heads(qkv.slice_symint(2, 2 * keys), value_heads), tensors.log_decay.mT(), tensors.beta.mT()};
  }

  [[nodiscard]] at::Tensor context_of(const DeltaMixer::Outputs& tensors) const {
    return split_heads(tensors.context, call_.a_log.sym_size(0));
  }

  [[nodiscard]] CausalConvolution::Call convolution(const at::Tensor& qkv) const {
    return {{as_token_rows(qkv), call_.convolution.contiguous()}, {qkv.size(1), call_.cu_seqlens}};
  }

  [[nodiscard]] DeltaGates::Call gates() const {
    return {as_token_rows(call_.ba).contiguous(), call_.a_log.contiguous(), call_.dt_bias.contiguous()};
  }

  [[nodiscard]] DeltaRule::Call rule(const DeltaMixer::Outputs& outputs) const {
    return {heads_of(outputs), {.cu_seqlens = call_.cu_seqlens}};
  }

  /// Returns a call with the sizes and the types of the rule's, before there are any outputs.
  [[nodiscard]] DeltaRule::Call rule_sizes() const {
    const at::Tensor gate = call_.a_log.expand_symint({call_.ba.sym_size(0), call_.ba.sym_size(1), -1});
    return rule({.convolved = qkv_in(call_.qkvz), .log_decay = gate, .beta = gate});
  }

  [[nodiscard]] GatedNorm::Call norm(const at::Tensor& context, const at::Tensor& qkvz) const {
    return {{as_token_rows(context), z_in(as_token_rows(qkvz)), call_.norm.contiguous()}, call_.epsilon};
  }

  void run_gates(const DeltaMixer::Outputs& outputs) const {
    DeltaGates::forward(gates(), DeltaGates::Outputs{as_token_rows(outputs.log_decay), as_token_rows(outputs.beta)});
  }

  /// Runs the parts after the convolution and the gates. A `state` is read, and then overwritten.
  void run_rule_and_norm(const at::Tensor& qkvz, const DeltaMixer::Outputs& outputs, const at::Tensor& state) const {
    DeltaRule::Call delta = rule(outputs);
    delta.initial_state = state;
    DeltaRule::forward(delta, DeltaRule::Outputs{context_of(outputs), state, outputs.records});
    const GatedNorm::Call gated = norm(outputs.context, qkvz);
    const at::Tensor output = as_token_rows(outputs.output);
    if constexpr (kWithCuda) {
      if (call_.forms.plain && GatedNorm::forward_to_float8_cuda(gated, output, outputs.float8)) return;
    }
    gemm::write_and_quantize(output, outputs.float8,
                             [&](const at::Tensor& floats) { GatedNorm::forward(gated, GatedNorm::Outputs{floats}); });
  }

 private:
  const DeltaMixer::Call& call_;
};

}  // namespace

DeltaMixer::Outputs DeltaMixer::compose(const Call& call) {
  const MixerCalls calls(call);
  const auto as_sequences = [&](const at::Tensor& rows) { return rows.unflatten(0, call.qkvz.sizes().slice(0, 2)); };
  const auto [log_decay, beta] = DeltaGates::compose(calls.gates());
  const at::Tensor convolved = CausalConvolution::compose(calls.convolution(calls.qkv_in(call.qkvz))).output;
  const Outputs heads{{}, as_sequences(convolved), as_sequences(log_decay), as_sequences(beta)};
  const at::Tensor context = merge_heads(DeltaRule::compose(calls.rule(heads)).output);
  return {as_sequences(GatedNorm::compose(calls.norm(context, call.qkvz)).output)};
}

DeltaMixer::Outputs DeltaMixer::empty_outputs(const Call& call) {
  const auto tokens_of = [&](const at::Tensor& like, const c10::SymInt& width) {
    return like.new_empty_symint({call.qkvz.sym_size(0), call.qkvz.sym_size(1), width});
  };
  const c10::SymInt heads = call.a_log.sym_size(0);
  const c10::SymInt values = heads * call.norm.sym_size(0);
  const at::Tensor context = tokens_of(call.qkvz, values);
  return {.output = (call.forms.floats ? empty_contiguous : stand_in_for)(context, {}),
          .convolved = tokens_of(call.qkvz, call.convolution.sym_size(0)),
          .log_decay = tokens_of(call.a_log, heads),
          .beta = tokens_of(call.a_log, heads),
          .context = context,
          .records = DeltaRule::empty_records(MixerCalls(call).rule_sizes()),
          .float8 = gemm::empty_float8_copies(as_token_rows(context), gemm::kFloat8, call.forms)};
}

int64_t DeltaMixer::workspace_bytes(const Call& call, bool is_backward) {
  // The gradients between the parts have the sizes of the parts' results, and together about that of the input.
  const int64_t gradients = is_backward ? call.qkvz.numel() * call.qkvz.element_size() : 0;
  return gradients + DeltaRule::workspace_bytes(MixerCalls(call).rule_sizes(), is_backward);
}

void DeltaMixer::forward(const Call& call, const Outputs& outputs) {
  const MixerCalls calls(call);
  const at::Tensor qkvz = aligned_contiguous(call.qkvz);
  CausalConvolution::forward(calls.convolution(calls.qkv_in(qkvz)),
                             CausalConvolution::Outputs{as_token_rows(outputs.convolved)});
  calls.run_gates(outputs);
  calls.run_rule_and_norm(qkvz, outputs, /*state=*/{});
}

void DeltaMixer::backward(const Call& call, const Outputs& outputs, const Outputs& incoming, const Inputs& gradients) {
  const MixerCalls calls(call);
  const at::Tensor qkvz = aligned_contiguous(call.qkvz);
  const at::Tensor grad_qkvz = as_token_rows(gradients.qkvz.defined() ? gradients.qkvz : empty_contiguous(qkvz));
  const at::Tensor grad_ba = as_token_rows(gradients.ba.defined() ? gradients.ba : empty_contiguous(call.ba));
  Outputs inner = outputs;  // the gradients between the parts
  inner.records.reset();
  inner.output.reset();
  inner.float8 = {};
  for_each_tensor(inner, [](at::Tensor& tensor) { tensor = empty_contiguous(tensor); });

  GatedNorm::backward(calls.norm(outputs.context, qkvz), GatedNorm::Outputs{},
                      GatedNorm::Outputs{as_token_rows(aligned_contiguous(incoming.output))},
                      GatedNorm::Inputs{as_token_rows(inner.context), calls.z_in(grad_qkvz), gradients.norm});
  DeltaRule::backward(calls.rule(outputs), DeltaRule::Outputs{.records = outputs.records},
                      DeltaRule::Outputs{calls.context_of(inner)}, calls.heads_of(inner));
  DeltaGates::backward(calls.gates(), DeltaGates::Outputs{},
                       DeltaGates::Outputs{as_token_rows(inner.log_decay), as_token_rows(inner.beta)},
                       DeltaGates::Inputs{grad_ba, gradients.a_log, gradients.dt_bias});
  CausalConvolution::backward(calls.convolution(calls.qkv_in(qkvz)), CausalConvolution::Outputs{},
                              CausalConvolution::Outputs{as_token_rows(inner.convolved)},
                              CausalConvolution::Inputs{calls.qkv_in(grad_qkvz), gradients.convolution});
}

DeltaMixer::Carry DeltaMixer::first_carry(const Call& call) {
  const DeltaRule::Call rule = MixerCalls(call).rule_sizes();
  return {call.qkvz.new_zeros({call.qkvz.size(0), call.convolution.size(2) - 1, call.convolution.size(0)}),
          rule.beta.new_zeros_symint(rule.state_sizes())};
}

at::Tensor DeltaMixer::extend(const Call& call, const Carry& carry, const at::Tensor& real) {
  const MixerCalls calls(call);
  const at::Tensor qkvz = aligned_contiguous(call.qkvz);
  const int64_t tokens = qkvz.size(1);
  const int64_t history = carry.tail.size(1);
  Outputs outputs = empty_outputs(call);

  const at::Tensor joined = at::cat({carry.tail, calls.qkv_in(qkvz)}, 1);
  const at::Tensor convolved = empty_contiguous(joined);
  CausalConvolution::forward(calls.convolution(joined), CausalConvolution::Outputs{as_token_rows(convolved)});
  outputs.convolved = convolved.slice(1, history);
  calls.run_gates(outputs);
  if (real.defined()) {
    const auto range = [&](int64_t end) { return at::arange(end, real.options()).unsqueeze(1); };
    const at::Tensor counts = real.view({-1, 1, 1});
    carry.tail.copy_(joined.gather(1, (counts + range(history)).expand_as(carry.tail)));
    // A token that neither decays nor writes leaves the state as it is.
    for (const at::Tensor& gate : {outputs.log_decay, outputs.beta}) gate.masked_fill_(range(tokens) >= counts, 0);
  } else {
    carry.tail.copy_(joined.slice(1, tokens));
  }
  calls.run_rule_and_norm(qkvz, outputs, carry.state);
  return outputs.output;
}

}  // namespace heddle::backends
