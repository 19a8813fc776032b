#pragma once

// Kernels that apply an MLP's activation function f to contiguous rows, in float32 arithmetic. A gated row is
// [gate, up], and gives f(gate) * up. No size is 0.

#include <cuda_runtime_api.h>
#include <heddle/cuda/float8/launch.h>
#include <heddle/cuda/mlp/activation.h>
#include <heddle/cuda/runtime/element_type.h>

namespace heddle::cuda::mlp {

inline constexpr int64_t kSummedRows = 32;

struct Params {
  ElementType type = ElementType::kFloat32;
  Function function = Function::kGelu;
  bool is_gated = false;
  int64_t rows = 0;
  int64_t width = 0;  ///< the output's
  const void* input = nullptr;
  void* output = nullptr;             ///< optional in backward, which computes it again for the next weight's gradient
  const void* grad_output = nullptr;  ///< set, with `grad_input`, in the backward pass
  void* grad_input = nullptr;
  /// Optional parts of the first bias's gradient: the sums of the input's gradient over each kSummedRows rows.
  float* partial_sums = nullptr;
};

void activate(const Params& params, cudaStream_t stream);

/// The activation in E4M3, with a scale for each row.
struct Float8Activation {
  void* values = nullptr;  ///< [rows, width] in forward, and [width, padded(rows)] in backward, where it is optional
  float* row_scales = nullptr;  ///< written by forward, and read by backward
};

/// The FP8 kernels read bfloat16, and take a width that is a multiple of float8::kAlignment, up to kMaxRowWidth.
/// `params.output` and `params.grad_input` are optional there, and may not replace an input.
void activate_to_float8(const Params& params, const Float8Activation& activation, cudaStream_t stream);

/// `gradient` is the input's, in E5M2. Its `partial_sums` take the place of those of `params`, and cannot be
/// combined with a gate.
void activate_backward_to_float8(const Params& params, const Float8Activation& activation,
                                 const float8::Copies& gradient, cudaStream_t stream);

}  // namespace heddle::cuda::mlp
