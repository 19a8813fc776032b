// The attention kernels write only the rows that packed sequences own. This kernel follows them, and zeroes the rest.
// The host cannot read the cumulative lengths without waiting, so they are checked here too. Lengths that the attention
// kernels have had to clamp make the whole tensor NaN.

#include <heddle/cuda/attention/launch.h>
#include <heddle/cuda/runtime/launch.cuh>

namespace heddle::cuda::attention {
namespace {

constexpr int kThreads = 256;
constexpr unsigned kNanBits = ~0U;  // NaN in float32, and two NaNs in either 16-bit type

/// Returns whether one of this thread's share of the sequences is out of place or too long.
__device__ bool finds_bad_sequence(const int* starts, int sequences, int rows, int longest) {
  bool is_bad = starts[0] != 0;
  for (int index = thread_index(); index < sequences; index += kThreads) {
    const int64_t length = int64_t{starts[index + 1]} - starts[index];
    is_bad = is_bad || length < 0 || length > longest || starts[index + 1] > rows;
  }
  return is_bad;
}

/// `tensor` counts chunks of 16 bytes.
__global__ void __launch_bounds__(kThreads)
    clear_gaps_kernel(const HeadsView tensor, const Geometry geometry, bool of_keys) {
  const bool finds_bad =
      finds_bad_sequence(geometry.query_starts, geometry.sequences, geometry.query_rows, geometry.max_queries) ||
      finds_bad_sequence(geometry.key_starts, geometry.sequences, geometry.key_rows, geometry.max_keys);
  const bool is_bad = __syncthreads_or(finds_bad ? 1 : 0) != 0;
  const int first = is_bad ? 0 : (of_keys ? geometry.key_starts : geometry.query_starts)[geometry.sequences];
  const unsigned bits = is_bad ? kNanBits : 0;

  const int warp = ((block_index() * kThreads) + thread_index()) / kWarpSize;
  const int warps = static_cast<int>(gridDim.x) * kThreads / kWarpSize;
  for (int row = first + warp; row < tensor.rows; row += warps) {
    for (int chunk = lane_index(); chunk < tensor.heads * tensor.columns; chunk += kWarpSize) {
      tensor.row<uint4>(0, chunk / tensor.columns, row)[chunk % tensor.columns] = {bits, bits, bits, bits};
    }
  }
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
