// Chooses and launches the kernels of a backward pass on Hopper.

#include <heddle/cuda/attention/common/schedule.h>
#include <heddle/cuda/attention/hopper/kernels.h>
#include <heddle/cuda/attention/common/bias_accumulator.cuh>
#include <heddle/cuda/attention/hopper/backward/overlapped_preprocess.cuh>
#include <heddle/cuda/runtime/launch.cuh>

namespace heddle::cuda::attention {
namespace {

/// A block that owns dQ needs no accumulator to be zeroed and converted. But it has all of a head's key tiles,
/// so heads must be many enough to even out over the SMs, and short enough for those of all SMs to stay in the L2
/// cache.
bool pays_to_own_dq(const ForwardParams& params, int head_dim, bool deterministic) {
  const Geometry& geometry = params.geometry;
  constexpr int kMostKeys = 2048;  // Planning a step looks at every key tile.
  constexpr double kCacheBudget = 36 << 20;
  if (geometry.max_keys <= 2 * backward_keys(head_dim)) return true;
  // A deterministic call has no accumulator anyway, so owning dQ would only take more memory.
  if (deterministic || geometry.max_keys > kMostKeys) return false;
  const int sms = sm_count();
  // A query streams Q and dO in 16 bits, and dQ in 32.
  if (8.0 * geometry.typical_queries() * geometry.heads_per_key_head * head_dim * sms > kCacheBudget) return false;
  const int items = geometry.batch_key_heads();
  const bool may_differ =
      geometry.key_lengths != nullptr || params.scores.mask.tiles != nullptr || params.has_expressions();
  if (!geometry.is_packed()) return may_differ ? items >= 3 * sms : ceil_div(items, sms) * sms < 1.15 * items;
  const auto mean = [&](int rows) { return (1.0 * rows / geometry.sequences) + kQueryPadding; };
  return 2.0 * geometry.max_queries * geometry.max_keys * sms <
         mean(geometry.query_rows) * mean(geometry.key_rows) * items;
}

/// With dQ in a kernel of its own, each warpgroup skips the blocks that only the other one needs. The host cannot see
/// how many those are. Head size 64 gains so little per skip that only blocks of 64, without dropout, pay.
bool pays_to_skip_steps(const ForwardParams& params, int head_dim) {
  const int block_size = params.layout.block_size;
  return head_dim > 64 ? block_size <= kWarpgroupRows : block_size == kWarpgroupRows && params.dropout.seed == nullptr;
}

/// Where a query sees few keys, computing plain scores again costs less than zeroing and converting its accumulator.
bool pays_to_add_dq(const ForwardParams& params, int head_dim) {
  if (head_dim >= kMaxNarrowHeadDim) return false;
  if (!params.layout.is_dense()) return !pays_to_skip_steps(params, head_dim);
  const Geometry& geometry = params.geometry;
  const bool is_plain = !params.scores.modifies_scores() && params.dropout.seed == nullptr;
  const int keys = geometry.most_seen_keys(1) / (geometry.is_triangular() ? 2 : 1);
  return !is_plain || head_dim == kLatentHeadDim || keys > 4 * head_dim;
}

/// Returns whether the kernels can give each query head its own work tiles, and the call is causal enough to gain.
bool can_split_heads(const ForwardParams& params, int head_dim) {
  return head_dim <= 128 && params.layout.is_dense() && !params.channels_first && !params.geometry.is_packed() &&
         params.geometry.is_triangular();
}

BackwardPlan plan_backward(const ForwardParams& params, bool needs_query, bool needs_keys, bool deterministic) {
  const Geometry& geometry = params.geometry;
  const bool takes_latent = is_latent(params) && needs_query && needs_keys && !deterministic;
  const int head_dim = takes_latent ? kLatentHeadDim : params.padded_head_dim();
  const int key_tiles = ceil_div(geometry.max_keys, backward_keys(head_dim));
  const int query_tiles = ceil_div(geometry.max_queries, backward_queries(head_dim));
  const int64_t rows = int64_t{geometry.heads} * geometry.padded_rows();

  BackwardPlan plan{.head_dim = head_dim};
  plan.lse_delta_floats = count_lse_delta_floats(geometry) + OverlappedPreprocess::counters(geometry.batch_heads());
  if (!has_fused_backward(head_dim, params.channels_first) && (needs_query || needs_keys)) {
    plan.query_gradient = QueryGradient::kStored;
    // More than the least budget pays only where it leaves a head uncut.
    const int64_t budget = region_budget(rows * head_dim);
    const bool holds_a_head = int64_t{geometry.max_queries} * geometry.max_keys <= budget;
    plan.regions = Regions::of(geometry, holds_a_head ? budget : region_budget(0));
    plan.stored_scores = plan.regions.scores();
    plan.accumulator_floats =
        (2 * plan.regions.carried_keys(geometry) + plan.regions.carried_queries(geometry)) * head_dim;
    return plan;
  }
  if (!needs_query) {
    plan.query_gradient = QueryGradient::kNone;
  } else if (needs_keys && head_dim <= 128 && params.layout.is_dense() &&
             pays_to_own_dq(params, head_dim, deterministic)) {
    plan.query_gradient = QueryGradient::kOwned;
  } else if (needs_keys && !deterministic && pays_to_add_dq(params, head_dim)) {
    plan.query_gradient = QueryGradient::kAtomic;
    plan.accumulator_floats = rows * head_dim;
  } else {
    plan.query_gradient = QueryGradient::kSeparate;
  }
  if (!needs_keys) return plan;

  if (!deterministic && params.scores.has_bias_alone() && params.layout.is_dense() &&
      has_biased_variant(head_dim, params.channels_first)) {
    plan_bias_accumulator(params, plan);
  }
  const bool owned = plan.query_gradient == QueryGradient::kOwned;
  const int sms = sm_count();
  const int64_t items = int64_t{geometry.batch_key_heads()} * (owned ? 1 : key_tiles);
  plan.splits_heads = plan.query_gradient == QueryGradient::kAtomic && can_split_heads(params, head_dim) &&
                      pays_to_split_heads(items, geometry.max_queries, geometry.heads_per_key_head, sms);
  if (plan.splits_heads) {
    plan.key_floats = 2 * items * backward_keys(head_dim) * head_dim;
    plan.accumulator_floats += plan.key_floats;
    return plan;
  }
  plan.splits = choose_splits(items, query_tiles, geometry.heads_per_key_head, !owned && geometry.is_triangular(), sms);
  if (owned && key_tiles > 1) {
    plan.carried_tiles = ceil_div(geometry.heads_per_key_head * query_tiles, plan.splits);
    const int64_t blocks = std::min<int64_t>(items * plan.splits, sms);
    plan.accumulator_floats = blocks * plan.carried_tiles * backward_queries(head_dim) * head_dim;
  }
  return plan;
}

void backward_by_region(const BackwardParams& params, cudaStream_t stream) {
  const Regions& regions = params.plan.regions;
  const int batch_heads = params.geometry.batch_heads();
  // Spare warps have too few registers where channels come first, and a bias may change the order in which the
  // preprocess takes the heads.
  const bool overlaps_preprocess = !params.channels_first && params.scores.bias.data == nullptr;
  int preprocessed = overlaps_preprocess ? regions.batch_heads * regions.members : batch_heads;
  backward_preprocess(params, preprocessed, /*counters=*/0, stream);
  regions.for_each(params.geometry, [&](const Region& region) {
    const int end = region.query_heads(params.geometry).end;
    const Range next{preprocessed, clamped(end + (regions.batch_heads * regions.members), preprocessed, batch_heads)};
    preprocessed = next.end;
    store_scores(params, region, next, stream);
    gradient_gemms(params, region, stream);
  });
}

void backward(const BackwardParams& params, cudaStream_t stream) {
  const QueryGradient way = params.plan.query_gradient;
  if (way == QueryGradient::kSeparate) query_gradient(params, stream);
  if (way == QueryGradient::kStored) {
    backward_by_region(params, stream);
  } else if (params.grad_key.data != nullptr) {
    main_backward(params, stream);
  } else if (way == QueryGradient::kNone) {
    backward_preprocess(params, params.geometry.batch_heads(), /*counters=*/0, stream);
  }
  if (way == QueryGradient::kAtomic) convert_accumulators(params, stream);
  if (params.bias_accumulator != nullptr) return convert_bias_accumulator<HopperBiasAccumulator>(params, stream);
  if (params.grad_bias.data != nullptr) bias_gradient(params, stream);
}

}  // namespace

const Kernels kHopperKernels{forward, plan_backward, backward};

}  // namespace heddle::cuda::attention
