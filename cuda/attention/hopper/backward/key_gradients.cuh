#pragma once

// The main backward kernel sums its key tile's dK and dV here, in registers, and stores them when the work tile ends.

#include <heddle/cuda/attention/hopper/backward/partial_dq.cuh>

namespace heddle::cuda::attention {

/// One warp's share of a work tile's dK and dV.
template <typename V>
class KeyGradients {
 public:
  using Storage = BackwardStorage<V>;
  using Stream = typename Storage::Stream;

  HEDDLE_DEVICE KeyGradients(const BackwardArguments& arguments, Storage& storage, const WorkTile& work, int warp)
      : arguments_(arguments), params_(arguments.params), storage_(storage), work_(work), warp_(warp) {}

  [[nodiscard]] HEDDLE_DEVICE bool has_dk() const { return !kIsSplit || warpgroup() == 1; }

  /// The warpgroup's first row in the key tile, and the warp's first key.
  [[nodiscard]] HEDDLE_DEVICE int key_row() const { return kIsSplit ? 0 : warpgroup() * kWarpgroupRows; }
  [[nodiscard]] HEDDLE_DEVICE int first_key() const {
    return work_.start + key_row() + (warp_ % kWarpgroupWarps * kFragmentRows);
  }

  /// Starts dV += P^T dO and dK += dS^T Q.
  template <int kQueries, typename Operand>
  HEDDLE_DEVICE void start_adding(PackedFragment<kQueries>& probabilities, PackedFragment<kQueries>& grad_scores,
                                  Operand queries, Operand grad_outputs) {
    if constexpr (kIsSplit) {
      if (has_dk()) probabilities = grad_scores;
      start_accumulating_gemm<T>(sums_, probabilities, has_dk() ? queries : grad_outputs);
    } else {
      start_accumulating_gemm<T>(sums_.of_values, probabilities, grad_outputs);
      start_accumulating_gemm<T>(sums_.of_keys, grad_scores, queries);
    }
  }

  HEDDLE_DEVICE void wait() {
    if constexpr (kIsSplit) {
      wait_for_gemms<0>(sums_);
    } else {
      wait_for_gemms<0>(sums_.of_keys, sums_.of_values);
    }
  }

  /// Ends the work tile, whose `keys` are no longer read. It also sends the last step's dQ.
  HEDDLE_DEVICE void finish(typename Stream::KeyTile& keys, PartialDq<V>& partial_dq, uint32_t step_count) {
    if constexpr (kIsSplit) {
      sums_.scale(has_dk() ? params_.scores.scale : params_.dropout.keep_scale);
      store(sums_, has_dk() ? params_.grad_key : params_.grad_value);
    } else {
      sums_.of_keys.scale(params_.scores.scale);
      if (V::kDropout) sums_.of_values.scale(params_.dropout.keep_scale);
      if constexpr (Stream::kCanStoreByTma) {
        if (Stream::stores_by_tma(params_) && work_.kind == WorkTile::Kind::kSteps) {
          return send(keys, partial_dq, step_count);
        }
      }
      fence_shared_for_async_proxy();
      partial_dq.send();
      if (Stream::kCanSplitHeads && params_.plan.splits_heads) return add_to_other_heads();
      tma_wait_for_stores();
      store(sums_.of_keys, params_.grad_key);
      store(sums_.of_values, params_.grad_value);
    }
  }

  /// Waits until the last work tile's dK and dV have left. The first step must do so before it shares its dS.
  HEDDLE_DEVICE void reclaim_buffers() const {
    if (!Stream::stores_by_tma(params_) || work_.load_index == 0) return;
    tma_wait_for_stores<1>();
    sync_warpgroup();
    storage_.stream.key_pipeline.release(work_.load_index - 1);
  }

 private:
  using T = typename V::Element;
  static constexpr bool kIsSplit = Stream::kSplitsGradients;

  struct Both {
    Fragment<V::kUsedChannels> of_keys;
    Fragment<V::kUsedValueChannels> of_values;
  };

  /// An SM takes longer to write dK and dV than to run half a step. So they wait in the buffers of K and dS, and leave
  /// during the next work tile's first step.
  HEDDLE_DEVICE void send(typename Stream::KeyTile& keys, PartialDq<V>& partial_dq, uint32_t step_count) {
    using Rows = Tile<Stream::kKeys, V::kHeadDim>;
    auto& of_keys = reinterpret_cast<Rows&>(keys);
    auto& of_values = reinterpret_cast<Rows&>(storage_.grad_scores);
    const auto packed_keys = pack<T>(sums_.of_keys);
    const auto packed_values = pack<T>(sums_.of_values);
    // Once the last dS is released, no dQ GEMM reads K or dS.
    if (partial_dq.is_needed()) storage_.stream.score_pipeline.acquire(step_count + 1);
    of_keys.write(warp_ * kFragmentRows, 0, packed_keys);
    of_values.write(warp_ * kFragmentRows, 0, packed_values);
    fence_shared_for_async_proxy();
    sync_warpgroup();  // One warp then starts the copies of all four.
    const Sequence& sequence = work_.sequence;
    if (warp_ % kWarpgroupWarps == 0 && first_key() < sequence.key_rows && elect_one()) {
      const HeadRows rows{sequence.batch, work_.head, sequence.key_offset, sequence.key_rows};
      of_values.store(arguments_.grad_value_map, {arguments_.grad_value_map, rows}, first_key(), key_row());
      of_keys.store(arguments_.grad_key_map, {arguments_.grad_key_map, rows}, first_key(), key_row());
    }
    tma_commit_stores();
    partial_dq.send();
  }

  HEDDLE_DEVICE void add_to_other_heads() const {
    const auto panels = [&](bool of_values) {
      return dkv_accumulator_panels<V::kHeadDim>(params_, work_.sequence.index, work_.head, first_key(), of_values);
    };
    AccumulatorPanel::add_atomically(panels(false), sums_.of_keys);
    AccumulatorPanel::add_atomically(panels(true), sums_.of_values);
  }

  template <int kColumns>
  HEDDLE_DEVICE void store(const Fragment<kColumns>& gradient, const HeadsView& tensor) const {
    const Sequence& sequence = work_.sequence;
    const int row = sequence.key_offset + first_key();
    const int rows = sequence.key_rows - first_key();
    if (params_.plan.splits == 1) {
      return store_tokens<T, V::kChannelsFirst>(gradient, storage_.scratch[warp_].staging, tensor, sequence.batch,
                                                work_.head, row, 0, rows);
    }
    float* corner = tensor.row<float>((work_.split * params_.key.batch) + sequence.batch, work_.head, row);
    store_pairs(gradient, corner, tensor.row_stride, rows, tensor.columns);
  }

  [[nodiscard]] HEDDLE_DEVICE int warpgroup() const { return warp_ / kWarpgroupWarps; }
  HEDDLE_DEVICE void sync_warpgroup() const { named_barrier_sync(1 + warpgroup(), kWarpgroupSize); }

  const BackwardArguments& arguments_;
  const BackwardParams& params_;
  Storage& storage_;
  const WorkTile& work_;
  int warp_;
  std::conditional_t<kIsSplit, Fragment<V::kUsedChannels>, Both> sums_{};
};

}  // namespace heddle::cuda::attention
