#pragma once

// The row pass is bound by memory, which the main backward kernel leaves mostly idle. So a kernel of its own prepares
// only the first matrices, and the main kernel's spare warps prepare the rest, ahead of the works that need them.
//
// A producer waits only for rows that a running warp has claimed, or that its own block's will. So there is no
// deadlock, however few blocks run at once.

#include <heddle/cuda/attention/launch.h>
#include <heddle/cuda/attention/common/preprocess.cuh>
#include <heddle/cuda/attention/hopper/work.cuh>

namespace heddle::cuda::attention {

class RowsAhead {
 public:
  RowsAhead(const BackwardParams& params, const Schedule& schedule)
      : matrices_(schedule.matrices), blocks_(RowBlock::per_matrix(params.geometry, params.geometry.max_queries)) {
    constexpr int kWaves = 2;  // of works, which give the spare warps a head start
    // Where channels come first, the pass needs more registers than a spare warp has.
    first_ = params.channels_first ? matrices_ : schedule.group_of((kWaves * processor_count()) - 1).end;
  }

  /// One for the prepared blocks of each matrix, and one for the blocks that have been claimed.
  static int counters(int matrices) { return matrices + 1; }

  void prepare_first(const BackwardParams& params, cudaStream_t stream) const {
    prepare_rows(params, first_, counters(matrices_), stream);
  }

  /// Spare warps, each with a word of shared memory.
  template <typename V>
  HEDDLE_DEVICE void prepare(const BackwardParams& params, int* words) const {
    const auto own_word = [&]() -> int& { return words[thread_index() / kWarpSize % kWarpgroupWarps]; };
    while (!V::kChannelsFirst) {
      const int number = claim(progress_counters(params) + matrices_);
      const int matrix = first_ + (number / blocks_);
      if (matrix >= matrices_) return;
      const RowBlock block = RowBlock::of_matrix(params, matrix, number % blocks_);
      if (block.is_empty()) continue;
      // In shared memory, the matrix costs no register.
      if (elect_one()) own_word() = matrix;
      prepare_strips<typename V::Element, false, /*kLanes=*/4>(params, block, 0, RowBlock::kStrips, V::kHeadDim);
      __syncwarp();
      if (elect_one()) add_to_count(progress_counters(params) + own_word());
    }
  }

  /// Producer: before the first load of a matrix's queries.
  HEDDLE_DEVICE void wait(const BackwardParams& params, int matrix, const Sequence& sequence) const {
    if (matrix < first_) return;
    wait_for_count(progress_counters(params) + matrix, RowBlock::per_matrix(params.geometry, sequence.query_length));
    fence_global_for_async();
  }

 private:
  int matrices_;
  int blocks_;  ///< of a matrix, at most
  int first_;   ///< matrices that `prepare_first` takes
};

}  // namespace heddle::cuda::attention
