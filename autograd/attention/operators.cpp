// The attention functions as operators. Each is a composition, so it works in every mode that its steps do.

#include <heddle/autograd/attention.h>
#include <heddle/autograd/attention/packed.h>
#include <heddle/autograd/block_sparse.h>
#include <heddle/autograd/fused_attention.h>
#include <heddle/autograd/spatial_attention.h>
#include <heddle/autograd/support/boxing.h>
#include <torch/csrc/jit/frontend/function_schema_parser.h>

namespace heddle::autograd {
namespace {

using at::Tensor;
using MaybeTensor = std::optional<Tensor>;

/// Gives the members of SharedOptions the names that the schemas have for them.
struct Keywords : SharedOptions {
  HEDDLE_FIELDS(dropout_p, is_causal, scale, backend, bottom_right, window_left, window_right, softcap, key_lengths,
                alibi_slopes, sinks, score, keep, names, tensors, keep_cache)
};

/// Defines an operator. Its arguments that are named as shared options reach `function` in the first parameter, and
/// the others follow in the schema's order.
template <typename Result, typename... Parameters>
void define(torch::Library& library, const char* text, Result (*function)(const SharedOptions&, Parameters...)) {
  const c10::FunctionSchema schema = torch::jit::parseSchema(text);
  std::vector<std::optional<int>> option_places;
  for_each_named_field<Keywords>(
      [&](std::string_view name, const auto&) { option_places.push_back(schema.argumentIndexWithName(name)); });
  std::vector<int> other_places;
  for (int place = 0; place < std::ssize(schema.arguments()); ++place) {
    if (std::ranges::count(option_places, place) == 0) other_places.push_back(place);
  }
  TORCH_INTERNAL_ASSERT(other_places.size() == sizeof...(Parameters), schema.name(),
                        " has an argument that nothing reads");

  const auto kernel = [=](const Stack& arguments) {
    Keywords options;
    auto option_place = option_places.begin();
    for_each_field(options, [&]<typename T>(T& option) {
      const std::optional<int> place = *option_place++;
      if constexpr (!std::is_same_v<T, std::optional<KeepCache>>) {  // No schema has a type for that.
        if (place) option = unbox<T>(arguments[*place]);
      }
    });
    const Result result = [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
      return function(options, unbox<std::decay_t<Parameters>>(arguments[other_places[kIndex]])...);
    }(std::index_sequence_for<Parameters...>());
    return std::apply([](const auto&... tensors) { return Stack{tensors...}; }, std::tuple(result));
  };
  library.def(text);
  library.impl(schema.name().c_str(), c10::DispatchKey::CompositeImplicitAutograd, as_kernel(kernel));
  // vmap must see dropout draw its seed, to apply its `randomness`.
  library.impl(schema.name().c_str(), c10::DispatchKey::FuncTorchBatchedDecomposition, as_kernel(kernel));
}

template <typename Result,
          Result (&kFunction)(const Tensor&, const Tensor&, const Tensor&, const MaybeTensor&, const AttentionOptions&)>
Result dense(const SharedOptions& options, const Tensor& query, const Tensor& key, const Tensor& value,
             const MaybeTensor& mask, bool enable_gqa) {
  return kFunction(query, key, value, mask, AttentionOptions().shared(options).enable_gqa(enable_gqa));
}

Tensor packed(const SharedOptions& options, const Tensor& query, const Tensor& key, const Tensor& value,
              const Tensor& cu_seqlens_q, const Tensor& cu_seqlens_k, const c10::SymInt& max_seqlen_q,
              const c10::SymInt& max_seqlen_k, bool enable_gqa) {
  return packed_attention(AttentionOptions().shared(options).enable_gqa(enable_gqa), query, key, value, cu_seqlens_q,
                          cu_seqlens_k, max_seqlen_q, max_seqlen_k);
}

Tensor block_sparse(const SharedOptions& options, const Tensor& query, const Tensor& key, const Tensor& value,
                    const Tensor& layout, int64_t block_size, const MaybeTensor& mask) {
  return block_sparse_attention(query, key, value, layout, block_size, mask,
                                BlockSparseAttentionFuncOptions().shared(options));
}

Tensor spatial(const SharedOptions& options, const Tensor& query, const Tensor& key, const Tensor& value,
               int64_t num_heads, const MaybeTensor& mask) {
  return spatial_attention(query, key, value, num_heads, mask, SpatialAttentionFuncOptions().shared(options));
}

Tensor fused(const SharedOptions& options, const Tensor& input, const Tensor& qkv_weight, const MaybeTensor& qkv_bias,
             int64_t num_heads, const MaybeTensor& mask, std::optional<int64_t> num_kv_heads, const Tensor& memory) {
  return fused_attention(input, qkv_weight, qkv_bias, num_heads, mask,
                         FusedAttentionFuncOptions().shared(options).num_kv_heads(num_kv_heads).memory(memory));
}

std::tuple<Tensor, Tensor> fused_with_norm(const SharedOptions& options, const Tensor& input, const Tensor& norm_weight,
                                           const Tensor& norm_bias, const Tensor& qkv_weight,
                                           const MaybeTensor& qkv_bias, int64_t num_heads, const MaybeTensor& mask,
                                           std::optional<int64_t> num_kv_heads, double eps, const Tensor& memory) {
  return fused_attention_with_layer_norm(
      input, norm_weight, norm_bias, qkv_weight, qkv_bias, num_heads, mask,
      FusedAttentionFuncOptions().shared(options).num_kv_heads(num_kv_heads).eps(eps).memory(memory));
}

// A released schema may only gain keywords with defaults, at its end.
TORCH_LIBRARY_FRAGMENT(heddle, library) {
  define(library, R"(attention(
      Tensor query, Tensor key, Tensor value, Tensor? attn_mask=None, float dropout_p=0.0, bool is_causal=False, *,
      float? scale=None, bool enable_gqa=False, str backend="auto", bool bottom_right=False, int window_left=-1,
      int window_right=-1, float softcap=0.0, Tensor? key_lengths=None, Tensor? alibi_slopes=None, Tensor? sinks=None
      ) -> Tensor)",
         dense<Tensor, attention>);

