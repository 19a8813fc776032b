// Attention's forward pass for decoding, where a few queries read a long cache. It is bound by reading K and V. So one
// tile holds the queries of all the heads that share a key head, which is then read once, and the keys are split over
// enough blocks to keep the memory busy.

#include <heddle/cuda/attention/launch.h>
#include <heddle/cuda/attention/common/softmax.cuh>
#include <heddle/cuda/attention/decode/merge.cuh>
#include <heddle/cuda/attention/sm80/steps.cuh>
#include <heddle/cuda/runtime/launch.cuh>

namespace heddle::cuda::attention {
namespace sm80::decode {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;

/// The warps form a grid: `kStrips` of them take 16 rows each, and the others take other keys for the same rows.
template <typename Element, int kHeadDimension, int kStrips>
struct DecodeBlock {
  using T = Element;
  static constexpr int kHeadDim = kHeadDimension;
  static constexpr int kRows = kStrips * kStrip;
  static constexpr int kKeyParts = kWarps / kStrips;
  static constexpr int kKeys = 8192 / kHeadDim;  // A tile of keys has 16 KiB.
  static constexpr int kWarpKeys = kKeys / kKeyParts;
  /// Tiles of keys and of values take turns in a ring. While one is used, the others are on their way.
  static constexpr int kStages = 4;
  using KeyTile = Tile<T, kKeys, kHeadDim>;

  union {
    KeyTile ring[kStages];
    Part<kHeadDim> parts[kRows][kKeyParts];
  };
  Tile<T, kRows, kHeadDim> queries;

  struct Task {
    Sequence sequence;
    int key_head;
    int first_row;
    int rows;  ///< from there to the key head's last
    int split;
    Range keys;  ///< the split's own
    uint64_t cache_policy;
  };

  /// Neighbouring blocks take the same keys of neighbouring heads, which lie side by side in a projection's output.
  HEDDLE_DEVICE static Task task(const ForwardParams& params, const DecodePlan& plan) {
    const int splits = plan.splits;
    const Geometry& geometry = params.geometry;
    const int rows = geometry.heads_per_key_head * geometry.max_queries;
    int number = block_index();
    const auto take = [&](int count) {
      const int digit = number % count;
      number /= count;
      return digit;
    };
    const int first_row = take(ceil_div(rows, kRows)) * kRows;
    const int key_head = take(params.key.heads);
    const int split = take(splits);
    const Sequence sequence = geometry.sequence(number);
    const Range seen = sequence.keys_seen_by({0, sequence.query_length});
    const int share = ceil_div(larger(seen.size(), 0), splits * kKeys) * kKeys;
    const int first_key = seen.begin + (split * share);
    return {sequence,
            key_head,
            first_row,
            rows - first_row,
            split,
            {first_key, smaller(first_key + share, seen.end)},
            plan.evicts_first ? evict_first() : evict_normal()};
  }

  HEDDLE_DEVICE void load_queries(const ForwardParams& params, const Task& task) {
    constexpr int kChunks = KeyTile::kRowChunks;
    for (int i = thread_index(); i < kRows * kChunks; i += kThreads) {
      const int column = i % kChunks * KeyTile::kChunk;
      const Row row = Row::of(params.geometry, task.key_head, task.first_row + (i / kChunks));
      load_chunk(queries.at(i / kChunks, column),
                 params.query.row<T>(task.sequence.batch, row.head, row.query) + column,
                 i / kChunks < task.rows && column < params.query.columns);
    }
  }

  /// Even tiles have keys, and odd ones have values.
  HEDDLE_DEVICE void start_loading(const ForwardParams& params, const Task& task, int tile) {
    const int key = task.keys.begin + (tile / 2 * kKeys);
    if (key < task.keys.end) {
      Rows<T> source =
          visible_key_rows<T>(tile % 2 == 0 ? params.key : params.value, task.sequence, task.key_head, key);
      source.count = task.keys.end - key;
      ring[tile % kStages].template load<kThreads>(source, 0, task.cache_policy);
    }
  }

  /// Returns this warp's rows of a tile, once it has arrived, and starts a load into the tile before it.
  HEDDLE_DEVICE const auto& next_tile(const ForwardParams& params, const Task& task, int tile) {
    wait_for_committed_loads<kStages - 2>();
    start_loading(params, task, tile + kStages - 1);
    commit_loads();
    return ring[tile % kStages].template rows_from<kWarpKeys>(key_part() * kWarpKeys);
  }

