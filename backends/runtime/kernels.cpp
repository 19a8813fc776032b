#include <heddle/backends/runtime/kernels.h>

#include <algorithm>
#include <atomic>

namespace heddle::backends {
namespace {

std::atomic<int> without_hopper_count = 0;

}  // namespace

std::string lack_of_kernels(int capability, at::ArrayRef<int> built) {
  constexpr int kAmpere = 80;
  // Code for one GPU also runs on the later ones of its family.
  const auto serves = [&](int own) { return own / 10 == capability / 10 && own <= capability; };
  if (std::ranges::any_of(built, serves)) return "";
  const std::string gpu = c10::str("compute capability ", capability / 10, ".", capability % 10);
  if (capability < kAmpere) return "the kernels need compute capability 8.0 or later, and this GPU has " + gpu;
  return c10::str("this build has no kernels for ", gpu, "; rebuild with HEDDLE_CUDA_ARCHS=", capability);
}

std::string lack_of_kernels([[maybe_unused]] at::Device device) {
#ifdef HEDDLE_WITH_CUDA
  return lack_of_kernels(compute_capability_cuda(device), {HEDDLE_BUILT_CAPABILITIES});
#else
  return "this build has no CUDA kernels; rebuild with the CUDA toolkit, and this GPU in HEDDLE_CUDA_ARCHS";
#endif
}

WithoutHopper::WithoutHopper() { ++without_hopper_count; }
WithoutHopper::~WithoutHopper() { --without_hopper_count; }
bool WithoutHopper::is_active() { return without_hopper_count > 0; }

bool runs_hopper_kernels(at::Device device) {
  if constexpr (kWithCuda) {
    return device.is_cuda() && !WithoutHopper::is_active() && compute_capability_cuda(device) == 90;
  }
  return false;
}

}  // namespace heddle::backends
