#pragma once

// Launchers of attention with INT8 scores, after SageAttention (Zhang et al., 2024). They are only in a build
// for Hopper.

#include <cuda_runtime_api.h>
#include <heddle/cuda/attention/params.h>

namespace heddle::cuda::attention::sage {

inline constexpr int kMaxHeadDim = 128;

/// Of ForwardParams, the kernels take the geometry without packing, a bool mask and a positive scale. They save no LSE.
struct Params : ForwardParams {
  bool fp8_values = true;     ///< Otherwise the PV GEMM runs in float16.
  HeadsView key_mask;         ///< optional: bool [sequences, 1, 1, keys], false for padding, which then sets no scale
  HeadsView key_means;        ///< float32 [sequences, key heads, 1, channels]
  void* key_tiles = nullptr;  ///< scratch, at a multiple of 16 bytes
};

int64_t key_tile_bytes(const Params& params);

/// Fills `key_means`, for smoothing the keys. Subtracting any vector from all keys leaves the softmax as it is, and one
/// near their mean leaves them less to quantize. So a sample of them is enough.
void estimate_key_means(const Params& params, cudaStream_t stream);

/// Fills `key_tiles`, in one pass over the keys and values, and zeroes `work_counter`.
void quantize(const Params& params, cudaStream_t stream);

void forward(const Params& params, cudaStream_t stream);

}  // namespace heddle::cuda::attention::sage
