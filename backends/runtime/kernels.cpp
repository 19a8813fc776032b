#include <heddle/backends/runtime/kernels.h>

#include <algorithm>
#include <atomic>

namespace heddle::backends {
namespace {

std::atomic<int> without_hopper_count = 0;

// Code for one GPU also runs on the later ones of its family. LibTorch sets the Jetson boards apart, and so do we:
// Orin is 8.7, and Thor is 10.1, which CUDA 13 calls 11.0.
bool code_serves(int code, int gpu) {
  const auto is_jetson = [](int capability) { return capability == 87 || capability == 101; };
  if (is_jetson(code) || is_jetson(gpu)) return code == gpu || (code == 101 && gpu == 110);
  return code / 10 == gpu / 10 && code <= gpu;
}

}  // namespace

std::string lack_of_kernels(int capability, at::ArrayRef<int> built) {
  constexpr int kAmpere = 80;
  if (std::ranges::any_of(built, [&](int code) { return code_serves(code, capability); })) return "";
  const std::string gpu = c10::str("compute capability ", capability / 10, ".", capability % 10);
  if (capability < kAmpere) return "the kernels need compute capability 8.0 or later, and this GPU has " + gpu;
  return c10::str("this build has no kernels for ", gpu, "; rebuild with HEDDLE_CUDA_ARCHS=", capability);
}

std::string lack_of_kernels(const CudaVersions& versions) {
  // The minor versions of one CUDA work together.
  const auto major_of = [](int version) { return version / 1000; };
  const auto text = [&](int version) { return c10::str("CUDA ", major_of(version), ".", version % 1000 / 10); };
  if (major_of(versions.kernels) != major_of(versions.torch)) {
    return c10::str("the kernels are built with ", text(versions.kernels), ", and this LibTorch with ",
                    text(versions.torch), "; rebuild against it, with a toolkit of CUDA ", major_of(versions.torch));
  }
  if (major_of(versions.driver) < major_of(versions.kernels)) {
    return c10::str("the kernels are built with ", text(versions.kernels), ", and the driver runs up to ",
                    text(versions.driver),
                    "; update the driver, or rebuild with a LibTorch and a toolkit that it runs");
  }
  return "";
}

std::string lack_of_kernels([[maybe_unused]] at::Device device) {
#ifdef HEDDLE_WITH_CUDA
  // Versions come first: a runtime that the driver does not run cannot even be asked for the GPU's capability.
  static const std::string mismatch = lack_of_kernels(versions_cuda());
  return mismatch.empty() ? lack_of_kernels(compute_capability_cuda(device), {HEDDLE_BUILT_CAPABILITIES}) : mismatch;
#else
  return "this build has no CUDA kernels; rebuild with the CUDA toolkit, and this GPU in HEDDLE_CUDA_ARCHS";
#endif
}

WithoutHopper::WithoutHopper() { ++without_hopper_count; }
WithoutHopper::~WithoutHopper() { --without_hopper_count; }
bool WithoutHopper::is_active() { return without_hopper_count > 0; }

bool runs_hopper_kernels(at::Device device) {
  if constexpr (kWithCuda) {
    return device.is_cuda() && !WithoutHopper::is_active() && lack_of_kernels(device).empty() &&
           compute_capability_cuda(device) == 90;
  }
  return false;
}

bool suits_kernels(const at::Tensor& tensor) {
  if (!tensor.is_cuda() || tensor.scalar_type() == at::kDouble || tensor.sym_numel() == 0) return false;
  const std::string lack = lack_of_kernels(tensor.device());
  if (lack.empty()) return true;
  TORCH_WARN_ONCE("heddle: LibTorch's slower operators stand in for the fused kernels: ", lack);
  return false;
}

}  // namespace heddle::backends
