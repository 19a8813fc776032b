#pragma once

// The activation of a gated MLP whose projections have LoRA adapters, with the adapters' thin GEMMs in the same pass.
// Alone, each of those would read or write a tensor of the hidden width once more.

#include <heddle/cuda/mlp/launch.h>

namespace heddle::cuda::mlp {

/// The matrix of an adapter that has the hidden width: B of the gate or of the up projection, or A of the down one.
struct AdapterWeight {
  const void* data = nullptr;
  bool is_float32 = false;  ///< A master weight is rounded as it is read.
  int64_t column_stride = 0;
  int64_t rank_stride = 0;
  int rank = 0;  ///< even, and at most kMaxAdapterRank
};

/// The type has 16 bits, the width is a multiple of 8, and every array is aligned to 16 bytes. `input` lacks the
/// updates of the gate and of the up projection, and `grad_output` lacks that of the down projection.
struct AdapterParams : Params {
  AdapterWeight gate;
  AdapterWeight up;  ///< has the gate's rank R
  AdapterWeight down;
  const void* low_rank = nullptr;       ///< [rows, 2 R]: the tokens times the gate's A, and times the up projection's
  const void* grad_low_rank = nullptr;  ///< backward: [rows, down.rank], for the down projection

  // The results are in parts, for the caller to sum.
  /// Forward: the activation times the down projection's A, [strips, rows, down.rank]. Backward: the gradient of
  /// `low_rank`, [strips, rows, 2 R].
  float* projections = nullptr;
  float* grad_b = nullptr;  ///< backward: [stretches, 2 width, 2 R], block-diagonal
  float* grad_a = nullptr;  ///< backward: [stretches, down.rank, width]
};

/// A block takes one strip of the columns over one stretch of the rows.
struct AdapterPartition {
  AdapterPartition(int64_t rows, int64_t width, bool is_backward);

  int strips;
  int stretches;
  int64_t stretch_rows;
};

/// Runs the backward pass if `params.grad_output` is set.
void activate_with_adapters(const AdapterParams& params, const AdapterPartition& partition, cudaStream_t stream);

/// The forward pass in bfloat16, which writes the activation in E4M3 instead of to `output`. `strip_scales` is scratch
/// memory, [rows, strips].
void adapters_forward_to_float8(const AdapterParams& params, const AdapterPartition& partition,
                                const Float8Activation& activation, float* strip_scales, cudaStream_t stream);

/// The backward pass in bfloat16, which writes the input's gradient in E5M2 instead of to `grad_input`. Any
/// partial sums of `gradient` have a row for each stretch.
void adapters_backward_to_float8(const AdapterParams& params, const AdapterPartition& partition,
                                 const float8::Copies& gradient, cudaStream_t stream);

}  // namespace heddle::cuda::mlp
