#pragma once

// How persistent blocks share the steps of a call with few keys. A matrix is a key head of one sequence, and its steps
// are the tiles of queries that read it.

#include <heddle/cuda/attention/common/geometry.h>

#include <cstdint>

namespace heddle::cuda::attention::sm80::few_keys {

struct Shares {
  struct Position {
    int matrix;
    int step;
    int turn;  ///< grows by one from each of a block's matrices to its next
  };

  int matrices;
  int steps;  ///< of each matrix
  int blocks;
  /// Whether each block takes an equal run of all steps. Otherwise block n takes matrix n and every `blocks`-th after
  /// it, so that blocks read memory side by side.
  bool cuts_matrices;

  /// The faster way, where each block that meets a cut matrix spends the time of `steps_per_part` on that.
  static Shares of(int matrices, int steps, int most_blocks, int steps_per_part) {
    const Shares whole{matrices, steps, smaller(matrices, most_blocks), false};
    const Shares cut{matrices, steps, smaller(ceil_div(matrices * steps, steps_per_part), most_blocks), true};
    const int64_t cut_work = int64_t{matrices} * (steps + (steps_per_part * cut.parts()));
    return ceil_div<int64_t>(cut_work, cut.blocks) < whole.count(0) ? cut : whole;
  }

  /// A block's steps: at least one.
  [[nodiscard]] HEDDLE_HOST_DEVICE int count(int block) const {
    return cuts_matrices ? start_of(block + 1) - start_of(block) : ceil_div(matrices - block, blocks) * steps;
  }

  [[nodiscard]] HEDDLE_HOST_DEVICE Position position(int block, int number) const {
    const int step = cuts_matrices ? start_of(block) + number : number;
    const int turn = step / steps;
    return {cuts_matrices ? turn : block + (turn * blocks), step % steps, turn};
  }

  /// At least as many as the blocks that meet any one matrix.
  [[nodiscard]] HEDDLE_HOST_DEVICE int parts() const { return cuts_matrices ? ceil_div(blocks, matrices) + 1 : 1; }

  /// The parts of a matrix's sums that a block stores: its own, and then zeros in those that no block has.
  [[nodiscard]] HEDDLE_HOST_DEVICE Range parts_of(int block, int matrix) const {
    if (!cuts_matrices) return {0, 1};
    const int own = block - block_of(matrix * steps);
    return {own, block == block_of(((matrix + 1) * steps) - 1) ? parts() : own + 1};
  }

 private:
  [[nodiscard]] HEDDLE_HOST_DEVICE int start_of(int block) const {
    return static_cast<int>(int64_t{block} * matrices * steps / blocks);
  }
  [[nodiscard]] HEDDLE_HOST_DEVICE int block_of(int step) const {
    return static_cast<int>(((int64_t{step + 1} * blocks) - 1) / (int64_t{matrices} * steps));
  }
};

}  // namespace heddle::cuda::attention::sm80::few_keys
