#pragma once

// Kernels that normalize each row of a head by RMSNorm (QK-norm) and rotate it by its position, in one pass and in
// float32 arithmetic. Either may be off, and with both off they copy. Rows are dense, no size is 0, and there are fewer
// than 2^31 rows.

#include <cuda_runtime_api.h>
#include <heddle/cuda/float8/launch.h>
#include <heddle/cuda/rotary/limits.h>
#include <heddle/cuda/runtime/element_type.h>
#include <heddle/cuda/runtime/heads_view.h>

namespace heddle::cuda::rotary {

struct Params {
  ElementType type = ElementType::kFloat32;
  HeadsView input;
  HeadsView output;  ///< In forward it may be the input. In backward it is the input's gradient.

  const float* weight = nullptr;  ///< [D]; without it there is no norm
  float weight_offset = 0;        ///< is added to the weight
  float epsilon = 0;

  HeadsView cos;  ///< float32 [B or 1, 1, S, pairs]; without them there is no rotation
  HeadsView sin;
  bool interleaved = false;  ///< Pair n is channels (2n, 2n + 1). Otherwise it is (n, n + pairs).
};

struct BackwardParams : Params {
  HeadsView grad_output;  ///< May alias `output`. Without a norm, backward does not read `input`.
  /// Optional parts of the weight's gradient, [backward_blocks(input), D], for the caller to sum.
  float* partial_sums = nullptr;
};

void forward(const Params& params, cudaStream_t stream);

int backward_blocks(const HeadsView& heads);

void backward(const BackwardParams& params, cudaStream_t stream);

/// The backward pass over all the heads of a projection, of which only those of Q and K were normalized and rotated.
/// Each view is a contiguous bfloat16 [B, S, heads * D], and `output` is optional. D and the number of pairs are
/// multiples of 8, and every array is aligned to 32 bytes.
///
/// With a norm, `output` can only be `grad_output`, and `partial_sums` has `partial_rows` parts of the weights'
/// gradient from each head of Q and of K.
struct PackedParams : BackwardParams {
  int query_heads = 0;  ///< with their gates; the heads of K follow
  int key_heads = 0;
  bool is_gated = false;              ///< whether a gate follows each head of Q
  const float* key_weight = nullptr;  ///< `weight` is that of Q.
};

int64_t partial_rows(const PackedParams& params);

/// Writes the projection's gradient in E5M2. Any partial sums of `copies` have `partial_rows` rows too.
void backward_to_float8(const PackedParams& params, const float8::Copies& copies, cudaStream_t stream);

}  // namespace heddle::cuda::rotary
