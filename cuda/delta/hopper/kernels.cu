#include <heddle/cuda/delta/hopper/gpu.cuh>
#include <heddle/cuda/delta/kernels.cuh>

namespace heddle::cuda::delta {

const Kernels kHopperKernels{KernelsOf<Hopper>::scan, KernelsOf<Hopper>::differentiate};

}  // namespace heddle::cuda::delta
