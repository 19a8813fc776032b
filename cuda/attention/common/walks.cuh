#pragma once

// On every architecture, kernels cover the scores in one of two ways: they hold queries and stream keys, or the
// reverse. A work tile is the tile that stays in shared memory, while tiles of the other axis stream past it. Each of
// those is one step of the mainloop.

#include <heddle/cuda/runtime/grid.h>
#include <heddle/cuda/attention/common/tile_walk.cuh>

namespace heddle::cuda::attention {

struct WorkTile {
  enum class Kind : uint8_t { kSteps, kNoSteps, kStop };

  Sequence sequence;
  int head;
  int key_head;  ///< in forward, the key head that `head` reads
  Range heads;   ///< in backward, the query heads that it streams past the key head `head`
  int start;     ///< its first query or key
  int split;     ///< in backward, which share of its key tile's steps it takes
  Kind kind;
  // Each of these counters would otherwise hold a register through the mainloop.
  uint32_t number;          ///< its index in the queue
  uint32_t load_index;      ///< its index among the work tiles that have steps, and so load their tile
  dropout::Stream dropout;  ///< the random bits of a tile of queries
};

/// Returns the flags of the tile that is gathered from `offset` in the block list of the held positions from `start`.
template <int kHeld, int kStreamed, bool kHoldsKeys>
HEDDLE_DEVICE TileFlags classify_gathered(const ForwardParams& params, const Sequence& sequence, int head, int start,
                                          int offset) {
  const BlockLists& lists = kHoldsKeys ? params.layout.by_key : params.layout.by_query;
  const BlockList& list = lists.at(sequence.index, head, start / kListSpan);
  if (offset >= list.length) return 0;
  uint32_t seen_by = 0;
  Range hull{kMaxLength, 0};
#pragma unroll 1
  for (int run = 0; run < kStreamed; run += lists.run) {
    const Strip first = lists.strip(list, offset + run);
    seen_by |= first.seen_by();
    hull = {smaller(hull.begin, first.position()), larger(hull.end, first.position() + smaller(lists.run, kStreamed))};
  }
  // The list also serves the neighbouring positions.
  if (kHeld < kListSpan && (seen_by >> (start % kListSpan / kStrip)) % (1U << (kHeld / kStrip)) == 0) return 0;
  const Range held{start, start + kHeld};
  const Range queries = kHoldsKeys ? hull : held;
  const Range keys = kHoldsKeys ? held : hull;
  if (!sequence.sees_any(queries, keys)) return 0;
  TileFlags flags = (sequence.sees_all(queries, keys) ? 0 : kBoundary) | (halves_in(seen_by) * seen_by_half(0));
  const MaskSummary& mask = params.scores.mask;
  if (mask.tiles == nullptr) return flags | kVisible;
#pragma unroll 1
  for (int run = 0; run < kStreamed; run += lists.run) {
    const int position = lists.strip(list, offset + run).position();
    flags |= kHoldsKeys ? mask_flags<kStrip, kHeld>(mask, sequence, head, position, start)
                        : mask_flags<kHeld, kStrip>(mask, sequence, head, start, position);
  }
  return flags;
}

/// Returns the first position of a head's `rank`-th work tile under a layout. Those with the longest lists come first.
template <int kHeld>
HEDDLE_DEVICE int ranked_start(const BlockLists& lists, int batch, int head, int rank) {
  constexpr int kPerList = ceil_div(kListSpan, kHeld);
  return (lists.at(batch, head, rank / kPerList).ranked * kListSpan) + (rank % kPerList * kHeld);
}

/// A walk that holds `kQueries` queries of one head and streams `kKeys` keys at a time. Under a layout, a step's
/// position is its offset in the work tile's block list.
template <int kQueries, int kKeys, bool kGathers>
struct KeyWalk {
  static Schedule schedule(const ForwardParams& params, int blocks_per_sm = 1) {
    const Geometry& geometry = params.geometry;
    const int batch_heads = geometry.sequences * geometry.heads;
    if (kGathers) return Schedule::of_lists(batch_heads, params.layout.by_query.count * (kListSpan / kQueries));
    const int tiles = ceil_div(geometry.max_queries, kQueries);
    if (!params.has_uneven_tiles()) return {batch_heads, tiles};
    const int64_t key_bytes = int64_t{4} * geometry.max_keys * params.padded_head_dim() / geometry.heads_per_key_head;
    return Schedule::of_uneven(batch_heads, tiles, key_bytes, blocks_per_sm * sm_count());
  }

