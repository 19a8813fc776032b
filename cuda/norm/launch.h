#pragma once

// Kernels that run LayerNorm or RMSNorm over the rows of a contiguous [rows, width] matrix, in float32 arithmetic. In
// the same pass they can first add an update to the rows, after dropout and a gate. No size is 0.

#include <cuda_runtime_api.h>
#include <heddle/cuda/dropout/bits.h>
#include <heddle/cuda/float8/launch.h>
#include <heddle/cuda/norm/limits.h>
#include <heddle/cuda/runtime/element_type.h>

#include <cstdint>

namespace heddle::cuda::norm {

/// What forward saves of each row. Measured from an entry, a constant row has its exact mean, and a large offset costs
/// no digits. The entry is the sum's, so that a norm recomputed from the sum gives the same bits, and in FP8 the same
/// scale.
struct RowStats {
  float origin;  ///< the row's first entry, or 0 in RMSNorm
  float offset;  ///< from there to the mean
  float inverse_deviation;
};

struct Problem {
  int rows = 0;
  int width = 0;
  ElementType type = ElementType::kFloat32;            ///< the type of the input, the sum and the output
  ElementType rounded_type = ElementType::kFloat32;    ///< the update's: `type`, or a 16-bit type beside float32
  ElementType parameter_type = ElementType::kFloat32;  ///< `type` or float32
  bool subtracts_mean = true;                          ///< false in RMSNorm, whose mean counts as 0
  float weight_offset = 0;                             ///< is added to the weight
  const void* input = nullptr;
  const void* weight = nullptr;  ///< optional
  RowStats* stats = nullptr;

  /// Unless this is 0, the rows are that many samples of equal length, and each has parameters of its own, as in adaLN:
  /// the weight, the bias and the gate are float32 [samples, width]. Null `stats` then asks for the sum alone.
  int samples = 0;
  const float* gate = nullptr;   ///< multiplies the update; optional
  const void* update = nullptr;  ///< optional; backward reads it only for the gate's gradient

  const int64_t* seed = nullptr;  ///< dropout's seed; null where the update has no dropout
  dropout::Threshold threshold;
  float keep_scale = 1;
};

struct ForwardParams : Problem {
  const void* bias = nullptr;  ///< optional
  float epsilon = 0;
  void* sum = nullptr;             ///< is written when there is an update
  void* output = nullptr;          ///< optional when `rounded_output` is set
  void* rounded_output = nullptr;  ///< a copy in `rounded_type` for the next GEMM
};

/// `input` is what was normalized, which is the sum if there was an update. Each gradient is optional.
struct BackwardParams : Problem {
  const void* grad_output = nullptr;
  const void* grad_rounded_output = nullptr;
  const void* grad_sum = nullptr;
  void* grad_input = nullptr;
  void* grad_update = nullptr;
  /// Parts of the parameters' gradients, each [backward_blocks(problem), width], for the caller to sum. The
  /// samples take turns along the first axis.
  float* weight_sums = nullptr;
  float* bias_sums = nullptr;
  float* gate_sums = nullptr;
};

void forward(const ForwardParams& params, cudaStream_t stream);

/// `forward` that also writes the rounded output's E4M3 copies, which include the plain one. Both outputs are optional
/// here. Returns false, and writes nothing, unless `rounded_type` is bfloat16 and every array is aligned to 16 bytes.
bool forward_to_float8(const ForwardParams& params, const float8::Copies& copies, cudaStream_t stream);

int backward_blocks(const Problem& problem);

void backward(const BackwardParams& params, cudaStream_t stream);

/// Whether `backward_to_float8` takes a call, with partial sums if it `sums_rows`.
bool suits_float8(const BackwardParams& params, bool sums_rows);

/// `backward` that also writes the E5M2 copies of the update's gradient, which without dropout and a gate is the
/// input's too. The copies' `partial_sums` have a row for each of the `backward_blocks`.
void backward_to_float8(const BackwardParams& params, const float8::Copies& copies, cudaStream_t stream);

}  // namespace heddle::cuda::norm
