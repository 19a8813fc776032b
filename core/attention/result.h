#pragma once

// What the two passes of an attention backend write. The caller allocates all of it.

#include <ATen/core/Tensor.h>
#include <heddle/core/support/fields.h>

namespace heddle {

/// What a forward pass fills and its backward pass reads.
struct AttentionResult {
  /// [B, H, Sq, Dv]. It is laid out [B, Sq, H, Dv] or [B, H, Sq, Dv], whichever the query is, or channels first.
  at::Tensor output;
  /// float32 (float64 beside float64 inputs) [2, B, H, Sq], contiguous. A row's log-sum-exp, sink included, is
  /// `row_stats[0] + row_stats[1]`. The first is a shift of the backend's choice, such as the row's largest score: kept
  /// apart, a shift of -1e9 cannot absorb the second. A row with nothing to attend to has 0 and -inf.
  at::Tensor row_stats;

  /// A backend that saves these two has them in place of `row_stats`. Both are [B, H, Sq, Sk], contiguous.
  at::Tensor probabilities;  ///< before dropout
  at::Tensor dropout_mask;   ///< bool, true where kept; undefined without dropout

  /// [B, H, Sq], if the call returns it. It comes from `row_stats`, so only a composition has to compute it.
  at::Tensor lse;

  HEDDLE_FIELDS(output, row_stats, probabilities, dropout_mask, lse)
};

/// What a backward pass reads besides the forward's result, and the tensors that it fills. Those that nobody wants are
/// undefined. One of their last two axes is dense; they may be views of one packed tensor.
struct AttentionGradients {
  at::Tensor output;         ///< incoming, any strides
  at::Tensor lse;            ///< incoming, [B, H, Sq], any strides; undefined when no loss reads the log-sum-exp
  at::Tensor probabilities;  ///< incoming, likewise

  at::Tensor query;
  at::Tensor key;
  at::Tensor value;
  at::Tensor mask;  ///< the mask's shape and dtype, contiguous
  at::Tensor tables;
};

}  // namespace heddle
