#pragma once

// Block lists are a block-sparse layout in the form that the kernels walk.
//
// Small blocks would leave a tile of scores mostly empty. So the 128 positions that a work tile holds get a list of the
// blocks, along the other axis, that any of them sees, and the streamed tiles are gathered from that list.
//
// On Hopper each half of those positions belongs to a warpgroup, which skips the steps that only the other half sees.
// So a list has the blocks of one half alone together in steps, and the two halves' steps take turns.

#include <heddle/cuda/runtime/portable.h>

#include <bit>
#include <cstdint>

namespace heddle::cuda::attention {

inline constexpr int kListSpan = 128;  ///< the held positions that share a list
inline constexpr int kStrip = 16;      ///< the smallest block, and the rows of one warp
inline constexpr int kMaxRun = 64;     ///< the longest run: it divides every streamed tile, and a larger block is two

/// A Strip is 16 positions along the streamed axis, with a bit for each of the eight held strips that sees them.
class Strip {
 public:
  Strip() = default;
  HEDDLE_HOST_DEVICE Strip(int position, uint32_t seen_by)
      : bits_((static_cast<uint32_t>(position / kStrip) << 8U) | seen_by) {}
  HEDDLE_HOST_DEVICE explicit Strip(uint32_t bits) : bits_(bits) {}

  [[nodiscard]] HEDDLE_HOST_DEVICE uint32_t bits() const { return bits_; }
  [[nodiscard]] HEDDLE_HOST_DEVICE int position() const { return static_cast<int>(bits_ >> 8U) * kStrip; }
  [[nodiscard]] HEDDLE_HOST_DEVICE uint32_t seen_by() const { return bits_ & 0xFFU; }
  [[nodiscard]] HEDDLE_HOST_DEVICE bool is_seen_from(int held_position) const {
    return ((bits_ >> (static_cast<uint32_t>(held_position) % kListSpan / kStrip)) & 1U) != 0;
  }

 private:
  uint32_t bits_;
};

/// Returns which halves of the held positions see a strip: 1 for the first, 2 for the second, and 3 for both.
HEDDLE_HOST_DEVICE uint32_t halves_in(uint32_t seen_by) {
  return ((seen_by & 0x0FU) != 0 ? 1U : 0U) | ((seen_by & 0xF0U) != 0 ? 2U : 0U);
}

/// The order of a list's runs. The runs that only one half sees come first, a step of each half in turn. Then come the
/// first half's other runs, the shared ones, and the second half's others, so that few steps mix two kinds.
struct RunOrder {
  int of_first;   ///< how many runs only the first half sees
  int of_second;  ///< how many only the second sees
  int shared;
  int per_step;

  /// Returns the place in the list of the n-th run that the given `halves_in` see.
  [[nodiscard]] HEDDLE_HOST_DEVICE int place(uint32_t halves, int n) const {
    const int in_turns = smaller(of_first, of_second) / per_step * per_step;
    if (halves == 3) return in_turns + of_first + n;
    if (n < in_turns) return n + ((n / per_step + (halves == 2 ? 1 : 0)) * per_step);
    return n + (halves == 1 ? in_turns : of_first + shared);
  }
};

/// The header of a list. The first strip of each of its runs follows the header in memory, in a RunOrder.
struct BlockList {
  int length;  ///< the positions in the list
  int ranked;  ///< in list n, the number of the head's n-th longest list

  [[nodiscard]] HEDDLE_HOST_DEVICE Strip* runs() { return reinterpret_cast<Strip*>(this + 1); }
  [[nodiscard]] HEDDLE_HOST_DEVICE const Strip* runs() const { return reinterpret_cast<const Strip*>(this + 1); }
};

/// The lists of one direction. Each head of the layout has one for every kListSpan held positions.
struct BlockLists {
  int* words = nullptr;      ///< null without a layout
  int64_t batch_stride = 0;  ///< 0 where the layout broadcasts
  int64_t head_stride = 0;
  int count = 0;       ///< the lists of each head
  int list_words = 0;  ///< room for a list that has every block
  int run = kStrip;    ///< the positions of a block that one copy loads
  unsigned run_log2 = 0;

  /// Returns the sizes for a layout of `held_blocks` by `streamed_blocks`.
  static BlockLists shaped(int held_blocks, int streamed_blocks, int block_size) {
    const int run = smaller(block_size, kMaxRun);
    constexpr int kHeaderWords = sizeof(BlockList) / sizeof(int);
    return {.count = ceil_div(held_blocks * block_size, kListSpan),
            .list_words = kHeaderWords + (streamed_blocks * (block_size / run)),
            .run = run,
            .run_log2 = static_cast<unsigned>(std::countr_zero(static_cast<unsigned>(run)))};
  }

  [[nodiscard]] HEDDLE_HOST_DEVICE int64_t words_per_head() const { return int64_t{count} * list_words; }

  [[nodiscard]] HEDDLE_HOST_DEVICE BlockList& at(int batch, int head, int number) const {
    return *reinterpret_cast<BlockList*>(words + (batch * batch_stride) + (head * head_stride) +
                                         (int64_t{number} * list_words));
  }

  /// Returns the strip at `offset` in a list that is not empty. Past its end it is the last run again, which nothing
  /// sees.
  [[nodiscard]] HEDDLE_HOST_DEVICE Strip strip(const BlockList& list, int offset) const {
    const int inside = smaller(offset, list.length - run);
    const Strip first = list.runs()[static_cast<unsigned>(inside) >> run_log2];
    return {first.position() + static_cast<int>(static_cast<unsigned>(offset) & ((1U << run_log2) - 1)),
            offset < list.length ? first.seen_by() : 0};
  }
};

}  // namespace heddle::cuda::attention
