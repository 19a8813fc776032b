#include <ATen/core/LegacyTypeDispatch.h>
#include <heddle/autograd/attention/pass.h>
#include <heddle/autograd/attention/prepass.h>
#include <heddle/autograd/support/inner_operator.h>
#include <heddle/backends/dropout/dropout.h>

#include <array>

namespace heddle::autograd {
namespace {

// Operators and saved state hold no structs, so a call travels as three lists.
constexpr std::array kOperands{&AttentionCall::query,        &AttentionCall::key,          &AttentionCall::value,
                               &AttentionCall::mask,         &AttentionCall::mask_summary, &AttentionCall::key_lengths,
                               &AttentionCall::alibi_slopes, &AttentionCall::sinks,        &AttentionCall::dropout_seed,
                               &AttentionCall::query_starts, &AttentionCall::key_starts,   &AttentionCall::layout,
                               &AttentionCall::block_lists};
constexpr std::array kResults{&AttentionResult::output, &AttentionResult::row_stats, &AttentionResult::probabilities,
                              &AttentionResult::dropout_mask};

std::vector<int64_t> integers_of(const AttentionCall& call) {
  return {call.max_query_length,          call.max_key_length,      call.band.left, call.band.right,
          call.band.bottom_right ? 1 : 0, call.returns_lse ? 1 : 0, call.block_size};
}

std::vector<double> reals_of(const AttentionCall& call) { return {call.scale, call.softcap, call.dropout_p}; }

AttentionCall call_of(at::IntArrayRef integers, at::ArrayRef<double> reals) {
  return {.block_size = integers.at(6),
          .max_query_length = integers.at(0),
          .max_key_length = integers.at(1),
          .band = {.left = integers.at(2), .right = integers.at(3), .bottom_right = integers.at(4) != 0},
          .scale = reals.at(0),
          .softcap = reals.at(1),
          .dropout_p = reals.at(2),
          .returns_lse = integers.at(5) != 0};
}

using TensorList = c10::List<MaybeTensor>;

template <typename Struct, size_t kCount>
TensorList list_of(const Struct& source, const std::array<at::Tensor Struct::*, kCount>& members) {
  TensorList list;
  list.reserve(kCount);
  for (const auto member : members) list.push_back(maybe(source.*member));
  return list;
}

template <typename Struct, size_t kCount>
Struct filled(Struct target, const std::array<at::Tensor Struct::*, kCount>& members, const TensorList& list) {
  for (size_t i = 0; i < kCount; ++i) target.*members[i] = plain(list.get(i));
  return target;
}

const backends::Backend& pair_named(std::string_view name) {
  const backends::Backend& backend = *backends::candidates("attention", name).front();
  TORCH_CHECK(backend.forward != nullptr, "attention: backend \"", name,
              "\" has no forward and backward pair in this build");
  return backend;
}

void attention_forward_kernel(std::string_view backend, const TensorList& operands, at::IntArrayRef integers,
                              at::ArrayRef<double> reals, const at::Tensor& output, const MaybeTensor& row_stats,
                              const MaybeTensor& probabilities, const MaybeTensor& dropout_mask) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  backends::run_forward(pair_named(backend), filled(call_of(integers, reals), kOperands, operands),
                        {output, plain(row_stats), plain(probabilities), plain(dropout_mask)});
}

const InnerOperator<attention_forward_kernel> kAttentionForward(
    "_attention_forward(str backend, Tensor?[] operands, int[] integers, float[] reals, Tensor(a!) output, "
    "Tensor(b!)? row_stats, Tensor(c!)? probabilities, Tensor(d!)? dropout_mask) -> ()");

constexpr std::array kIncoming{&AttentionGradients::output, &AttentionGradients::lse,
                               &AttentionGradients::probabilities};

void attention_backward_kernel(std::string_view backend, const TensorList& operands, at::IntArrayRef integers,
                               at::ArrayRef<double> reals, const TensorList& results, const TensorList& incoming,
                               const MaybeTensor& query, const MaybeTensor& key, const MaybeTensor& value,
                               const MaybeTensor& mask, const MaybeTensor& sinks) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const AttentionGradients wanted{
      .query = plain(query), .key = plain(key), .value = plain(value), .mask = plain(mask), .sinks = plain(sinks)};
  backends::run_backward(pair_named(backend), filled(call_of(integers, reals), kOperands, operands),
                         filled(AttentionResult{}, kResults, results), filled(wanted, kIncoming, incoming));
}

