#pragma once

#include <heddle/cuda/attention/common/bias_gradient.cuh>
#include <heddle/cuda/attention/common/variant.cuh>
#include <heddle/cuda/attention/hopper/pipeline/work_queue.cuh>

namespace heddle::cuda::attention {

constexpr int kChannelsAtOnce = 128;

struct BiasArguments {
  TensorMap query_map;
  TensorMap grad_output_map;
  TensorMap key_map;
  TensorMap value_map;
  BackwardParams params;
};

template <typename V>
class BiasOperands {
 public:
  static constexpr int kMaxChannels = kChannelsAtOnce;
  using OperandTile = TokenTile<bias_tiles::kSide, V::kHeadDim, V::kChannelsFirst>;

  /// One stage is enough, since several blocks share an SM and hide each other's loads.
  struct Storage {
    OperandTile queries;
    OperandTile grad_outputs;
    OperandTile keys;
    OperandTile values;
    Barrier arrived;
  };

  HEDDLE_DEVICE explicit BiasOperands(const BiasArguments& arguments)
      : arguments_(arguments), storage_(shared_storage<Storage>()) {
    if (thread_index() == 0) storage_.arrived.init(1);
    fence_shared_for_async_proxy();
  }

  HEDDLE_DEVICE void load(const Place<false>& place, int channel) {
    // The barrier orders the last GEMMs' reads, and the barrier's initialization, before these loads.
    __syncthreads();
    if (thread_index() == 0) {
      const HeadRows queries = queries_of(place.sequence, place.head);
      const HeadRows keys = keys_of(place.sequence, place.head / arguments_.params.geometry.heads_per_key_head);
      storage_.arrived.arrive_expecting(4 * sizeof(storage_.queries));
      storage_.queries.load(arguments_.query_map, queries, place.query, channel, storage_.arrived);
      storage_.grad_outputs.load(arguments_.grad_output_map, queries, place.query, channel, storage_.arrived);
      storage_.keys.load(arguments_.key_map, keys, place.key, channel, storage_.arrived);
      storage_.values.load(arguments_.value_map, keys, place.key, channel, storage_.arrived);
    }
    __syncwarp();
  }

  HEDDLE_DEVICE void multiply(Fragment<bias_tiles::kSide>& scores, Fragment<bias_tiles::kSide>& gradients) {
    using T = typename V::Element;
    storage_.arrived.wait(parity_);
    parity_ ^= 1U;
    // Both accumulators must hold their values before the first GEMM starts, or the second waits for it.
    wait_for_gemms<0>(scores, gradients);
    start_accumulating_gemm<T, V::kHeadDim>(scores, storage_.queries.tokens(), storage_.keys.tokens());
    start_accumulating_gemm<T, V::kHeadDim>(gradients, storage_.grad_outputs.tokens(), storage_.values.tokens());
    wait_for_gemms<0>(scores, gradients);
  }

 private:
  const BiasArguments& arguments_;
  Storage& storage_;
  uint32_t parity_ = 0;
};

template <typename V>
__global__ void __launch_bounds__(bias_tiles::kThreads)
    bias_gradient_kernel(const __grid_constant__ BiasArguments arguments) {
  bias_tiles::sum_tile<V>(arguments.params, BiasOperands<V>(arguments));
}

}  // namespace heddle::cuda::attention
