#pragma once

// Whether dropout keeps a score is a pure function of (seed, batch * heads + head, row, column), on every device.
//
// Scores are cut into 16 x 16 blocks. One Philox call serves the eight scores of a block that one lane holds in an MMA
// accumulator: columns c and c + 1 of row r in each of the block's four 8 x 8 quadrants. A score's draw is 16 bits: a
// leading byte of its own, and a trailing byte that leads in another quadrant. So the rate is right to 2^-16 for one
// fresh byte a score, and the shared byte matters only to the one draw in 256 that ties on its own.

#include <heddle/cuda/runtime/portable.h>

#include <cstdint>

namespace heddle::cuda::dropout {

struct Words {
  uint32_t first;
  uint32_t second;
};

/// Philox2x32-7 (Salmon et al., 2011) under a fixed key, which costs no registers. Streams differ in where
/// they start.
HEDDLE_HOST_DEVICE Words philox(Words counter) {
  constexpr uint64_t kMultiplier = 0xD256D193;
  constexpr uint32_t kKeyIncrement = 0x9E3779B9;
  for (uint32_t round = 1; round <= 7; ++round) {
    const uint64_t product = kMultiplier * counter.first;
    counter = {static_cast<uint32_t>(product >> 32U) ^ counter.second ^ (round * kKeyIncrement),
               static_cast<uint32_t>(product)};
  }
  return counter;
}

/// A call that is a part of a larger one starts at this sequence and this block of it.
struct Corner {
  uint32_t sequence = 0;
  uint32_t block_row = 0;
  uint32_t block_column = 0;
};

/// A Stream gives the random bits of one head's scores.
class Stream {
 public:
  Stream() = default;

  /// `batch_head` is batch * heads + head.
  HEDDLE_HOST_DEVICE Stream(uint64_t seed, uint64_t batch_head) {
    const Words start = philox({static_cast<uint32_t>(seed), static_cast<uint32_t>(seed >> 32U)});
    origin_ = philox(
        {start.first + static_cast<uint32_t>(batch_head), start.second + static_cast<uint32_t>(batch_head >> 32U)});
  }

  /// Returns the stream of one of a call's heads, whose blocks count from the call's corner.
  HEDDLE_HOST_DEVICE static Stream of(uint64_t seed, const Corner& corner, uint32_t sequence, int heads, int head) {
    Stream stream(seed, (uint64_t{corner.sequence + sequence} * heads) + head);
    stream.origin_.first += corner.block_row;
    stream.origin_.second += corner.block_column * 32;
    return stream;
  }

  /// Returns the bits of lane `4 * (row % 8) + (column % 8) / 2` in block (row / 16, column / 16).
  [[nodiscard]] HEDDLE_HOST_DEVICE Words bits(uint32_t block_row, uint32_t block_column, uint32_t lane) const {
    return philox({origin_.first + block_row, origin_.second + (block_column * 32) + lane});
  }

 private:
  Words origin_{};
};

/// Returns the draws of an even column (low half) and of the next (high half) in the given quadrant of a block.
HEDDLE_HOST_DEVICE uint32_t draws(Words bits, bool lower_rows, bool right_columns) {
  const uint32_t own = right_columns ? bits.second : bits.first;
  const uint32_t other = right_columns ? bits.first : bits.second;
  if (!lower_rows) return own;
#ifdef __CUDA_ARCH__
  return __byte_perm(own, other, 0x2705);
#else
  return ((own & 0x00FF00FFU) << 8U) | ((other & 0xFF00FF00U) >> 8U);
#endif
}

/// A Threshold turns a draw into a decision. Draws are ordered as the float16 numbers with their bits, because one
/// instruction compares two of those. NaNs are never below a bound, so the draws below it stand for the rarer outcome.
struct Threshold {
  uint16_t bound = kMinusInfinity;
  bool keeps_below = false;

  /// Returns the threshold that drops with probability `p`, in [0, 1].
  static Threshold for_rate(double p) {
    const bool keeps_below = p > 0.5;
    const auto twice_below = static_cast<uint32_t>((keeps_below ? 1 - p : p) * 2 * 65536);
    uint32_t below = (twice_below + 1) / 2;
    if (below == kNegatives) ++below;  // No bound lies between -0 and +0.
    return {static_cast<uint16_t>(below < kNegatives ? kMinusInfinity - below : below - kNegatives), keeps_below};
  }

  [[nodiscard]] HEDDLE_HOST_DEVICE bool keeps(uint16_t draw) const { return (rank(draw) < rank(bound)) == keeps_below; }

  static constexpr uint32_t kSignBit = 0x8000;
  static constexpr uint32_t kMinusInfinity = 0xFC00;
  static constexpr uint32_t kNegatives = kMinusInfinity - kSignBit + 1;

  /// Returns a draw's place in the order, from 0 for -inf. NaNs of either sign come after every bound.
  HEDDLE_HOST_DEVICE static uint32_t rank(uint32_t draw) {
    return draw >= kSignBit ? kMinusInfinity - draw : kNegatives + draw;
  }
};

/// Returns what kept probabilities are multiplied by.
inline double keep_scale(double p) { return p < 1 ? 1 / (1 - p) : 0; }

/// Returns the draws of a score and its neighbour. Loops call `bits` and `draws` themselves, to use all eight draws of
/// a call.
HEDDLE_HOST_DEVICE uint32_t pair_of_draws(const Stream& stream, uint32_t row, uint32_t column) {
  const Words bits = stream.bits(row / 16, column / 16, (4 * (row % 8)) + ((column % 8) / 2));
  return draws(bits, row % 16 >= 8, column % 16 >= 8);
}

HEDDLE_HOST_DEVICE bool keeps(const Stream& stream, Threshold threshold, uint32_t row, uint32_t column) {
  return threshold.keeps(static_cast<uint16_t>(pair_of_draws(stream, row, column) >> (16 * (column % 2))));
}

}  // namespace heddle::cuda::dropout
