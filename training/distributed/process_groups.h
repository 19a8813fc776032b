#pragma once

// The c10d backends that Ranks puts in a process group.

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

namespace heddle::training {

/// Runs the collective calls on CPU tensors through the store, since LibTorch's packages ship no headers for Gloo.
c10::intrusive_ptr<c10d::Backend> store_backend(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size);

/// Only in a build with HEDDLE_WITH_NCCL. It makes `device` the current one.
c10::intrusive_ptr<c10d::Backend> nccl_backend(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
                                               at::Device device, std::chrono::seconds timeout);

}  // namespace heddle::training
