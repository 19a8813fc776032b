#include <heddle/training/distributed/process_groups.h>

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

// Newer releases of LibTorch have only the second.
#if __has_include(<torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>)
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
#else
#include <torch/csrc/distributed/c10d/nccl2/ProcessGroupNCCL.hpp>
#define HEDDLE_WITH_NCCL2
#endif

namespace heddle::training {

c10::intrusive_ptr<c10d::Backend> nccl_backend(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
                                               at::Device device, std::chrono::seconds timeout) {
  c10::cuda::set_device(device.index());
  const auto own_store = c10::make_intrusive<c10d::PrefixStore>("heddle/nccl", store);
#ifdef HEDDLE_WITH_NCCL2
  auto backend = c10::make_intrusive<c10d::nccl2::ProcessGroupNCCL>(own_store, rank, size);
  backend->setTimeout(timeout);
  backend->setBoundDeviceId(device);  // or it would guess the GPU from the rank
  return backend;
#else
  const auto options = c10d::ProcessGroupNCCL::Options::create();
  options->timeout = timeout;
  return c10::make_intrusive<c10d::ProcessGroupNCCL>(own_store, rank, size, options);
#endif
}

}  // namespace heddle::training
