#pragma once

// Kernels that run softmax over the last axis of a contiguous [batch, heads, rows, columns] tensor, in float32
// arithmetic. Every array but `mask` has that shape and starts at a multiple of kAlignment bytes. No size is 0.

#include <cuda_runtime_api.h>
#include <heddle/cuda/dropout/bits.h>
#include <heddle/cuda/runtime/element_type.h>
#include <heddle/cuda/runtime/heads_view.h>

namespace heddle::cuda::softmax {

inline constexpr int kAlignment = 32;
inline constexpr int64_t kMaxSize = 1 << 30;  ///< the bound on each axis

struct Problem {
  int64_t lines = 0;  ///< batch * heads * rows
  int heads = 0;
  int rows = 0;
  int columns = 0;
  ElementType type = ElementType::kFloat32;       ///< the type of what the kernels write
  ElementType wide_type = ElementType::kFloat32;  ///< the input's and incoming gradient's: `type` or float32
  bool causal = false;                            ///< Row r sees columns 0 to r.
  bool log = false;
  bool may_cluster = true;  ///< A row may take a cluster, where the GPU has them.
  float scale = 1;
  float keep_scale = 1;
  void* output = nullptr;        ///< the output before dropout
  bool* dropout_mask = nullptr;  ///< null without dropout
};

struct ForwardParams : Problem {
  const void* input = nullptr;
  HeadsView mask;  ///< optional: bool, `type` or float32
  ElementType mask_type = ElementType::kBool;
  const int64_t* seed = nullptr;
  dropout::Threshold threshold;
  void* dropped = nullptr;  ///< the output after dropout
};

struct BackwardParams : Problem {
  const void* grad_output = nullptr;  ///< the gradient of the output, after any dropout
  void* grad_input = nullptr;
};

void forward(const ForwardParams& params, cudaStream_t stream);

void backward(const BackwardParams& params, cudaStream_t stream);

}  // namespace heddle::cuda::softmax
