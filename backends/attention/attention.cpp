#include <ATen/ExpandUtils.h>
#include <ATen/TensorOperators.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/add.h>
#include <ATen/ops/empty_strided.h>
#include <heddle/backends/attention/aten/packing.h>
#include <heddle/backends/attention/aten/reference.h>
#include <heddle/backends/attention/aten/scores.h>
#include <heddle/backends/attention/attention.h>
#include <heddle/core/attention/heads.h>

#include <ranges>

namespace heddle::backends {
namespace {

// Allocates [B, H, S, width]: channels first, or with the heads inside the tokens if they are in `like`.
at::Tensor empty_heads(const at::Tensor& like, const c10::SymInt& width, bool channels_first) {
  std::array<int64_t, 4> order{0, 1, 2, 3};
  if (channels_first) {
    order = {0, 1, 3, 2};
  } else if (like.sym_stride(1) < like.sym_stride(2)) {
    order = {0, 2, 1, 3};
  }
  const std::array sizes{like.sym_size(0), like.sym_size(1), like.sym_size(2), width};
  std::array<c10::SymInt, 4> strides;
  c10::SymInt stride = 1;
  for (const int64_t axis : order | std::views::reverse) {
    strides[axis] = std::exchange(stride, stride * sizes[axis].max(1));
  }
  return at::empty_strided_symint(sizes, strides, like.options());
}

// Reading a GPU's cumulative lengths here would make the host wait. There the backends give NaN for bad ones.
void check_cumulative_lengths(const char* side, const at::Tensor& starts, const c10::SymInt& longest,
                              const at::Tensor& tokens) {
  if (!starts.defined() || !starts.is_cpu() || at::isTensorSubclassLike(starts)) return;
  const std::span<const int> ends(starts.const_data_ptr<int>(), starts.numel());
  const auto check = [&](bool holds, const auto&... message) {
    TORCH_CHECK_VALUE(holds, "packed_attention: cu_seqlens_", side, message...);
  };
  check(ends.front() == 0, " must start with 0, before the running sums of the lengths, but starts with ",
        ends.front());
  check(ends.back() <= tokens.size(2), " ends with ", ends.back(), ", but there are only ", tokens.size(2), " tokens");
  for (size_t n = 1; n < ends.size(); ++n) {
    check(ends[n] >= ends[n - 1], " must not decrease, but goes from ", ends[n - 1], " to ", ends[n]);
  }
  for (size_t n = 1; n < ends.size(); ++n) {
    check(longest >= ends[n] - ends[n - 1], " gives sequence ", n - 1, " a length of ", ends[n] - ends[n - 1],
          ", but max_seqlen_", side, " is ", longest);
  }
}

void check_packing(const AttentionCall& call) {
  check_cumulative_lengths("q", call.query_starts, call.max_query_length, call.query);
  check_cumulative_lengths("k", call.key_starts, call.max_key_length, call.key);
}

void attend_to_nothing(const AttentionCall& call, const AttentionResult& result) {
  result.output.zero_();
  if (call.is_packed()) result.output.add_(nan_if_lengths_are_bad(call));
  if (!result.row_stats.defined()) return;
  result.row_stats[0].zero_();
  call.sinks.defined() ? result.row_stats[1].copy_(call.sinks.unsqueeze(1)) : result.row_stats[1].fill_(-kInfinity);
}

// Returns each row's part. A sink is a score whose value is zero, so its gradient is its probability times
// (dLSE - dO . O).
at::Tensor sink_gradients(const AttentionCall& call, const AttentionResult& result,
                          const AttentionGradients& gradients) {
  const at::Tensor log_sum = result.row_stats[1];
  // The rows' gradients mostly cancel in their sum, so they are kept in float64.
  const at::Tensor probability = (call.sinks.to(at::kDouble).unsqueeze(1) - result.row_stats[0] - log_sum).exp_();
  at::Tensor pull = result.output.to(log_sum.scalar_type(), false, /*copy=*/true).mul_(gradients.output).sum(-1).neg_();
  if (gradients.lse.defined()) pull += gradients.lse;
  return (probability * pull).masked_fill_(log_sum == -kInfinity, 0);
}

// Raising all of a row's logits together changes only its log-sum-exp. So a mask that is constant along the keys gets
// dLSE less the sink's gradient, where summing the scores' gradients would leave their rounding errors.
at::Tensor row_constant_gradient(const AttentionResult& result, const AttentionGradients& gradients,
                                 const at::Tensor& of_sinks) {
  if (!gradients.lse.defined() && !of_sinks.defined()) return gradients.mask.new_zeros({});
  at::Tensor rows =
      gradients.lse.defined() ? gradients.lse.masked_fill(result.row_stats[1] == -kInfinity, 0) : -of_sinks;
  if (gradients.lse.defined() && of_sinks.defined()) rows -= of_sinks;
  return at::sum_to(rows.unsqueeze(-1), gradients.mask.sizes());
}

// Inside torch.func, a mask does not show that an outer level wants its gradient, so the backend was chosen without it.
const Backend& backend_for_gradients(const AttentionCall& call, const AttentionGradients& gradients) {
  const Backend& chosen = backend_named(call.backend);
  return gradients.mask.defined() && !chosen.features.contains(Feature::kMaskGradient) ? backend_named("chunked")
                                                                                       : chosen;
}

}  // namespace

AttentionResult Attention::compose(const Call& call) {
  check_packing(call);
  const Backend& backend = backend_named(call.backend);
  const AttentionResult result = backend.compose != nullptr ? backend.compose(call) : reference::compose(call);
  if (!backend.saves_probabilities) return {.output = result.output, .lse = result.lse};
  return {.output = result.output,
          .probabilities = result.probabilities.to(result.output.scalar_type()),
          .dropout_mask = result.dropout_mask};
}

AttentionResult Attention::empty_outputs(const Call& call) {
  return empty_outputs(call, empty_heads(call.query, call.value.sym_size(3), call.returns_channels_first),
                       call.query.sym_sizes().slice(0, 3), call.key.sym_size(2));
}

AttentionResult Attention::empty_outputs(const Settings& settings, const at::Tensor& output, c10::SymIntArrayRef rows,
                                         const c10::SymInt& keys) {
  AttentionResult result{output};
  if (backend_named(settings.backend).saves_probabilities) {
    result.probabilities = output.new_empty_symint({rows[0], rows[1], rows[2], keys});
    if (settings.dropout_p > 0) result.dropout_mask = empty_contiguous(result.probabilities, at::kBool);
  } else {
    result.row_stats = output.new_empty_symint({2, rows[0], rows[1], rows[2]}, accumulation_type(output));
    if (settings.returns_lse) result.lse = result.row_stats.new_empty_symint(rows);
  }
  return result;
}

AttentionInputs Attention::empty_gradients(const Inputs& wanted, const Outputs& /*incoming*/) {
  const auto heads = [](const at::Tensor& input) {
    return input.defined() ? empty_heads(input, input.sym_size(3), is_channels_first_view(input)) : input;
  };
  return {heads(wanted.query),
          heads(wanted.key),
          heads(wanted.value),
          empty_contiguous(wanted.mask),
          empty_contiguous(wanted.sinks),
          empty_contiguous(wanted.tables)};
}

void Attention::forward(const Call& call, const Outputs& outputs) {
  check_packing(call);
  call.has_no_scores() ? attend_to_nothing(call, outputs) : backend_named(call.backend).forward(call, outputs);
  if (at::Tensor lse = outputs.lse; lse.defined()) at::add_out(lse, outputs.row_stats[0], outputs.row_stats[1]);
}

void Attention::backward(const Call& call, const Outputs& outputs, const Outputs& incoming, const Inputs& gradients) {
  AttentionGradients all{
      .output = incoming.output.defined() ? incoming.output : outputs.output.new_zeros({}).expand_as(outputs.output),
      .lse = incoming.lse,
      .probabilities = incoming.probabilities,
      .query = gradients.query,
      .key = gradients.key,
      .value = gradients.value,
      .mask = gradients.mask,
      .tables = gradients.tables};
  const bool is_row_constant = all.mask.defined() && call.mask.size(3) == 1;
  const bool needs_sinks = call.sinks.defined() && (gradients.sinks.defined() || is_row_constant);
  const at::Tensor of_sinks = needs_sinks ? sink_gradients(call, outputs, all) : at::Tensor();
  if (gradients.sinks.defined()) gradients.sinks.copy_(of_sinks.sum(at::IntArrayRef{0, 2}));
  if (is_row_constant) {
    all.mask.copy_(row_constant_gradient(outputs, all, of_sinks));
    all.mask.reset();
  }
  bool any = false;
  for (const at::Tensor& gradient : {all.query, all.key, all.value, all.mask, all.tables}) {
    any = any || gradient.defined();
    if (gradient.defined() && call.has_no_scores()) gradient.zero_();
  }
  if (any && !call.has_no_scores()) backend_for_gradients(call, all).backward(call, outputs, all);
}

}  // namespace heddle::backends
