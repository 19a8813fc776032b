#pragma once

#include <heddle/cuda/softmax/team.cuh>

namespace heddle::cuda::softmax {

/// The running maximum of some scores and the sum of exp(score - maximum), as in the online softmax (Milakov and
/// Gimelshein, 2018).
struct Normalizer {
  float running_max = -kInfinity;
  float sum = 0;

  [[nodiscard]] HEDDLE_DEVICE float max_or_zero() const { return running_max == -kInfinity ? 0 : running_max; }

  HEDDLE_DEVICE void raise(float candidate) {
    const float previous = running_max;
    running_max = fmaxf(previous, candidate);
    sum *= fast_exp(previous - max_or_zero());
  }

  HEDDLE_DEVICE void add(const Chunk<float>& scores) {
    float candidate = -kInfinity;
    for (const float score : scores.values) candidate = fmaxf(candidate, score);
    raise(candidate);
    for (const float score : scores.values) sum += fast_exp(score - max_or_zero());
  }

  [[nodiscard]] HEDDLE_DEVICE Normalizer over_lanes(int lanes) const {
    Normalizer all = *this;
    all.raise(max_over_lanes(running_max, lanes));
    all.sum = sum_over_lanes(all.sum, lanes);
    return all;
  }
};

}  // namespace heddle::cuda::softmax
