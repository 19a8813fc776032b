#pragma once

// Attention as functions. A call that is wrong throws c10::ValueError, which names the function and the argument.

#include <ATen/core/Tensor.h>
#include <heddle/autograd/attention_options.h>
#include <heddle/core/api.h>
#include <torch/arg.h>

#include <cstdint>
#include <iosfwd>
#include <optional>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

namespace heddle {

/// The options of `attention`: those of SharedOptions, and `enable_gqa`.
struct AttentionOptions : FunctionOptions<AttentionOptions> {
  /// Grouped-query attention: each key and value head serves a group of consecutive query heads.
  TORCH_ARG(bool, enable_gqa) = false;
};

/// Scaled dot-product attention, softmax(scores) V. `query` is [..., H, Sq, D], `key` [..., Hkv, Sk, D] and `value`
/// [..., Hkv, Sk, Dv], with any strides; the leading axes broadcast. Returns [..., H, Sq, Dv].
///
/// `mask` broadcasts to [..., H, Sq, Sk]. A bool mask is true where a score is visible. A float mask is added to the
/// scores and gets a gradient; an entry at -inf or at its type's lowest value hides the score. A row with nothing to
/// attend to gives zeros.
HEDDLE_API at::Tensor attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                                const std::optional<at::Tensor>& mask = {}, const AttentionOptions& options = {});

/// `attention` with the arguments of at::scaled_dot_product_attention.
HEDDLE_API at::Tensor attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                                const std::optional<at::Tensor>& mask, double dropout_p, bool is_causal = false,
                                std::optional<double> scale = {}, bool enable_gqa = false);

/// `attention` that also returns each row's log-sum-exp, sink included: [..., H, Sq] in float32 (float64 for float64
/// inputs), -inf where a row sees nothing. It is differentiable.
HEDDLE_API std::tuple<at::Tensor, at::Tensor> attention_with_lse(const at::Tensor& query, const at::Tensor& key,
                                                                 const at::Tensor& value,
                                                                 const std::optional<at::Tensor>& mask = {},
                                                                 const AttentionOptions& options = {});

/// `attention` that also returns the probabilities [..., H, Sq, Sk] from before dropout, which are differentiable, and
/// the bool dropout mask, true where a probability is not dropped. It runs on the `materialized` backend, at quadratic
/// memory, without `softcap` and `sinks`.
HEDDLE_API std::tuple<at::Tensor, at::Tensor, at::Tensor> attention_with_weights(
    const at::Tensor& query, const at::Tensor& key, const at::Tensor& value, const std::optional<at::Tensor>& mask = {},
    const AttentionOptions& options = {});

/// Variable-length attention, on sequences that are concatenated without padding. `query` is [tokens, H, D], and
/// sequence n has the rows from `cu_seqlens_q[n]` up to, but not including, `cu_seqlens_q[n + 1]`. `cu_seqlens_k` does
/// the same for `key` and `value`. Tokens past the last sequence get zeros. `key_lengths` does not apply.
///
/// On the CPU it throws unless the cumulative lengths start with 0, do not decrease, and fit the tokens and
/// `max_seqlen`. On a GPU, where reading them would force a synchronization, invalid ones make the whole output NaN.
HEDDLE_API at::Tensor packed_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                                       const at::Tensor& cu_seqlens_q, const at::Tensor& cu_seqlens_k,
                                       int64_t max_seqlen_q, int64_t max_seqlen_k,
                                       const AttentionOptions& options = {});

enum class HeadLayout : uint8_t {
  kMerged,    ///< [B, S, H * D]
  kSeparate,  ///< [B, H, S, D]
};

/// Attention on the projections' outputs, before their heads are split: `query` is [B, Sq, H * D], `key`
/// [B, Sk, Hkv * D] and `value` [B, Sk, Hkv * Dv]. `mask` is [Sq, Sk], [B, Sq, Sk] or 4-D.
HEDDLE_API at::Tensor multi_head_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                                           int64_t num_heads, const std::optional<at::Tensor>& mask = {},
                                           const AttentionOptions& options = {},
                                           HeadLayout layout = HeadLayout::kMerged);

struct Explanation {
  std::string backend;                                           ///< the chosen backend, or empty if none fits
  std::vector<std::pair<std::string, std::string>> passed_over;  ///< each earlier backend, and why it refused
};

/// Says which backend `attention` would use, and why the earlier ones refuse the call. It computes nothing.
HEDDLE_API Explanation explain(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                               const std::optional<at::Tensor>& mask = {}, const AttentionOptions& options = {});

HEDDLE_API std::ostream& operator<<(std::ostream& stream, const Explanation& explanation);

}  // namespace heddle
