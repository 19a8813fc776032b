// The public functions as operators. Each is a composition, so it works in every mode that its steps do.

#include <heddle/autograd/attention.h>
#include <heddle/autograd/block_sparse.h>
#include <heddle/autograd/fused_attention.h>
#include <heddle/autograd/softmax.h>
#include <heddle/autograd/spatial_attention.h>
#include <heddle/autograd/support/inner_operator.h>

namespace heddle::autograd {
namespace {

using at::Tensor;
using Scale = std::optional<double>;

AttentionOptions options_of(double dropout_p, bool is_causal, Scale scale, bool enable_gqa, std::string_view backend,
                            bool bottom_right, int64_t window_left, int64_t window_right, double softcap,
                            const MaybeTensor& key_lengths, const MaybeTensor& alibi_slopes, const MaybeTensor& sinks) {
  return AttentionOptions()
      .dropout_p(dropout_p)
      .is_causal(is_causal)
      .scale(scale)
      .enable_gqa(enable_gqa)
      .backend(std::string(backend))
      .bottom_right(bottom_right)
      .window_left(window_left)
      .window_right(window_right)
      .softcap(softcap)
      .key_lengths(plain(key_lengths))
      .alibi_slopes(plain(alibi_slopes))
      .sinks(plain(sinks));
}

template <typename Result,
          Result (&kFunction)(const Tensor&, const Tensor&, const Tensor&, const MaybeTensor&, const AttentionOptions&)>
Result attention_operator(const Tensor& query, const Tensor& key, const Tensor& value, const MaybeTensor& mask,
                          double dropout_p, bool is_causal, Scale scale, bool enable_gqa, std::string_view backend,
                          bool bottom_right, int64_t window_left, int64_t window_right, double softcap,
                          const MaybeTensor& key_lengths, const MaybeTensor& alibi_slopes, const MaybeTensor& sinks) {
  return kFunction(query, key, value, mask,
                   options_of(dropout_p, is_causal, scale, enable_gqa, backend, bottom_right, window_left, window_right,
                              softcap, key_lengths, alibi_slopes, sinks));
}

Tensor packed_operator(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& cu_seqlens_q,
                       const Tensor& cu_seqlens_k, int64_t max_seqlen_q, int64_t max_seqlen_k, double dropout_p,
                       bool is_causal, Scale scale, bool enable_gqa, std::string_view backend, bool bottom_right,
                       int64_t window_left, int64_t window_right, double softcap, const MaybeTensor& alibi_slopes,
                       const MaybeTensor& sinks) {
  return packed_attention(query, key, value, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
                          options_of(dropout_p, is_causal, scale, enable_gqa, backend, bottom_right, window_left,
                                     window_right, softcap, {}, alibi_slopes, sinks));
}

Tensor block_sparse_operator(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& layout,
                             int64_t block_size, double dropout_p, bool is_causal, Scale scale, const MaybeTensor& mask,
                             std::string_view backend) {
  return block_sparse_attention(
      query, key, value, layout, block_size, mask,
      BlockSparseAttentionFuncOptions().dropout_p(dropout_p).is_causal(is_causal).scale(scale).backend(
          std::string(backend)));
}

Tensor spatial_operator(const Tensor& query, const Tensor& key, const Tensor& value, int64_t num_heads,
                        const MaybeTensor& mask, double dropout_p, Scale scale, std::string_view backend) {
  return spatial_attention(
      query, key, value, num_heads, mask,
      SpatialAttentionFuncOptions().dropout_p(dropout_p).scale(scale).backend(std::string(backend)));
}

using Triple = std::tuple<Tensor, Tensor, Tensor>;

Triple weights_operator(const Tensor& query, const Tensor& key, const Tensor& value, const MaybeTensor& mask,
                        double dropout_p, bool is_causal, Scale scale) {
  return attention_with_weights(query, key, value, mask,
                                AttentionOptions().dropout_p(dropout_p).is_causal(is_causal).scale(scale));
}

template <auto& kFunction>
Tensor softmax_operator(const Tensor& input, const MaybeTensor& mask, bool is_causal, double scale) {
  return kFunction(input, mask, SoftmaxOptions().is_causal(is_causal).scale(scale));
}

Triple softmax_dropout_operator(const Tensor& input, const MaybeTensor& mask, bool is_causal, double dropout_p,
                                double scale) {
  return softmax_dropout(input, mask, dropout_p, SoftmaxOptions().is_causal(is_causal).scale(scale));
}

FusedAttentionFuncOptions fused_options(double dropout_p, bool is_causal, Scale scale,
                                        std::optional<int64_t> num_kv_heads, std::string_view backend,
                                        const MaybeTensor& memory) {
  return FusedAttentionFuncOptions()
      .dropout_p(dropout_p)
      .is_causal(is_causal)
      .scale(scale)
      .num_kv_heads(num_kv_heads)
      .backend(std::string(backend))
      .memory(plain(memory));
}

Tensor fused_operator(const Tensor& input, const Tensor& qkv_weight, const MaybeTensor& qkv_bias, int64_t num_heads,
                      const MaybeTensor& mask, double dropout_p, bool is_causal, Scale scale,
                      std::optional<int64_t> num_kv_heads, std::string_view backend, const MaybeTensor& memory) {
  return fused_attention(input, qkv_weight, qkv_bias, num_heads, mask,
                         fused_options(dropout_p, is_causal, scale, num_kv_heads, backend, memory));
}

std::tuple<Tensor, Tensor> fused_with_layer_norm_operator(const Tensor& input, const Tensor& norm_weight,
                                                          const Tensor& norm_bias, const Tensor& qkv_weight,
                                                          const MaybeTensor& qkv_bias, int64_t num_heads,
                                                          const MaybeTensor& mask, double dropout_p, bool is_causal,
                                                          Scale scale, std::optional<int64_t> num_kv_heads, double eps,
                                                          std::string_view backend, const MaybeTensor& memory) {
  return fused_attention_with_layer_norm(
      input, norm_weight, norm_bias, qkv_weight, qkv_bias, num_heads, mask,
      fused_options(dropout_p, is_causal, scale, num_kv_heads, backend, memory).eps(eps));
}

TORCH_LIBRARY_FRAGMENT(heddle, library) {
  const auto define = [&](const std::string& name, const std::string& signature, auto* function) {
    library.def((name + signature).c_str());
    library.impl(name.c_str(), c10::DispatchKey::CompositeImplicitAutograd, function);
  };
  const std::string inputs = "(Tensor query, Tensor key, Tensor value, ";
  const std::string common = "float dropout_p=0.0, bool is_causal=False, *, float? scale=None";
  const std::string masked = "Tensor? attn_mask=None, " + common;
  const std::string scores =
      ", bool enable_gqa=False, str backend=\"auto\", bool bottom_right=False, int window_left=-1, int "
      "window_right=-1, "
      "float softcap=0.0, ";
  const std::string per_head = "Tensor? alibi_slopes=None, Tensor? sinks=None)";

  const std::string arguments = inputs + masked + scores + "Tensor? key_lengths=None, " + per_head;
  define("attention", arguments + " -> Tensor", attention_operator<Tensor, attention>);
  define("attention_with_lse", arguments + " -> (Tensor output, Tensor lse)",
         attention_operator<std::tuple<Tensor, Tensor>, attention_with_lse>);
  define("packed_attention",
         inputs + "Tensor cu_seqlens_q, Tensor cu_seqlens_k, int max_seqlen_q, int max_seqlen_k, " + common + scores +
             per_head + " -> Tensor",
         packed_operator);
  define(
      "block_sparse_attention",
      inputs + "Tensor layout, int block_size, " + common + ", Tensor? attn_mask=None, str backend=\"auto\") -> Tensor",
      block_sparse_operator);
  define("spatial_attention",
         inputs + "int num_heads=1, Tensor? attn_mask=None, float dropout_p=0.0, *, float? scale=None, " +
             "str backend=\"auto\") -> Tensor",
         spatial_operator);
  const std::string with_weights = " -> (Tensor output, Tensor probabilities, Tensor dropout_mask)";
  define("attention_with_weights", inputs + masked + ")" + with_weights, weights_operator);

  const std::string rows = "(Tensor input, Tensor? mask=None, bool is_causal=False, ";
  define("softmax", rows + "*, float scale=1.0) -> Tensor", softmax_operator<heddle::softmax>);
  define("log_softmax", rows + "*, float scale=1.0) -> Tensor", softmax_operator<heddle::log_softmax>);
  define("softmax_dropout", rows + "float dropout_p=0.0, *, float scale=1.0)" + with_weights, softmax_dropout_operator);

  const std::string projection =
      "Tensor qkv_weight, Tensor? qkv_bias, int num_heads, " + masked + ", int? num_kv_heads=None, ";
  const std::string last = "str backend=\"auto\", Tensor? memory=None)";
  define("fused_attention", "(Tensor input, " + projection + last + " -> Tensor", fused_operator);
  define("fused_attention_with_layer_norm",
         "(Tensor input, Tensor norm_weight, Tensor norm_bias, " + projection + "float eps=1e-05, " + last +
             " -> (Tensor context, Tensor normed)",
         fused_with_layer_norm_operator);
}

}  // namespace
}  // namespace heddle::autograd
