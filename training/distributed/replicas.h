#pragma once

// What DataParallel and ShardedAdamW share.

#include <heddle/training/ranks.h>

namespace torch::nn {
class Module;
}

namespace heddle::training {

/// Copies rank 0's parameters and buffers to every rank. Throws c10::ValueError, naming `caller`, unless the ranks'
/// models have the same tensors.
void copy_from_rank_0(const std::string& caller, const torch::nn::Module& model, const Ranks& ranks);

}  // namespace heddle::training