const InnerOperator<attention_backward_kernel> kAttentionBackward(
    "_attention_backward(str backend, Tensor?[] operands, int[] integers, float[] reals, Tensor?[] results, "
    "Tensor?[] incoming, Tensor(a!)? grad_query, Tensor(b!)? grad_key, Tensor(c!)? grad_value, Tensor(d!)? grad_mask, "
    "Tensor(e!)? grad_sinks) -> ()");

}  // namespace

AttentionPass AttentionPass::plan(std::string_view function, AttentionCall call, std::string_view backend_names) {
  const backends::Backend& backend = backends::require(function, call, backend_names);
  if (call.dropout_p > 0) call.dropout_seed = backends::draw_dropout_seed(call.query.device());
  if (backend.needs_pre_pass) {
    if (call.mask.defined() && !call.mask_summary.defined()) call.mask_summary = run_pre_pass(call.mask);
    if (call.layout.defined() && !call.block_lists.defined()) {
      call.block_lists = run_pre_pass(call.layout, call.block_size);
    }
  }
  return {.backend = &backend, .call = std::move(call)};
}

void AttentionPass::forward(const at::Tensor& output) {
  const c10::SymIntArrayRef sizes = output.sym_sizes();
  result.output = output;
  if (backend->saves_probabilities) {
    result.probabilities = output.new_empty_symint({sizes[0], sizes[1], sizes[2], call.key.sym_size(2)});
    if (call.dropout_p > 0) result.dropout_mask = output.new_empty_symint(result.probabilities.sym_sizes(), at::kBool);
  } else {
    result.row_stats = output.new_empty_symint({2, sizes[0], sizes[1], sizes[2]}, accumulation_type(output));
  }
  kAttentionForward(backend->name, list_of(call, kOperands), integers_of(call), reals_of(call), output,
                    maybe(result.row_stats), maybe(result.probabilities), maybe(result.dropout_mask));
}

void AttentionPass::backward(AttentionGradients gradients) const {
  if (!gradients.output.defined()) gradients.output = result.output.new_zeros({}).expand_as(result.output);
  kAttentionBackward(backend->name, list_of(call, kOperands), integers_of(call), reals_of(call),
                     list_of(result, kResults), list_of(gradients, kIncoming), maybe(gradients.query),
                     maybe(gradients.key), maybe(gradients.value), maybe(gradients.mask), maybe(gradients.sinks));
}

void AttentionPass::save(Context& context, Tensors tensors) const {
  for (const auto member : kOperands) tensors.push_back(call.*member);
  for (const auto member : kResults) tensors.push_back(result.*member);
  context.save_for_backward(std::move(tensors));
  context.saved_data["backend"] = backend->name;
  context.saved_data["integers"] = integers_of(call);
  context.saved_data["reals"] = reals_of(call);
}

AttentionPass AttentionPass::restore(const Backward& state) {
  const Context& context = state.context;
  const Tensors& saved = state.saved;
  AttentionPass pass{.backend = &pair_named(context.saved_data.at("backend").toStringView()),
                     .call = call_of(context.saved_data.at("integers").toIntVector(),
                                     context.saved_data.at("reals").toDoubleVector())};
  size_t next = saved.size() - kOperands.size() - kResults.size();
  for (const auto member : kOperands) pass.call.*member = saved[next++];
  for (const auto member : kResults) pass.result.*member = saved[next++];
  return pass;
}

}  // namespace heddle::autograd
