#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/randperm.h>

#include <vector>

namespace heddle::finetune {

/// An endless order of a data set's items, shuffled anew for each pass. It depends on the seed alone.
class Epochs {
 public:
  Epochs() = default;
  Epochs(int64_t items, int64_t seed) : items_(items), seed_(seed) {}

  std::vector<int64_t> batch(int64_t first, int64_t count) {
    std::vector<int64_t> chosen;
    for (int64_t position = first; position < first + count; ++position) {
      if (position / items_ != epoch_) shuffle(position / items_);
      chosen.push_back(order_.const_data_ptr<int64_t>()[position % items_]);
    }
    return chosen;
  }

 private:
  void shuffle(int64_t epoch) {
    constexpr uint64_t kSpread = 0x9E3779B97F4A7C15;  // so that neighbouring seeds share no epochs
    epoch_ = epoch;
    order_ = at::randperm(items_, at::detail::createCPUGenerator((seed_ * kSpread) + epoch), at::kLong);
  }

  int64_t items_ = 1;
  uint64_t seed_ = 0;
  int64_t epoch_ = -1;
  at::Tensor order_;
};

}  // namespace heddle::finetune
