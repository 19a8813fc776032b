#pragma once

#include <heddle/cuda/attention/common/bias_gradient.cuh>
#include <heddle/cuda/attention/sm80/steps.cuh>

namespace heddle::cuda::attention::sm80 {

template <typename T>
struct BiasOperands {
  static constexpr int kMaxChannels = 64;
  static constexpr int kThreads = bias_tiles::kThreads;
  using Scores = Fragment<bias_tiles::kSide>;

  struct Storage {
    Tile<T, bias_tiles::kSide, kMaxChannels> queries, grad_outputs, keys, values;
  };

  HEDDLE_DEVICE void load(const Place<false>& place, int channel) {
    const int query = place.query - (warp_index() * kStrip);
    const int key_head = place.head / params.geometry.heads_per_key_head;
    __syncthreads();  // The last tiles have been read.
    storage.queries.template load<kThreads>(query_rows<T>(params.query, place.sequence, place.head, query, channel));
    storage.grad_outputs.template load<kThreads>(
        query_rows<T>(params.grad_output, place.sequence, place.head, query, channel));
    storage.keys.template load<kThreads>(visible_key_rows<T>(params.key, place.sequence, key_head, place.key, channel));
    storage.values.template load<kThreads>(
        visible_key_rows<T>(params.value, place.sequence, key_head, place.key, channel));
  }

  HEDDLE_DEVICE void multiply(Scores& scores, Scores& gradients) {
    const auto add = [&](Scores& sum, const auto& left, const auto& right) {
      Scores strips[1] = {sum};
      WarpGemm<T>(params.rounds_to_tf32).accumulate_nt(strips, left, warp_index() * kStrip, right);
      sum = strips[0];
    };
    wait_for_loads();
    add(scores, storage.queries, storage.keys);
    add(gradients, storage.grad_outputs, storage.values);
  }

  const BackwardParams& params;
  Storage& storage;
};

template <typename T>
__global__ void __launch_bounds__(bias_tiles::kThreads, kBlocksPerSm)
    bias_gradient_kernel(const __grid_constant__ BackwardParams params) {
  using Operands = BiasOperands<T>;
  using V = VariantOf<T, Operands::kMaxChannels, ScoreKind::kModified>;
  bias_tiles::sum_tile<V>(params, Operands{params, shared_storage<typename Operands::Storage>()});
}

}  // namespace heddle::cuda::attention::sm80
