#pragma once

// Forward and backward for few keys share this code. A block holds all of a key head's keys and values, and streams its
// queries. That may be over after one step, so blocks are persistent, and a step's tiles arrive while the step before
// it runs.

#include <heddle/cuda/attention/sm80/few_keys/kernels.h>
#include <heddle/cuda/attention/sm80/few_keys/partition.h>
#include <heddle/cuda/attention/sm80/steps.cuh>

namespace heddle::cuda::attention::sm80::few_keys {

inline constexpr int kWarps = 4;
inline constexpr int kThreads = kWarps * kWarpSize;
inline constexpr int kQueries = kWarps * kStrip;

template <typename T, int kKeyCount, int kHeadDim>
struct Shape : VariantOf<T, kHeadDim, ScoreKind::kModified> {
  static constexpr int kKeys = kKeyCount;
  static constexpr int kMaskTiles = ceil_div(kKeys, kMaskTile);
};

/// Calls `body<Shape>()`.
template <typename Body>
void with_shape(const ForwardParams& params, Body body) {
  with_16_bit_type(params.type, [&]<typename T>() {
    with_flag(params.widest_head_dim() <= 32, [&]<bool kIsNarrow>() {
      constexpr int kHeadDim = kIsNarrow ? 32 : 64;
      const auto run = [&]<int kKeys>() {
        body.template operator()<Shape<T, smaller(kKeys, most_few_keys(kHeadDim)), kHeadDim>>();
      };
      if (params.geometry.max_keys <= 64) return run.template operator()<64>();
      if (params.geometry.max_keys <= 128) return run.template operator()<128>();
      run.template operator()<most_few_keys(kHeadDim)>();
    });
  });
}

template <typename Block>
Partition partition_for(const Geometry& geometry) {
  const int steps = geometry.heads_per_key_head * ceil_div(geometry.max_queries, kQueries);
  return Partition::of(geometry.batch_key_heads(), steps, Block::kBlocks * sm_count(), Block::kStepsPerPart);
}

/// Returns this warp's first query row in a step's tile.
HEDDLE_DEVICE int first_row() { return fresh_thread_index() / kWarpSize * kStrip; }

/// A lane's bits of the mask, for a partial tile.
class MaskBits {
 public:
  template <int kTiles>
  HEDDLE_DEVICE void read(const MaskTile* const (&tiles)[kTiles]) {
    const Lane lane;
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      const uint64_t& word = tiles[i / 2]->visible[lane.row(0)][lane.column(0, i % 2)];
      shown_[i / 2][i % 2] = __ldg(reinterpret_cast<const uint16_t*>(&word) + (first_row() / kStrip));
    }
  }

  template <int kWidth>
  HEDDLE_DEVICE void hide(Fragment<kWidth>& scores) const {
    scores.for_each([&](float& score, int group, int half, int odd) {
      if ((shown_[group / 8][odd] & (1U << ((8 * half) + (group % 8)))) == 0) score = -kInfinity;
    });
  }

 private:
  uint32_t shown_[ceil_div(most_few_keys(32), kMaskTile)][2] = {};
};

/// A step needs this in registers before it starts the next one's copies, behind which any read would queue.
struct StepState {
  int number;  ///< its index among the block's steps
  bool has_next;
  int queries;  ///< the queries from the tile's first to the sequence's end
  int keys;     ///< No key from this one on can be seen.
  /// kFirst and kLast mark the ends of the block's steps in this head. The end of the keys does not set kBoundary.
  TileFlags flags;
  MaskBits mask_bits;

  [[nodiscard]] HEDDLE_DEVICE int buffer() const { return number & 1; }
};

/// Calls `body<kWidth>()` with the keys that a step must score. Padding often hides the second half of them.
template <typename V, typename Body>
HEDDLE_DEVICE void with_width(const StepState& state, Body body) {
  if constexpr (V::kKeys == 2 * kMaskTile) {
    if (state.keys <= kMaskTile) return body.template operator()<kMaskTile>();
  }
  body.template operator()<V::kKeys>();
}

template <typename V>
struct alignas(16) Step {
  using T = typename V::Element;

  Sequence sequence;
  int head_ordinal;
  int head;
  int key_head;
  int query;
  int key_end;
  TileFlags flags;
  dropout::Stream dropout;
  const MaskTile* mask_tiles[V::kMaskTiles];
  T* queries;  ///< the first row of the step's tile, as for `keys` and `values`
  T* keys;
  T* values;

