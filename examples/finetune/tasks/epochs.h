#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/randperm.h>

#include <vector>

namespace heddle::finetune {

/// Returns the numbers below `items` in an order that depends on the seed and the epoch alone. They are int32, since
/// this is the one thing in a run's memory that grows with its data. Saved runs resume in this order, so it must stay.
inline at::Tensor shuffled(int64_t items, uint64_t seed = 0, int64_t epoch = 0) {
  constexpr uint64_t kSpread = 0x9E3779B97F4A7C15;  // With it, neighbouring seeds share no epochs.
  TORCH_CHECK(items <= INT32_MAX, "the data has ", items, " windows, rows or images, but the limit is ", INT32_MAX);
  return at::randperm(items, at::detail::createCPUGenerator((seed * kSpread) + epoch), at::kInt);
}

/// An endless order of a data set's items, shuffled anew for each pass.
class Epochs {
 public:
  Epochs() = default;
  Epochs(int64_t items, int64_t seed) : items_(items), seed_(seed) {}

  [[nodiscard]] int64_t items() const { return items_; }

  std::vector<int64_t> batch(int64_t first, int64_t count) {
    std::vector<int64_t> chosen;
    for (int64_t position = first; position < first + count; ++position) {
      if (position / items_ != epoch_) {
        epoch_ = position / items_;
        order_.reset();
        order_ = shuffled(items_, seed_, epoch_);
      }
      chosen.push_back(order_.const_data_ptr<int32_t>()[position % items_]);
    }
    return chosen;
  }

 private:
  int64_t items_ = 1;
  uint64_t seed_ = 0;
  int64_t epoch_ = -1;
  at::Tensor order_;
};

}  // namespace heddle::finetune
