#include <heddle/cuda/delta/kernels.cuh>
#include <heddle/cuda/delta/sm80/gpu.cuh>

namespace heddle::cuda::delta {

const Kernels kSm80Kernels{KernelsOf<Sm80>::scan, KernelsOf<Sm80>::differentiate};

}  // namespace heddle::cuda::delta
