#include <heddle/training/process_groups.h>

#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>

namespace heddle::training {

c10::intrusive_ptr<c10d::Backend> nccl_backend(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
                                               at::Device device) {
  c10::cuda::set_device(device.index());
  return c10::make_intrusive<c10d::ProcessGroupNCCL>(c10::make_intrusive<c10d::PrefixStore>("heddle/nccl", store), rank,
                                                     size);
}

}  // namespace heddle::training
