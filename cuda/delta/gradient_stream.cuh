#pragma once

// What the gradient kernel loads, and in which order. For each value head, its slices and then the chunk's Q and K pass
// through one ring of stages.

#include <heddle/cuda/delta/chunks.cuh>

namespace heddle::cuda::delta {

template <typename Gpu>
struct SliceStage {
  Gpu::template Tile<Gpu::kSliceChannels> grad_outputs;
  Gpu::template Tile<Gpu::kSliceChannels> grad_values;
  Slice<typename Gpu::Element, Gpu::kSliceChannels> saved;
};

template <typename Gpu>
struct TokenStage {
  Gpu::template Tile<kKeyChannels> queries;
  Gpu::template Tile<kKeyChannels> keys;
  ScanFactors scan;
  PairFactors pair;
};

/// One value head of one chunk.
struct Place {
  Span chunk;
  int key_head;
  int head;
  bool ends_group;  ///< whether it is the last value head of its key head
  bool ends_block;  ///< whether the block has no more to do
};

template <typename Gpu>
struct GradientStage {
  union {
    SliceStage<Gpu> slice;
    TokenStage<Gpu> tokens;
  };
  Place place;  ///< of the tokens
};

/// Loads a block's items in their order: each head's slices, and then its tokens. A block takes every `gridDim.x`-th
/// group, which is one chunk of the value heads that share a key head.
template <typename Gpu>
class GradientLoader {
 public:
  HEDDLE_DEVICE GradientLoader(const BackwardParams& params, const BackwardSources<Gpu>& sources)
      : params_(params), sources_(sources) {
    enter_group(block_index());
  }

  [[nodiscard]] HEDDLE_DEVICE bool is_done() const { return chunk_.count == 0; }

  template <typename Copies>
  HEDDLE_DEVICE void operator()(GradientStage<Gpu>& stage, Copies& copies) {
    using T = Gpu::Element;
    if (is_done()) return;
    if (channel_ < params_.inputs.value.columns) {
      copies.load(stage.slice.saved, slice_of<T, Gpu::kSliceChannels>(params_, chunk_.slot, head_, channel_));
      copies.load(stage.slice.grad_outputs, sources_.grad_output, chunk_, head_, channel_);
      copies.load(stage.slice.grad_values, sources_.grad_value, chunk_, head_, channel_);
      channel_ += Gpu::kSliceChannels;
      return;
    }
    const Record<T>& record = record_of<T>(params_, chunk_.slot, head_);
    copies.load(stage.tokens.queries, sources_.query, chunk_, key_head_);
    copies.load(stage.tokens.keys, sources_.key, chunk_, key_head_);
    copies.load(stage.tokens.scan, record.scan);
    copies.load(stage.tokens.pair, record.pair);
    Place place{chunk_, key_head_, head_};
    channel_ = 0;
    place.ends_group = ++head_ == (key_head_ + 1) * heads_per_key(params_);
    if (place.ends_group)
      enter_group((chunk_.slot * params_.inputs.key.heads) + key_head_ + static_cast<int>(gridDim.x));
    place.ends_block = is_done();
    copies.put(stage.place, place);
  }

 private:
  /// Passes over empty slots.
  HEDDLE_DEVICE void enter_group(int group) {
    const int key_heads = params_.inputs.key.heads;
    for (chunk_ = {}; is_done() && group < slots_of(params_) * key_heads; group += static_cast<int>(gridDim.x)) {
      chunk_ = chunk_in(params_, group / key_heads);
      key_head_ = group % key_heads;
    }
    head_ = key_head_ * heads_per_key(params_);
  }

  const BackwardParams& params_;
  const BackwardSources<Gpu>& sources_;
  Span chunk_;
  int key_head_ = 0;
  int head_;
  int channel_ = 0;
};

}  // namespace heddle::cuda::delta
