#include <heddle/cuda/cache/launch.h>
#include <heddle/cuda/runtime/launch.cuh>

namespace heddle::cuda::cache {
namespace {

constexpr int kAppendThreads = 128;

/// A block copies one token's keys, or its values, for all heads.
__global__ void __launch_bounds__(kAppendThreads) append_kernel(const __grid_constant__ AppendParams params) {
  const HeadsView& fresh = params.fresh[blockIdx.x % 2];
  const HeadsView& cached = params.cached[blockIdx.x % 2];
  const int token = static_cast<int>(blockIdx.x / 2);
  const int batch = token / fresh.rows;
  const int64_t slot = params.slots[token];
  if (slot < 0 || slot >= cached.rows) __trap();
  for (int word = static_cast<int>(threadIdx.x); word < fresh.heads * fresh.columns; word += kAppendThreads) {
    const int head = word / fresh.columns;
    const int column = word % fresh.columns;
    cached.row<uint16_t>(batch, head, static_cast<int>(slot))[column] =
        fresh.row<uint16_t>(batch, head, token % fresh.rows)[column];
  }
}

}  // namespace

void append(const AppendParams& params, cudaStream_t stream) {
  const int64_t tokens = int64_t{params.fresh[0].batch} * params.fresh[0].rows;
  launch("the KV cache's kernel", append_kernel, {.blocks = 2 * tokens, .threads = kAppendThreads}, stream, params);
}

}  // namespace heddle::cuda::cache