  HEDDLE_DEVICE static auto items(const ForwardParams& params, const Schedule& schedule, SequenceCursor& cursor) {
    if constexpr (kGathers) {
      return schedule;
    } else {
      const auto tiles = [](const Sequence& sequence) { return ceil_div(sequence.query_length, kQueries); };
      return SequenceItems<decltype(tiles)>{schedule, params.geometry, params.geometry.heads, cursor, tiles};
    }
  }

  /// The longest work tiles come first. Under a causal mask the last queries see the most keys. A tile that the
  /// sequence lacks starts at its end.
  HEDDLE_DEVICE static WorkTile work(const ForwardParams& params, Schedule::Item item) {
    const auto [index, head] = params.batch_head(item.batch_head, params.geometry.heads);
    const Sequence sequence = params.geometry.sequence(index);
    const int tile = ceil_div(sequence.query_length, kQueries) - 1 - item.tile;
    return {.sequence = sequence,
            .head = head,
            .key_head = head / params.geometry.heads_per_key_head,
            .start = kGathers ? ranked_start<kQueries>(params.layout.by_query, index, head, item.tile)
                              : (tile >= 0 ? tile * kQueries : sequence.query_length)};
  }

  HEDDLE_DEVICE static Range candidates(const ForwardParams& params, const WorkTile& work) {
    if constexpr (kGathers) {
      const BlockList& list = params.layout.by_query.at(work.sequence.index, work.head, work.start / kListSpan);
      return Range{0, list.length}.in_tiles(kKeys);
    } else {
      return work.sequence.keys_seen_by({work.start, work.start + kQueries}).in_tiles(kKeys);
    }
  }

  HEDDLE_DEVICE static TileFlags classify(const ForwardParams& params, const WorkTile& work, int key) {
    if constexpr (kGathers) {
      return classify_gathered<kQueries, kKeys, false>(params, work.sequence, work.head, work.start, key);
    } else {
      return classify_tile<kQueries, kKeys>(params.scores, work.sequence, work.head, work.start, key);
    }
  }
};

/// A walk that holds `kKeys` keys and streams `kQueries` queries at a time, for each head that reads the
/// keys. The last queries come first. All causal work tiles have those, so neighbours find them in the
/// L2 cache.
template <int kKeys, int kQueries, bool kGathers>
class QueryWalk {
 public:
  /// The schedule's heads are key heads, or query heads where the plan splits them. Its tiles are each a split of one
  /// key tile, or of them all when dQ is owned.
  static Schedule schedule(const BackwardParams& params, int blocks_per_sm = 1) {
    const Geometry& geometry = params.geometry;
    const int keys = kGathers ? params.layout.by_key.count * kListSpan : geometry.max_keys;
    const int tiles = (is_owned(params) ? 1 : ceil_div(keys, kKeys)) * params.plan.splits;
    const int batch_heads = geometry.sequences * head_groups(params);
    if (kGathers) return Schedule::of_lists(batch_heads, tiles);
    if (!params.has_uneven_tiles()) return {batch_heads, tiles};
    // A query streams Q and dO in 16 bits, and dQ in 32.
    const int64_t query_bytes = int64_t{8} * geometry.max_queries * params.padded_head_dim() * group_size(params);
    return Schedule::of_uneven(batch_heads, tiles, query_bytes, blocks_per_sm * sm_count());
  }

  HEDDLE_DEVICE static auto items(const BackwardParams& params, const Schedule& schedule, SequenceCursor& cursor) {
    if constexpr (kGathers) {
      return schedule;
    } else {
      const auto tiles = [&](const Sequence& sequence) {
        return (is_owned(params) ? 1 : ceil_div(sequence.key_rows, kKeys)) * params.plan.splits;
      };
      return SequenceItems<decltype(tiles)>{schedule, params.geometry, head_groups(params), cursor, tiles};
    }
  }

  HEDDLE_DEVICE static WorkTile work(const BackwardParams& params, Schedule::Item item) {
    const auto [index, group] = params.batch_head(item.batch_head, head_groups(params));
    const Range heads{group * group_size(params), (group + 1) * group_size(params)};
    const int rank = item.tile / params.plan.splits;
    // Lists are taken as the group's first query head ranks them.
    return {.sequence = params.geometry.sequence(index),
            .head = params.plan.splits_heads ? group / params.geometry.heads_per_key_head : group,
            .heads = heads,
            .start = kGathers ? ranked_start<kKeys>(params.layout.by_key, index, heads.begin, rank) : rank * kKeys,
            .split = item.tile % params.plan.splits};
  }

