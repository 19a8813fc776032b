#pragma once

// Attention's output gate: these kernels multiply heads by the sigmoid of their gates, in float32 arithmetic. All views
// have the same sizes and dense rows, and no size is 0.

#include <cuda_runtime_api.h>
#include <heddle/cuda/float8/launch.h>
#include <heddle/cuda/runtime/element_type.h>
#include <heddle/cuda/runtime/heads_view.h>

namespace heddle::cuda::gate {

inline constexpr int kVectorBytes = 16;

struct Params {
  ElementType type = ElementType::kFloat32;
  bool is_aligned = false;  ///< whether each row of each view is made of whole, aligned vectors of kVectorBytes
  HeadsView input;
  HeadsView gate;
  HeadsView output;       ///< In backward it is the input's gradient.
  HeadsView grad_output;  ///< set, with `grad_gate`, in the backward pass
  HeadsView grad_gate;
};

void apply(const Params& params, cudaStream_t stream);

/// The forward pass for one batch entry of aligned bfloat16 views, which writes the E4M3 copies of [rows, heads * D].
/// `output` is optional, and lies in memory as they do.
void apply_to_float8(const Params& params, const float8::Copies& copies, cudaStream_t stream);

}  // namespace heddle::cuda::gate
