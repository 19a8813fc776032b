#pragma once

#include <heddle/cuda/dropout/bits.h>
#include <heddle/cuda/ptx/warp/fragment.cuh>

namespace heddle::cuda::dropout {

/// Applies a Threshold to the two draws in a word at once.
class PairThreshold {
 public:
  /// The default keeps every score.
  PairThreshold() = default;
  HEDDLE_DEVICE explicit PairThreshold(Threshold threshold)
      : bounds_(threshold.bound * 0x10001U), keeps_above_(threshold.keeps_below ? 0 : 1) {}

  /// Returns 16 ones for each draw that is kept.
  [[nodiscard]] HEDDLE_DEVICE uint32_t mask(uint32_t pair) const {
    uint32_t kept = 0;
    asm("{.reg .pred flip; setp.ne.u32 flip, %3, 0; set.lt.xor.u32.f16x2 %0, %1, %2, flip;}"
        : "=r"(kept)
        : "r"(pair), "r"(bounds_), "r"(keeps_above_));
    return kept;
  }

  /// Returns each of two `values` if its draw is kept, and otherwise 0.
  [[nodiscard]] HEDDLE_DEVICE float2 select(uint32_t pair, float2 values) const {
    float2 result;
    asm("{.reg .pred flip, low, high; setp.ne.u32 flip, %4, 0; setp.lt.xor.f16x2 low|high, %2, %3, flip;"
        "selp.f32 %0, %5, 0.0, low; selp.f32 %1, %6, 0.0, high;}"
        : "=&f"(result.x), "=&f"(result.y)
        : "r"(pair), "r"(bounds_), "r"(keeps_above_), "f"(values.x), "f"(values.y));
    return result;
  }

  [[nodiscard]] HEDDLE_DEVICE float2 factors(uint32_t pair, float kept) const { return select(pair, {kept, kept}); }

 private:
  uint32_t bounds_ = Threshold::kMinusInfinity * 0x10001U;
  uint32_t keeps_above_ = 1;
};

/// The dropout mask for one fragment of scores. A transposed fragment has keys for rows.
template <int kColumns, bool kTransposed>
class FragmentDraws {
 public:
  /// The default keeps every score.
  FragmentDraws() = default;

  /// The fragment's rows start at position `row`, and its n-th 16 columns at `column_of(n)`: multiples of 16.
  template <typename ColumnOf>
  HEDDLE_DEVICE FragmentDraws(const Stream& stream, Threshold threshold, int row, ColumnOf column_of)
      : threshold_(threshold) {
    const Lane lane;
#pragma unroll
    for (int block = 0; block < kColumns / 16; ++block) {
      Words& bits = bits_[block];
      if constexpr (kTransposed) {
        bits = stream.bits(column_of(block) >> 4, row >> 4, lane.index);
        bits = {transpose_pairs(bits.first), transpose_pairs(bits.second)};
      } else {
        bits = stream.bits(row >> 4, column_of(block) >> 4, lane.index);
      }
      // Pins the computation of the bits here, where callers have a GEMM to wait for.
      asm volatile("" : "+r"(bits.first), "+r"(bits.second));
    }
  }

  /// Zeroes the dropped values.
  HEDDLE_DEVICE void drop(PackedFragment<kColumns>& values) const {
    for_each_pair<kColumns>([&](int group, int half) { values.at(group, half) &= threshold_.mask(pair(group, half)); });
  }

  HEDDLE_DEVICE void drop(Fragment<kColumns>& values) const {
    for_each_pair<kColumns>([&](int group, int half) {
      const float2 kept = factors(group, half, 1);
      values.at(group, half, 0) *= kept.x;
      values.at(group, half, 1) *= kept.y;
    });
  }

  [[nodiscard]] HEDDLE_DEVICE float2 factors(int group, int half, float kept) const {
    return threshold_.factors(pair(group, half), kept);
  }

  [[nodiscard]] HEDDLE_DEVICE float2 select(int group, int half, float2 values) const {
    return threshold_.select(pair(group, half), values);
  }

 private:
  [[nodiscard]] HEDDLE_DEVICE uint32_t pair(int group, int half) const {
    const bool lower = half == 1;
    const bool right = group % 2 == 1;
    return draws(bits_[group / 2], kTransposed ? right : lower, kTransposed ? lower : right);
  }

  Words bits_[kColumns / 16] = {};
  PairThreshold threshold_;
};

/// Stands in for FragmentDraws in kernels without dropout.
struct KeepAll {
  KeepAll() = default;
  template <typename ColumnOf>
  HEDDLE_DEVICE KeepAll(const Stream& /*stream*/, Threshold /*threshold*/, int /*row*/, ColumnOf /*column_of*/) {}
  template <typename Values>
  HEDDLE_DEVICE void drop(Values& /*values*/) const {}
  [[nodiscard]] HEDDLE_DEVICE static float2 factors(int /*group*/, int /*half*/, float /*kept*/) { return {1, 1}; }
};

template <bool kDropout, int kColumns, bool kTransposed>
using Draws = std::conditional_t<kDropout, FragmentDraws<kColumns, kTransposed>, KeepAll>;

}  // namespace heddle::cuda::dropout