  HEDDLE_DEVICE void mainloop(const ForwardParams& params, const Task& task, Fragment<kHeadDim> (&output)[1],
                              OnlineSoftmax& softmax) {
    // The first keys are on their way before the queries' rows are worked out.
    start_loading(params, task, 0);
    load_queries(params, task);
    for (int tile = 0; tile < kStages - 1; ++tile) {
      if (tile > 0) start_loading(params, task, tile);
      commit_loads();
    }
    const Lane lane;
    Range seen[2];
    for (int half = 0; half < 2; ++half) {
      const int query = Row::of(params.geometry, 0, task.first_row + first_row() + lane.row(half)).query;
      // Rows past the last see all keys. Their running maxima then stay put, as the others' do.
      seen[half] = query < task.sequence.query_length ? task.sequence.keys_seen_by({query, query + 1}) : task.keys;
      seen[half].end = smaller(seen[half].end, task.keys.end);
    }
    const WarpGemm<T> gemm;
    for (int step = 0; task.keys.begin + (step * kKeys) < task.keys.end; ++step) {
      const int key = task.keys.begin + (step * kKeys) + (key_part() * kWarpKeys);
      Fragment<kWarpKeys> scores[1] = {};
      gemm.accumulate_nt(scores, queries, first_row(), next_tile(params, task, 2 * step));
      scale_and_cap<T>(scores[0], params.scores, [](auto...) {});
      if (key < larger(seen[0].begin, seen[1].begin) || key + kWarpKeys > smaller(seen[0].end, seen[1].end)) {
        scores[0].for_each([&](float& score, int group, int half, int odd) {
          const int own_key = key + lane.column(group, odd);
          if (own_key < seen[half].begin || own_key >= seen[half].end) score = -kInfinity;
        });
      }
      const PackedFragment<kWarpKeys> probabilities[1] = {
          softmax.exponentiate<T>(scores[0], params.scores.deferred_unit, 0, output[0])};
      gemm.accumulate_nn(output, probabilities, next_tile(params, task, (2 * step) + 1), 0);
    }
  }

  /// `split_parts` is [batch, heads, queries, splits]. With one split, the block writes the result itself.
  HEDDLE_DEVICE void run(const ForwardParams& params, const DecodePlan& plan, Part<kHeadDim>* split_parts) {
    const int splits = plan.splits;
    const Task own = task(params, plan);
    Fragment<kHeadDim> output[1] = {};
    OnlineSoftmax softmax;
    mainloop(params, own, output, softmax);
    softmax.finish(output[0], -kInfinity, 1);

    const auto row_of = [&](int number) { return Row::of(params.geometry, own.key_head, own.first_row + number); };
    const auto split_part = [&](Row row) -> auto& {
      const int64_t head = (int64_t{own.sequence.batch} * params.geometry.heads) + row.head;
      return split_parts[(((head * params.geometry.max_queries) + row.query) * splits) + own.split];
    };
    const bool is_whole_part = kKeyParts == 1 && splits > 1;  // The block then has nothing to merge.
    wait_for_loads();                                         // The parts take the ring's place.
    const int own_key_part = key_part();
    const int own_first_row = first_row();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int number = own_first_row + Lane().row(half);
      if (number >= own.rows) continue;
      (is_whole_part ? split_part(row_of(number)) : parts[number][own_key_part]).write(output[0], softmax, half);
    }
    if (is_whole_part) return;
    __syncthreads();

    for (int number = warp_index(); number < smaller(kRows, own.rows); number += kWarps) {
      const Row row = row_of(number);
      const Merger<kHeadDim> merged(parts[number], kKeyParts, splits == 1 ? sink_of(params, row.head) : -kInfinity);
      splits == 1 ? merged.template store<T>(params, own.sequence.batch, row) : merged.store(split_part(row));
    }
  }