  define(library, R"(custom_attention(
      Tensor query, Tensor key, Tensor value, Tensor? attn_mask=None, float dropout_p=0.0, bool is_causal=False, *,
      str? score=None, str? keep=None, str[]? names=None, Tensor[]? tensors=None, float? scale=None,
      bool enable_gqa=False, str backend="auto", bool bottom_right=False, int window_left=-1, int window_right=-1,
      float softcap=0.0, Tensor? key_lengths=None, Tensor? alibi_slopes=None, Tensor? sinks=None
      ) -> Tensor)",
         dense<Tensor, attention>);

  define(library, R"(attention_with_lse(
      Tensor query, Tensor key, Tensor value, Tensor? attn_mask=None, float dropout_p=0.0, bool is_causal=False, *,
      float? scale=None, bool enable_gqa=False, str backend="auto", bool bottom_right=False, int window_left=-1,
      int window_right=-1, float softcap=0.0, Tensor? key_lengths=None, Tensor? alibi_slopes=None, Tensor? sinks=None
      ) -> (Tensor output, Tensor lse))",
         dense<std::tuple<Tensor, Tensor>, attention_with_lse>);

  define(library, R"(attention_with_weights(
      Tensor query, Tensor key, Tensor value, Tensor? attn_mask=None, float dropout_p=0.0, bool is_causal=False, *,
      float? scale=None, bool enable_gqa=False, str backend="auto", bool bottom_right=False, int window_left=-1,
      int window_right=-1, float softcap=0.0, Tensor? key_lengths=None, Tensor? alibi_slopes=None, Tensor? sinks=None
      ) -> (Tensor output, Tensor probabilities, Tensor dropout_mask))",
         dense<std::tuple<Tensor, Tensor, Tensor>, attention_with_weights>);

  define(library, R"(packed_attention(
      Tensor query, Tensor key, Tensor value, Tensor cu_seqlens_q, Tensor cu_seqlens_k, SymInt max_seqlen_q,
      SymInt max_seqlen_k, float dropout_p=0.0, bool is_causal=False, *, float? scale=None, bool enable_gqa=False,
      str backend="auto", bool bottom_right=False, int window_left=-1, int window_right=-1, float softcap=0.0,
      Tensor? alibi_slopes=None, Tensor? sinks=None, str? score=None, str? keep=None, str[]? names=None,
      Tensor[]? tensors=None
      ) -> Tensor)",
         packed);

  define(library, R"(block_sparse_attention(
      Tensor query, Tensor key, Tensor value, Tensor layout, int block_size, float dropout_p=0.0, bool is_causal=False,
      *, float? scale=None, Tensor? attn_mask=None, str backend="auto", bool bottom_right=False, int window_left=-1,
      int window_right=-1, float softcap=0.0, Tensor? key_lengths=None, Tensor? alibi_slopes=None, Tensor? sinks=None,
      str? score=None, str? keep=None, str[]? names=None, Tensor[]? tensors=None
      ) -> Tensor)",
         block_sparse);

  define(library, R"(spatial_attention(
      Tensor query, Tensor key, Tensor value, int num_heads=1, Tensor? attn_mask=None, float dropout_p=0.0, *,
      float? scale=None, str backend="auto", bool is_causal=False, bool bottom_right=False, int window_left=-1,
      int window_right=-1, float softcap=0.0, Tensor? key_lengths=None, Tensor? alibi_slopes=None, Tensor? sinks=None
      ) -> Tensor)",
         spatial);

  define(library, R"(fused_attention(
      Tensor input, Tensor qkv_weight, Tensor? qkv_bias, int num_heads, Tensor? attn_mask=None, float dropout_p=0.0,
      bool is_causal=False, *, float? scale=None, int? num_kv_heads=None, str backend="auto", Tensor? memory=None,
      bool bottom_right=False, int window_left=-1, int window_right=-1, float softcap=0.0, Tensor? key_lengths=None,
      Tensor? alibi_slopes=None, Tensor? sinks=None
      ) -> Tensor)",
         fused);

  define(library, R"(fused_attention_with_layer_norm(
      Tensor input, Tensor norm_weight, Tensor norm_bias, Tensor qkv_weight, Tensor? qkv_bias, int num_heads,
      Tensor? attn_mask=None, float dropout_p=0.0, bool is_causal=False, *, float? scale=None, int? num_kv_heads=None,
      float eps=1e-05, str backend="auto", Tensor? memory=None, bool bottom_right=False, int window_left=-1,
      int window_right=-1, float softcap=0.0, Tensor? key_lengths=None, Tensor? alibi_slopes=None, Tensor? sinks=None
      ) -> (Tensor context, Tensor normed))",
         fused_with_norm);
}

}  // namespace
}  // namespace heddle::autograd
