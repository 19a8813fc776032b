#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

namespace heddle {

/// The diagonal band of keys that a query sees: query i sees key j when `i + shift - left <= j <= i + shift + right`.
/// Causal attention is `right = 0`.
struct Band {
  static constexpr int64_t kUnbounded = -1;

  int64_t left = kUnbounded;
  int64_t right = kUnbounded;
  /// False: the shift is 0. True: it is the sequence's own key count (after `key_lengths` or packing) minus its
  /// query count, so that the last query lines up with the last key. ALiBi's distances use the same shift.
  bool bottom_right = false;

  [[nodiscard]] bool is_unbounded() const { return left == kUnbounded && right == kUnbounded; }
  /// Top-left causal, and no more than that.
  [[nodiscard]] bool is_causal() const { return left == kUnbounded && right == 0 && !bottom_right; }
};

/// One attention call, checked and brought to the form that every backend takes. Tensors may have any strides, and an
/// undefined tensor is an option that is off.
///
/// A score is `scale * q.k`, then `softcap * tanh(score / softcap)`, then minus `slope * |i + shift - j|`, then masked.
struct AttentionCall {
  at::Tensor query;  ///< [B, H, Sq, D]
  at::Tensor key;    ///< [B, Hkv, Sk, D]; query head h reads key head h / (H / Hkv)
  at::Tensor value;  ///< [B, Hkv, Sk, Dv]

  at::Tensor mask;          ///< bool or float, [B or 1, H or 1, Sq or 1, Sk or 1]
  at::Tensor mask_summary;  ///< what the pre-pass of `flash` found in `mask`; other backends ignore it
  at::Tensor key_lengths;   ///< int32 [B], contiguous; backends clamp the values to [0, Sk]
  at::Tensor alibi_slopes;  ///< float32 [H] (float64 beside float64 inputs), contiguous
  at::Tensor sinks;         ///< as `alibi_slopes`
  at::Tensor dropout_seed;  ///< int64 [1] on the inputs' device; defined exactly when `dropout_p > 0`

  /// Bool [B or 1, H or 1, query blocks, key blocks]: the blocks that are not hidden. It excludes packing.
  at::Tensor layout;
  at::Tensor block_lists;  ///< what the pre-pass of `flash` made of `layout`
  int64_t block_size = 0;

  /// Packed sequences: B is 1 and sequence n owns rows [starts[n], starts[n + 1]) of the token axis. Rows, columns and
  /// the batch index of the dropout bits are each sequence's own. Backends clamp the starts to the token count and
  /// the lengths to the maxima; tokens that no sequence owns get zero outputs and gradients.
  at::Tensor query_starts;  ///< int32 [sequences + 1], contiguous
  at::Tensor key_starts;    ///< int32 [sequences + 1], contiguous
  at::Tensor
      query_lengths;  ///< int64 [B], only in the padded form of a packed call; see backends/attention/aten/packing.h
  int64_t max_query_length = 0;
  int64_t max_key_length = 0;

  Band band;
  double scale = 1.0;
  double softcap = 0.0;  ///< 0 is off
  double dropout_p = 0.0;
  bool returns_lse = false;
  bool returns_channels_first = false;  ///< how the output is allocated; backends go by its strides

  [[nodiscard]] bool is_packed() const { return query_starts.defined(); }
};

/// What a forward pass fills and its backward pass reads. The caller allocates both tensors.
struct AttentionResult {
  /// [B, H, Sq, Dv]. It is laid out [B, Sq, H, Dv] or [B, H, Sq, Dv], whichever the query is, or channels first.
  at::Tensor output;
  /// float32 (float64 beside float64 inputs) [2, B, H, Sq], contiguous. A row's log-sum-exp, sink included, is
  /// `row_stats[0] + row_stats[1]`. The first is a shift of the backend's choice, such as the row's largest score: kept
  /// apart, a shift of -1e9 cannot absorb the second. A row with nothing to attend to has 0 and -inf.
  at::Tensor row_stats;

  /// Only for a backend that saves them, in place of `row_stats`. Both are [B, H, Sq, Sk], contiguous.
  at::Tensor probabilities;  ///< before dropout
  at::Tensor dropout_mask;   ///< bool, true = kept; undefined without dropout
};

/// What a backward pass reads besides the forward's result, and the tensors that it fills. The caller allocates those
/// that it wants and leaves the rest undefined. One of their last two axes is dense; they may be views of one packed
/// tensor.
struct AttentionGradients {
  at::Tensor output;         ///< incoming, any strides
  at::Tensor lse;            ///< incoming, [B, H, Sq], any strides; undefined when no loss reads the log-sum-exp
  at::Tensor probabilities;  ///< incoming, likewise

  at::Tensor query;
  at::Tensor key;
  at::Tensor value;
  at::Tensor mask;   ///< the mask's shape and dtype, contiguous
  at::Tensor sinks;  ///< [H]
};

/// Whether a [B, H, S, D] tensor has its tokens next to each other, and its channels apart.
inline bool is_channels_first_view(const at::Tensor& tensor) {
  return tensor.sym_stride(2) == 1 && tensor.sym_stride(3) > 1;
}

/// The type that scores and sums are computed in.
inline at::ScalarType accumulation_type(const at::Tensor& tensor) {
  return tensor.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
}

}  // namespace heddle
