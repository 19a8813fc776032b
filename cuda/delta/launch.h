#pragma once

// The gated delta rule (Yang et al., 2025) in chunks of 64 tokens. docs/kernels.md explains the algorithm and its
// letters. Heads are 16-bit, with dense rows that start at multiples of 16 bytes and a multiple of 8 channels. No size
// is 0.

#include <cuda_runtime_api.h>
#include <heddle/cuda/delta/limits.h>
#include <heddle/cuda/runtime/element_type.h>
#include <heddle/cuda/runtime/heads_view.h>

namespace heddle::cuda::delta {

/// The inputs that have a row for each token, or their gradients.
struct Tensors {
  HeadsView query;      ///< [B, Hk, S, Dk], with at most kKeyChannels
  HeadsView key;        ///< [B, Hk, S, Dk]
  HeadsView value;      ///< [B, Hv, S, Dv], with Hk dividing Hv
  HeadsView log_decay;  ///< float32 [B, Hv, S, 1]
  HeadsView beta;       ///< float32 [B, Hv, S, 1]
};

struct Params {
  ElementType type = ElementType::kBFloat16;
  Tensors inputs;
  float scale = 1;
  bool normalizes = true;  ///< whether Q and K are brought to length 1
  float norm_epsilon = 0;  ///< is added to the squares of their lengths

  int sequences = 0;
  /// With these `sequences + 1` bounds, B is 1. Tokens past the last get zeros. Unless the bounds start with 0, do not
  /// decrease and fit the tokens, every token gets NaN.
  const int32_t* cu_seqlens = nullptr;
  const float* initial_state = nullptr;  ///< [sequences, Hv, Dk, Dv], contiguous; zeros if it is null

  void* records = nullptr;  ///< [slots, Hv, kRecordBytes], which forward writes and backward reads
};

struct ForwardParams : Params {
  HeadsView output;              ///< [B, Hv, S, Dv]
  float* final_state = nullptr;  ///< as `initial_state`
};

struct BackwardParams : Params {
  HeadsView grad_output;
  const float* grad_final_state = nullptr;  ///< zeros if it is null
  Tensors gradients;                        ///< All five are written.
  float* grad_initial_state = nullptr;      ///< optional
  void* workspace = nullptr;                ///< of `workspace_bytes`
};

/// The kernels that differ between families of GPUs.
struct Kernels {
  void (*scan)(const ForwardParams& params, cudaStream_t stream);
  void (*differentiate)(const BackwardParams& params, cudaStream_t stream);
};

/// The delta rule's kernels on wgmma and TMA, which only a build for Hopper has.
extern const Kernels kHopperKernels;
/// The delta rule's kernels for every GPU from Ampere on.
extern const Kernels kSm80Kernels;

void forward(const Kernels& kernels, const ForwardParams& params, cudaStream_t stream);

int64_t workspace_bytes(const Params& params);

void backward(const Kernels& kernels, const BackwardParams& params, cudaStream_t stream);

}  // namespace heddle::cuda::delta
