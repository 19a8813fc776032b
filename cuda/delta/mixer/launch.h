#pragma once

// The kernels that surround the delta rule in a Gated DeltaNet layer: the causal convolution, the gates and the gated
// norm. No size is 0, and limits.h has the other bounds. Strides count elements. Parameters are float32, and a backward
// kernel leaves their gradients as `partial_rows` rows of partial sums, for `gemm::sum_rows`.

#include <cuda_runtime_api.h>
#include <heddle/cuda/delta/mixer/limits.h>
#include <heddle/cuda/float8/launch.h>
#include <heddle/cuda/runtime/element_type.h>

namespace heddle::cuda::delta {

/// SiLU of a depthwise convolution over each token and those before it in its own sequence.
struct ConvolutionParams {
  ElementType type = ElementType::kBFloat16;
  int tokens = 0;  ///< of all sequences, end to end
  int channels = 0;
  int length = 0;                       ///< of each sequence, unless there are `cu_seqlens`
  const int32_t* cu_seqlens = nullptr;  ///< A sequence starts at each of these `sequences + 1` tokens.
  int sequences = 0;

  const void* input = nullptr;  ///< [tokens, channels]
  int64_t input_stride = 0;
  const float* weight = nullptr;  ///< [channels, kConvolutionTaps]; the last tap is the token's own
  void* output = nullptr;         ///< [tokens, channels], contiguous; only forward writes it
};

struct ConvolutionGradients {
  const void* output = nullptr;  ///< contiguous
  void* input = nullptr;
  int64_t input_stride = 0;
  float* weight_sums = nullptr;  ///< [partial_rows, channels * kConvolutionTaps], optional
};

void forward(const ConvolutionParams& params, cudaStream_t stream);
int partial_rows(const ConvolutionParams& params);
void backward(const ConvolutionParams& params, const ConvolutionGradients& gradients, cudaStream_t stream);

/// beta = sigmoid(b), and log_decay = -exp(a_log) softplus(a + dt_bias). All is contiguous, and needs no alignment.
struct GateParams {
  ElementType type = ElementType::kBFloat16;
  int64_t tokens = 0;
  int heads = 0;
  const void* input = nullptr;     ///< [tokens, 2 * heads]: b, and then a
  const float* a_log = nullptr;    ///< [heads]
  const float* dt_bias = nullptr;  ///< [heads]
  float* log_decay = nullptr;      ///< [tokens, heads]; only forward writes it and `beta`
  float* beta = nullptr;
};

struct GateGradients {
  const float* log_decay = nullptr;
  const float* beta = nullptr;
  void* input = nullptr;
  float* a_log_sums = nullptr;    ///< [partial_rows, heads], optional
  float* dt_bias_sums = nullptr;  ///< [partial_rows, heads], optional
};

void forward(const GateParams& params, cudaStream_t stream);
int partial_rows(const GateParams& params);
void backward(const GateParams& params, const GateGradients& gradients, cudaStream_t stream);

/// RMSNorm of each head, times SiLU of its gate.
struct GatedNormParams {
  ElementType type = ElementType::kBFloat16;
  int tokens = 0;
  int heads = 0;
  int width = 0;  ///< of a head
  float epsilon = 0;
  const void* input = nullptr;    ///< [tokens, heads * width], contiguous
  const void* gate = nullptr;     ///< [tokens, heads * width]
  int64_t gate_stride = 0;        ///< between tokens
  const float* weight = nullptr;  ///< [width]
  void* output = nullptr;         ///< as `input`; only forward writes it
};

struct GatedNormGradients {
  const void* output = nullptr;  ///< contiguous
  void* input = nullptr;         ///< contiguous
  void* gate = nullptr;
  int64_t gate_stride = 0;
  float* weight_sums = nullptr;  ///< [partial_rows, width], optional
};

void forward(const GatedNormParams& params, cudaStream_t stream);
/// `forward` in bfloat16 that writes the output's E4M3 copies. `output` is optional here.
void forward_to_float8(const GatedNormParams& params, const float8::Copies& copies, cudaStream_t stream);
int partial_rows(const GatedNormParams& params);
void backward(const GatedNormParams& params, const GatedNormGradients& gradients, cudaStream_t stream);

}  // namespace heddle::cuda::delta