  /// The calling warp's first row in the tile of queries, and which part of a tile of keys it takes. All of its lanes
  /// must call them together.
  HEDDLE_DEVICE static int first_row() { return warp_index() % kStrips * kStrip; }
  HEDDLE_DEVICE static int key_part() { return warp_index() / kStrips; }
};

template <typename Block>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    decode_kernel(const __grid_constant__ ForwardParams params, const DecodePlan plan,
                  Part<Block::kHeadDim>* split_parts) {
  wait_for_earlier_kernels();
  shared_storage<Block>().run(params, plan, split_parts);
}

/// A block of one warp merges the splits of one row.
template <typename T, int kHeadDim>
__global__ void __launch_bounds__(kWarpSize)
    merge_splits_kernel(const __grid_constant__ ForwardParams params, int splits, const Part<kHeadDim>* split_parts) {
  const Geometry& geometry = params.geometry;
  const int batch_head = block_index() / geometry.max_queries;
  const Row row{batch_head % geometry.heads, block_index() % geometry.max_queries};
  wait_for_earlier_kernels();
  Merger<kHeadDim>(split_parts + (int64_t{block_index()} * splits), splits, sink_of(params, row.head))
      .template store<T>(params, batch_head / geometry.heads, row);
}

/// Calls `body<DecodeBlock>()`. The widest heads have too few keys in a tile for four warps to share.
template <typename Body>
void with_block(const ForwardParams& params, Body body) {
  with_16_bit_type(params.type, [&]<typename T>() {
    if (params.padded_head_dim() > 128) return body.template operator()<DecodeBlock<T, 256, 2>>();
    with_flag(params.padded_head_dim() == 64, [&]<bool kIsNarrow>() {
      with_flag(params.geometry.heads_per_key_head * params.geometry.max_queries <= kStrip, [&]<bool kIsOneStrip>() {
        body.template operator()<DecodeBlock<T, kIsNarrow ? 64 : 128, kIsOneStrip ? 1 : kWarps>>();
      });
    });
  });
}

template <typename Block>
int64_t row_tiles(const Geometry& geometry) {
  return int64_t{geometry.batch_key_heads()} *
         ceil_div(geometry.heads_per_key_head * geometry.max_queries, Block::kRows);
}

int64_t all_rows(const Geometry& geometry) {
  return int64_t{geometry.sequences} * geometry.heads * geometry.max_queries;
}

}  // namespace
}  // namespace sm80::decode

DecodePlan plan_decode(const ForwardParams& params) {
  using namespace sm80::decode;
  constexpr int kFewestSteps = 2;  // in a split
  constexpr int kMostSplits = 64;  // enough to saturate memory bandwidth, even for one key head
  const Geometry& geometry = params.geometry;
  const int keys = geometry.most_seen_keys(geometry.max_queries);
  // K and V are read once, so a cache of up to about twice the L2 cache need not push anything else out of that. A
  // longer one streams faster without the hint.
  constexpr int64_t kMostEvictedBytes = 100 << 20;
  const int64_t bytes = int64_t{2} * geometry.batch_key_heads() * keys * (params.key.columns + params.value.columns);
  DecodePlan plan{.evicts_first = bytes <= kMostEvictedBytes};
  with_block(params, [&]<typename Block>() {
    // One block to an SM keeps the memory busy, and leaves the fewest parts to merge. Where that would leave many SMs
    // idle they get two, and where lengths may differ, three waves of those spread the longest.
    const int64_t tiles = row_tiles<Block>(geometry);
    const int sms = sm_count();
    const int blocks = sms % tiles < sms / 8 ? sms : sm80::kBlocksPerSm * sms;
    const int64_t wanted = (geometry.key_lengths != nullptr ? 3 * sm80::kBlocksPerSm * sms : blocks) / tiles;
    plan.splits =
        larger(static_cast<int>(std::min<int64_t>({wanted, keys / (kFewestSteps * Block::kKeys), kMostSplits})), 1);
    if (plan.splits > 1) plan.scratch_bytes = all_rows(geometry) * plan.splits * sizeof(Part<Block::kHeadDim>);
  });
  return plan;
}

void decode(const ForwardParams& params, const DecodePlan& plan, void* scratch, cudaStream_t stream) {
  using namespace sm80::decode;
  with_block(params, [&]<typename Block>() {
    auto* const parts = static_cast<Part<Block::kHeadDim>*>(scratch);
    launch("attention's decoding kernel", decode_kernel<Block>,
           {row_tiles<Block>(params.geometry) * plan.splits, kThreads, sizeof(Block)}, stream, params, plan, parts);
    if (plan.splits == 1) return;
    launch("attention's merge of split keys", merge_splits_kernel<typename Block::T, Block::kHeadDim>,
           {.blocks = all_rows(params.geometry), .threads = kWarpSize, .programmatic_dependent_launch = true}, stream,
           params, plan.splits, parts);
  });
}

}  // namespace heddle::cuda::attention
