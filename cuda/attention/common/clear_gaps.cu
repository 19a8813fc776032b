// The attention kernels write only the rows that packed sequences own. This kernel zeroes the others.

#include <heddle/cuda/attention/launch.h>
#include <heddle/cuda/runtime/launch.cuh>

namespace heddle::cuda::attention {
namespace {

constexpr int kThreads = 256;

/// `tensor` counts chunks of 16 bytes. Gap n lies before sequence n, and the last gap after them all.
__global__ void __launch_bounds__(kThreads)
    clear_gaps_kernel(const HeadsView tensor, const Geometry geometry, bool of_keys) {
  const auto owned = [&](int index) {
    const Sequence sequence = geometry.sequence(index);
    return of_keys ? Range{sequence.key_offset, sequence.key_offset + sequence.key_rows}
                   : Range{sequence.query_offset, sequence.query_offset + sequence.query_length};
  };
  const auto clear = [&](int gap, int first, int step) {
    const int end = gap < geometry.sequences ? owned(gap).begin : tensor.rows;
    for (int row = (gap > 0 ? owned(gap - 1).end : 0) + first; row < end; row += step) {
      for (int chunk = lane_index(); chunk < tensor.heads * tensor.columns; chunk += kWarpSize) {
        tensor.row<uint4>(0, chunk / tensor.columns, row)[chunk % tensor.columns] = {};
      }
    }
  };
  const int warp = ((block_index() * kThreads) + thread_index()) / kWarpSize;
  const int warps = static_cast<int>(gridDim.x) * kThreads / kWarpSize;
  // Only bad lengths leave a gap before a sequence. The last gap is padding, which may be long, so all warps share it.
  for (int gap = warp; gap < geometry.sequences; gap += warps) clear(gap, 0, 1);
  clear(geometry.sequences, warp, warps);
}

}  // namespace

void clear_gaps(HeadsView tensor, int element_bytes, const Geometry& geometry, bool of_keys, cudaStream_t stream) {
  const int chunk = static_cast<int>(sizeof(uint4)) / element_bytes;
  tensor.columns /= chunk;
  tensor.head_stride /= chunk;
  tensor.row_stride /= chunk;
  launch("attention's kernel for unowned tokens", clear_gaps_kernel, {sm_count(), kThreads}, stream, tensor, geometry,
         of_keys);
}

}  // namespace heddle::cuda::attention
