#pragma once

// A Partition divides the steps of a call with few keys among persistent blocks. A head, or `batch_head`, is here a
// (sequence, key head) pair, and its steps are the tiles of queries that read it.

#include <heddle/cuda/attention/common/geometry.h>

#include <cstdint>

namespace heddle::cuda::attention::sm80::few_keys {

struct Partition {
  struct Position {
    int batch_head;
    int step;
    int head_ordinal;  ///< grows by one from each of a block's heads to its next
  };

  int batch_heads;
  int steps;  ///< the steps of each head
  int blocks;
  /// If this is set, each block takes an equal run of all steps, as in Stream-K (Osama et al., 2023). Otherwise block n
  /// takes head n and every `blocks`-th after it, so that blocks read memory side by side.
  bool splits_heads;

  /// Chooses the faster way, given that each block that meets a split head spends the time of `steps_per_part` on that.
  static Partition of(int batch_heads, int steps, int most_blocks, int steps_per_part) {
    const Partition whole{batch_heads, steps, smaller(batch_heads, most_blocks), false};
    const Partition cut{batch_heads, steps, smaller(ceil_div(batch_heads * steps, steps_per_part), most_blocks), true};
    const int64_t cut_work = int64_t{batch_heads} * (steps + (steps_per_part * cut.parts()));
    return ceil_div<int64_t>(cut_work, cut.blocks) < whole.count(0) ? cut : whole;
  }

  /// Returns how many steps a block has, which is at least one.
  [[nodiscard]] HEDDLE_HOST_DEVICE int count(int block) const {
    return splits_heads ? start_of(block + 1) - start_of(block) : ceil_div(batch_heads - block, blocks) * steps;
  }

  [[nodiscard]] HEDDLE_HOST_DEVICE Position position(int block, int number) const {
    const int step = splits_heads ? start_of(block) + number : number;
    const int head_ordinal = step / steps;
    return {splits_heads ? head_ordinal : block + (head_ordinal * blocks), step % steps, head_ordinal};
  }

  /// Returns an upper bound on the number of blocks that meet any one head.
  [[nodiscard]] HEDDLE_HOST_DEVICE int parts() const { return splits_heads ? ceil_div(blocks, batch_heads) + 1 : 1; }

  /// Returns the parts of a head's dK and dV that a block stores: its own, and then zeros in those that no block has.
  [[nodiscard]] HEDDLE_HOST_DEVICE Range parts_of(int block, int batch_head) const {
    if (!splits_heads) return {0, 1};
    const int own = block - block_of(batch_head * steps);
    return {own, block == block_of(((batch_head + 1) * steps) - 1) ? parts() : own + 1};
  }

 private:
  [[nodiscard]] HEDDLE_HOST_DEVICE int start_of(int block) const {
    return static_cast<int>(int64_t{block} * batch_heads * steps / blocks);
  }
  [[nodiscard]] HEDDLE_HOST_DEVICE int block_of(int step) const {
    return static_cast<int>(((int64_t{step + 1} * blocks) - 1) / (int64_t{batch_heads} * steps));
  }
};

}  // namespace heddle::cuda::attention::sm80::few_keys