  HEDDLE_DEVICE QueryWalk(const BackwardParams& params, const WorkTile& work) : params_(params), work_(work) {
    const Range all = reach().in_tiles(kQueries);
    tiles_ = larger(all.size(), 0);
    last_ = all.end - 1;
  }

  [[nodiscard]] HEDDLE_DEVICE Range candidates() const {
    return {0, ceil_div((group() * tiles_) - work_.split, params_.plan.splits)};
  }
  [[nodiscard]] HEDDLE_DEVICE int head(int index) const { return work_.heads.begin + (step(index) % group()); }
  [[nodiscard]] HEDDLE_DEVICE int query(int index) const {
    const int turn = step(index) / group();
    // Under a window, neighbouring work tiles have different last queries. Each then takes a tile of queries in the
    // turn that the tile's own position gives, so that they all read it at about the same time.
    const bool slides = !kGathers && params_.geometry.window_left != kUnbounded;
    return (last_ - (slides ? (last_ + turn) % tiles_ : turn)) * kQueries;
  }

  [[nodiscard]] HEDDLE_DEVICE TileFlags classify(int index) const {
    if constexpr (kGathers) {
      return classify_gathered<kKeys, kQueries, true>(params_, work_.sequence, head(index), work_.start, query(index));
    } else {
      return classify_tile<kQueries, kKeys>(params_.scores, work_.sequence, head(index), query(index), work_.start);
    }
  }

  /// Adds kResumes and kCarries, for a block that owns dQ. It takes queries that see no key with key tile 0, since
  /// their gradient must be written too.
  [[nodiscard]] HEDDLE_DEVICE TileFlags classify_as_owner(int index) const {
    const Sequence& sequence = work_.sequence;
    const int own_head = head(index);
    const int first = query(index);
    TileFlags flags = 0;
    int key = 0;
#pragma unroll 1
    do {
      asm volatile("" ::: "memory");  // Otherwise the loop would keep the work tile in registers.
      TileFlags found = classify_tile<kQueries, kKeys>(params_.scores, sequence, own_head, first, key);
      if (!sequence.sees_any({first, first + kQueries}, {key, key + kKeys})) found &= ~kVisible;
      flags |= key == work_.start ? found : (found & kVisible) * (key < work_.start ? kResumes : kCarries);
    } while ((key += kKeys) < sequence.key_rows);
    return flags | (work_.start == 0 && (flags & kCarries) == 0 ? kVisible : 0);
  }

 private:
  HEDDLE_HOST_DEVICE static bool is_owned(const BackwardParams& params) {
    return params.plan.query_gradient == QueryGradient::kOwned;
  }
  HEDDLE_HOST_DEVICE static int head_groups(const BackwardParams& params) {
    return params.plan.splits_heads ? params.geometry.heads : params.key.heads;
  }
  HEDDLE_HOST_DEVICE static int group_size(const BackwardParams& params) {
    return params.plan.splits_heads ? 1 : params.geometry.heads_per_key_head;
  }
  [[nodiscard]] HEDDLE_DEVICE int group() const { return work_.heads.size(); }

  /// A key tile's splits take its steps in turn, so that they all move through the queries together.
  [[nodiscard]] HEDDLE_DEVICE int step(int index) const { return (index * params_.plan.splits) + work_.split; }

  /// Returns the queries, or the offsets in the lists, that any of the work tile's heads may visit.
  [[nodiscard]] HEDDLE_DEVICE Range reach() const {
    if constexpr (kGathers) {
      int longest = 0;
#pragma unroll 1
      for (int head = work_.heads.begin + Lane().index; head < work_.heads.end; head += kWarpSize) {
        longest = larger(longest, params_.layout.by_key.at(work_.sequence.index, head, work_.start / kListSpan).length);
      }
      return {0, __reduce_max_sync(kAllLanes, longest)};
    } else {
      if (is_owned(params_)) return {0, work_.sequence.query_length};
      return work_.sequence.queries_seeing({work_.start, work_.start + kKeys});
    }
  }

  const BackwardParams& params_;
  const WorkTile& work_;
  int last_;
  int tiles_;
};

}  // namespace heddle::cuda::attention
