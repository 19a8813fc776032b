// The kernels of each pass in their order, and the one that fills the tokens which no packed sequence owns.

#include <heddle/cuda/delta/workspace.h>
#include <heddle/cuda/delta/chunks.cuh>
#include <heddle/cuda/runtime/launch.cuh>

namespace heddle::cuda::delta {
namespace {

constexpr int kFillThreads = 256;

/// Results as words of 4 bytes.
template <int kCount>
struct Results {
  HeadsView views[kCount];
};

HeadsView pairs_as_words(HeadsView tensor) {
  tensor.columns /= 2;
  tensor.head_stride /= 2;
  tensor.row_stride /= 2;
  return tensor;
}

template <int kCount>
__global__ void __launch_bounds__(kFillThreads)
    fill_unowned_kernel(const int32_t* bounds, int sequences, const __grid_constant__ Results<kCount> results) {
  constexpr uint32_t kNanInEveryType = 0x7FFF7FFF;
  const int tokens = results.views[0].rows;
  bool is_wrong = bounds[0] != 0 || bounds[sequences] > tokens;
  for (int index = thread_index(); index < sequences; index += kFillThreads)
    is_wrong |= bounds[index] > bounds[index + 1];
  is_wrong = __syncthreads_or(is_wrong) != 0;
  const int first = is_wrong ? 0 : bounds[sequences];
  for (int token = first + block_index(); token < tokens; token += static_cast<int>(gridDim.x)) {
    for (const HeadsView& view : results.views) {
      for (int word = thread_index(); word < view.heads * view.columns; word += kFillThreads) {
        view.row<uint32_t>(0, word / view.columns, token)[word % view.columns] = is_wrong ? kNanInEveryType : 0;
      }
    }
  }
}

template <typename... Views>
void fill_unowned(const Params& params, cudaStream_t stream, const Views&... words) {
  if (params.cu_seqlens == nullptr) return;
  launch("the delta rule's kernel for unowned tokens", fill_unowned_kernel<sizeof...(Views)>,
         {.blocks = sm_count(), .threads = kFillThreads}, stream, params.cu_seqlens, params.sequences,
         Results<sizeof...(Views)>{{words...}});
}

}  // namespace

void forward(const Kernels& kernels, const ForwardParams& params, cudaStream_t stream) {
  prepare_records(params, stream);
  kernels.scan(params, stream);
  fill_unowned(params, stream, pairs_as_words(params.output));
}

int64_t workspace_bytes(const Params& params) {
  static_assert(kWorkspaceChannels == kScanChannels && kWorkspaceSliceBytes == sizeof(Slice<__half, kScanChannels>));
  return workspace_bytes(slots_of(params), params.inputs.value.heads, params.inputs.value.columns);
}

void backward(const Kernels& kernels, const BackwardParams& params, cudaStream_t stream) {
  kernels.differentiate(params, stream);
  const auto& [query, key, value, log_decay, beta] = params.gradients;
  fill_unowned(params, stream, pairs_as_words(query), pairs_as_words(key), pairs_as_words(value), log_decay, beta);
}

}  // namespace heddle::cuda::delta
