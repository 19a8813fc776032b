#include <ATen/TensorOperators.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/arange.h>
#include <heddle/autograd/attention/arguments.h>
#include <heddle/autograd/attention/block_choice.h>
#include <heddle/autograd/block_sparse.h>
#include <heddle/autograd/support/autocast.h>
#include <heddle/backends/top_k/top_k.h>
#include <torch/library.h>

namespace heddle::autograd {
namespace {

at::Tensor empty_choice(const at::Tensor& query, const at::Tensor& key, const std::optional<at::Tensor>& /*real_keys*/,
                        int64_t block_size, int64_t /*k*/, bool /*is_causal*/, bool /*is_cross_attention*/) {
  return backends::top_k::empty_layout(query, key, block_size);
}

TORCH_LIBRARY_FRAGMENT(heddle, library) {
  library.def("top_k_layout(Tensor query, Tensor key, int block_size, int k, *, bool is_causal=False) -> Tensor",
              top_k_layout);
  library.def(
      "_top_k_layout(Tensor query, Tensor key, Tensor? real_keys, int block_size, int k, bool is_causal, "
      "bool is_cross_attention) -> Tensor");
  library.impl("_top_k_layout", c10::DispatchKey::CompositeExplicitAutograd, backends::top_k::choose);
  library.impl("_top_k_layout", c10::DispatchKey::Meta, empty_choice);
}

// Returns bool [B, Sk], or nothing if the call has no way to hide a key from every query.
std::optional<at::Tensor> real_keys_of(const AttentionCall& call) {
  constexpr double kPaddingBias = -9984;  // BERT's -10,000, as bfloat16 rounds it
  at::Tensor real;
  if (call.mask.defined()) real = (call.mask.is_floating_point() ? call.mask > kPaddingBias : call.mask).any(2).any(1);
  if (call.key_lengths.defined()) {
    const at::Tensor within =
        at::arange(call.key.sym_size(2), call.key_lengths.options()) < call.key_lengths.unsqueeze(1);
    real = real.defined() ? real & within : within;
  }
  if (!real.defined()) return std::nullopt;
  return real.expand_symint({call.key.sym_size(0), call.key.sym_size(2)});
}

}  // namespace

at::Tensor choose_blocks(const Checks& check, const at::Tensor& query, const at::Tensor& key,
                         const BlockChoice& choice) {
  static const auto kOperator =
      c10::Dispatcher::singleton().findSchemaOrThrow("heddle::_top_k_layout", "").typed<decltype(empty_choice)>();
  check_block_size(check, choice.block_size);
  check(choice.k >= 1, "k must be at least 1, but is ", choice.k);
  check.floats("query", query);
  check.floats("key", key);
  // The means are taken in float32, so autocast has a say only where it makes two types one.
  const auto read = [&](const at::Tensor& tokens) {
    return query.scalar_type() == key.scalar_type() ? tokens.detach() : autocast(tokens.detach());
  };
  const at::Tensor keys = read(key);
  const CheckedCall checked = check_attention(check, read(query), keys, keys, choice.mask,
                                              {.key_lengths = choice.key_lengths}, /*enable_gqa=*/true);
  const AttentionCall& call = checked.call;
  const NoAutocast no_autocast;
  return checked.restore(kOperator.call(call.query, call.key, real_keys_of(call), choice.block_size, choice.k,
                                        choice.is_causal, choice.is_cross_attention));
}

}  // namespace heddle::autograd
