#pragma once

#include <heddle/cuda/delta/gradients.cuh>
#include <heddle/cuda/delta/scans.cuh>

namespace heddle::cuda::delta {

/// Makes the kernels of one family of GPUs, for both 16-bit types.
template <template <typename> typename Gpu>
struct KernelsOf {
  static void scan(const ForwardParams& params, cudaStream_t stream) {
    with_16_bit_type(params.type, [&]<typename T>() { scan_outputs<Gpu<T>>(params, stream); });
  }

  static void differentiate(const BackwardParams& params, cudaStream_t stream) {
    with_16_bit_type(params.type, [&]<typename T>() {
      const BackwardSources<Gpu<T>> sources(params);
      scan_both_ways(params, sources, stream);
      find_gradients(params, sources, stream);
    });
  }
};

}  // namespace heddle::cuda::delta
