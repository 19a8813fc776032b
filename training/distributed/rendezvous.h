#pragma once

#include <torch/csrc/distributed/c10d/Store.hpp>

namespace heddle::training {

/// Waits for all ranks, and returns a part of the store that is theirs alone. A launcher's store outlives a restart,
/// with the keys of the earlier ranks in it, and launchers on different machines count restarts differently. So rank 0
/// numbers the attempt, and tells each rank that asks.
c10::intrusive_ptr<c10d::Store> meet(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
                                     std::chrono::seconds patience);

}  // namespace heddle::training