  HEDDLE_DEVICE Step(const ForwardParams& params, const Partition& partition, Partition::Position position)
      : sequence(params.geometry.sequence(position.batch_head / params.key.heads)),
        head_ordinal(position.head_ordinal),
        key_head(position.batch_head % params.key.heads) {
    const int group = params.geometry.heads_per_key_head;
    const MaskSummary& mask = params.scores.mask;
    head = (key_head * group) + (position.step % group);
    query = position.step / group * kQueries;
    const bool sees_later_keys =
        (classify_tile<kQueries, V::kKeys - kMaskTile>(mask, sequence, head, query, kMaskTile) & kVisible) != 0;
    key_end = sees_later_keys ? sequence.key_length : smaller(sequence.key_length, kMaskTile);
    flags = classify_tile<kQueries, V::kKeys>(mask, sequence, head, query, 0);
    if (sequence.sees_all({query, query + kQueries}, {0, sequence.key_length})) flags &= ~kBoundary;
    flags |= (position.step == 0 ? kFirst : 0) | (position.step + 1 == partition.steps ? kLast : 0);
    dropout = dropout_stream(params, sequence, head);
    for (int i = 0; i < V::kMaskTiles; ++i) {
      mask_tiles[i] = mask.tiles == nullptr ? nullptr : &mask.at(sequence.index, head, query, i * kMaskTile);
    }
    queries = first_query_in(params.query);
    keys = first_key_in(params.key);
    values = first_key_in(params.value);
  }

  template <typename Element = T>
  [[nodiscard]] HEDDLE_DEVICE Element* first_query_in(const HeadsView& tensor) const {
    return query_rows<Element>(tensor, sequence, head, query).corner;
  }
  template <typename Element = T>
  [[nodiscard]] HEDDLE_DEVICE Element* first_key_in(const HeadsView& tensor) const {
    return key_rows<Element>(tensor, sequence, key_head, 0).corner;
  }

  /// The rows that start at a pointer from `first_query_in` or `first_key_in`.
  template <typename Element>
  [[nodiscard]] HEDDLE_DEVICE Rows<Element> queries_at(Element* first, const HeadsView& tensor) const {
    return {first, tensor.row_stride, sequence.query_length - query, tensor.columns};
  }
  template <typename Element>
  [[nodiscard]] HEDDLE_DEVICE Rows<Element> keys_at(Element* first, const HeadsView& tensor) const {
    return {first, tensor.row_stride, sequence.key_rows, tensor.columns};
  }
  [[nodiscard]] HEDDLE_DEVICE Rows<T> visible_keys_at(T* first, const HeadsView& tensor) const {
    return {first, tensor.row_stride, sequence.key_length, tensor.columns};
  }

  /// Returns the place of this warp's scores.
  [[nodiscard]] HEDDLE_DEVICE Place<false> place(TileFlags with_flags = 0) const {
    return {sequence, head, query + first_row(), 0, with_flags};
  }
};

/// A block's steps, kept in shared memory. Finding one takes divisions and reads of global memory, so threads find many
/// at once, well ahead.
template <typename OwnStep>
class Steps {
 public:
  /// Calls `load_first()`, and then `run(state)` for each step, once all loads before it have arrived.
  template <typename Params, typename Load, typename Run>
  HEDDLE_DEVICE void for_each(const Params& params, const Partition& partition, Load load_first, Run run) {
    const int count = partition.count(block_index());
    const auto plan = [&](int first, int size) {
      const int number = first + thread_index();
      if (thread_index() >= size || number >= count) return;
      OwnStep step(params, partition, partition.position(block_index(), number));
      step.flags |= (number == 0 ? kFirst : 0) | (number + 1 == count ? kLast : 0);
      steps_[number % kSlots] = step;
    };
    plan(0, kSlots);
    __syncthreads();
    load_first();
#pragma unroll 1
    for (int number = 0; number < count; ++number) {
      const OwnStep& step = (*this)[number];
      StepState state{number, number + 1 < count, step.sequence.query_length - step.query, step.key_end, step.flags};
      if ((state.flags & kPartial) != 0) state.mask_bits.read(step.mask_tiles);
      wait_for_loads();
      if (number > 0 && number % kBatch == 0) plan(number + kBatch, kBatch);
      run(state);
    }
  }

  HEDDLE_DEVICE const OwnStep& operator[](int number) const { return steps_[static_cast<unsigned>(number) % kSlots]; }

 private:
  static constexpr int kBatch = 16;
  static constexpr int kSlots = 2 * kBatch;

  OwnStep steps_[kSlots];
};

}  // namespace heddle::cuda::attention::sm80::few_keys
