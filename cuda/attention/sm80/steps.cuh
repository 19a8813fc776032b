#pragma once

// The mma.sync kernels share this code. A block has one work tile. There is no producer: all warps walk the tiles side
// by side, and all threads load them. Tiles have one buffer each, and the blocks of an SM hide each other's loads.

#include <heddle/cuda/attention/sm80/kernels.h>
#include <heddle/cuda/attention/common/walks.cuh>
#include <heddle/cuda/attention/sm80/variants.cuh>
#include <heddle/cuda/ptx/sm80/mma.cuh>

namespace heddle::cuda::attention::sm80 {

using namespace cuda::sm80;  // NOLINT(google-build-using-namespace): these kernels are written in its terms

/// The bytes of one token decide what fits in shared memory.
template <typename V>
inline constexpr int kTokenBytes = V::kHeadDim * sizeof(typename V::Element);

/// Returns the rows from `query` of a tensor that has one for each query.
template <typename T>
HEDDLE_DEVICE Rows<T> query_rows(const HeadsView& tensor, const Sequence& sequence, int head, int query,
                                 int channel = 0) {
  return {tensor.row<T>(sequence.batch, head, sequence.query_offset + query) + channel, tensor.row_stride,
          sequence.query_length - query, tensor.columns - channel};
}

template <typename T>
HEDDLE_DEVICE Rows<T> key_rows(const HeadsView& tensor, const Sequence& sequence, int head, int key, int channel = 0) {
  return {tensor.row<T>(sequence.batch, head, sequence.key_offset + key) + channel, tensor.row_stride,
          sequence.key_rows - key, tensor.columns - channel};
}

/// Returns those of them that can be seen. The rest may hold anything, NaN included, so loads put zeros in their place.
template <typename T>
HEDDLE_DEVICE Rows<T> visible_key_rows(const HeadsView& tensor, const Sequence& sequence, int head, int key,
                                       int channel = 0) {
  Rows<T> rows = key_rows<T>(tensor, sequence, head, key, channel);
  rows.count = sequence.key_length - key;
  return rows;
}

/// Where the `kTokens` of a step lie: from `position` on, or where a block list has them from that offset on.
template <int kTokens, bool kGathers>
class StepTokens {
 public:
  static constexpr int kRun = kGathers ? kStrip : kTokens;
  static constexpr uint32_t kAllStrips = (1U << (kTokens / kStrip)) - 1;

  HEDDLE_DEVICE StepTokens(const BlockLists& lists, const WorkTile& work, int head, int position)
      : position_(position) {
    if constexpr (kGathers) {
      const BlockList& list = lists.at(work.sequence.index, head, work.start / kListSpan);
      own_ = lists.strip(list, position + (Lane().index % (kTokens / kStrip) * kStrip));
    }
  }

  [[nodiscard]] HEDDLE_DEVICE int position() const { return position_; }

  /// Returns the first token of the run at a row of the tile. All lanes must call it.
  [[nodiscard]] HEDDLE_DEVICE int token(int tile_row) const {
    return kGathers ? Strip(__shfl_sync(kAllLanes, own_.bits(), tile_row / kStrip)).position() : position_ + tile_row;
  }

  /// Starts the copies of `rows_from(token)`.
  template <int kThreads, typename TokenTile, typename RowsFrom>
  HEDDLE_DEVICE void load(TokenTile& tile, RowsFrom rows_from) const {
#pragma unroll 1
    for (int row = 0; row < kTokens; row += kRun) tile.template load<kThreads, kRun>(rows_from(token(row)), row);
  }

  /// Leaves the strips where a Place reads them. The block must pass a barrier before and after.
  HEDDLE_DEVICE void publish(Strip (&strips)[kTokens / kStrip]) const {
    if (kGathers && thread_index() < kTokens / kStrip) strips[thread_index()] = own_;
  }

 private:
  int position_;
  Strip own_{0};
};

/// Puts the block's work tile in shared memory, where it costs no registers.
HEDDLE_DEVICE const WorkTile& share(WorkTile& slot, const WorkTile& work) {
  if (thread_index() == 0) slot = work;
  __syncthreads();
  return slot;
}

}  // namespace heddle::cuda::attention::sm80
