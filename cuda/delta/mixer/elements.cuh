#pragma once

// What the convolution and the gated norm do to single elements.

#include <heddle/cuda/ptx/warp/packed.cuh>

namespace heddle::cuda::delta {

struct Silu {
  HEDDLE_DEVICE explicit Silu(float x) {
    float sigmoid = 1 + fast_exp(-x);
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(sigmoid));
    value = x * sigmoid;
    derivative = sigmoid + (value * (1 - sigmoid));
  }

  float value;
  float derivative;
};

}  // namespace heddle::cuda::delta
