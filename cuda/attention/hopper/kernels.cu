// This file chooses and launches the kernels of a backward pass on Hopper.

#include <heddle/cuda/attention/common/schedule.h>
#include <heddle/cuda/attention/hopper/kernels.h>
#include <heddle/cuda/attention/hopper/overlapped_preprocess.cuh>
#include <heddle/cuda/runtime/launch.cuh>

namespace heddle::cuda::attention {
namespace {

bool stores_scores(const ForwardParams& params) {
  if (params.has_expressions()) return false;
  const int head_dim = params.padded_head_dim();
  // At 256 channels the main backward kernel computes each score twice. It still wins where few of a region's tiles are
  // visible, and with grouped heads, whose regions have too few tiles of dK and dV to fill the GPU.
  const bool is_mostly_shown = params.layout.is_dense() && params.scores.mask.query_tiles <= 1 &&
                               !params.geometry.is_packed() && params.geometry.window_left == kUnbounded;
  return !has_fused_backward(head_dim, params.channels_first) ||
         (head_dim == kMaxNarrowHeadDim && is_mostly_shown && params.geometry.heads_per_key_head == 1);
}

BackwardPlan plan_backward(const ForwardParams& params, bool needs_query, bool needs_keys, bool deterministic) {
  // A block that owns dQ visits every tile, masked or not, and leaves fewer work tiles to spread over the GPU. That
  // pays only up to this many key tiles.
  constexpr int kMaxOwnedKeyTiles = 2;
  const Geometry& geometry = params.geometry;
  const bool takes_latent = is_latent(params) && needs_query && needs_keys && !deterministic;
  const int head_dim = takes_latent ? kLatentHeadDim : params.padded_head_dim();
  const int key_tiles = ceil_div(geometry.max_keys, backward_keys(head_dim));
  const int query_tiles = ceil_div(geometry.max_queries, backward_queries(head_dim));
  const int64_t rows = int64_t{geometry.heads} * geometry.padded_rows();

  BackwardPlan plan{.head_dim = head_dim};
  plan.lse_delta_floats = count_lse_delta_floats(geometry) + OverlappedPreprocess::counters(geometry.batch_key_heads());
  if (!takes_latent && stores_scores(params) && (needs_query || needs_keys)) {
    plan.query_gradient = QueryGradient::kStored;
    plan.regions = Regions::of(geometry);
    plan.stored_scores = plan.regions.scores(geometry);
    plan.accumulator_floats =
        (2 * plan.regions.carried_keys(geometry) + plan.regions.carried_queries(geometry)) * head_dim;
    return plan;
  }
  if (!needs_query) {
    plan.query_gradient = QueryGradient::kNone;
  } else if (needs_keys && key_tiles <= kMaxOwnedKeyTiles && params.layout.is_dense() && !takes_latent) {
    plan.query_gradient = QueryGradient::kOwned;
  } else if (needs_keys && !deterministic) {
    plan.query_gradient = QueryGradient::kAtomic;
    plan.accumulator_floats = rows * head_dim;
  } else {
    plan.query_gradient = QueryGradient::kSeparate;
  }
  if (!needs_keys) return plan;

  const bool owned = plan.query_gradient == QueryGradient::kOwned;
  const int sms = sm_count();
  const int64_t items = int64_t{geometry.sequences} * params.key.heads * (owned ? 1 : key_tiles);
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
  const int batch_heads = params.geometry.batch_key_heads();
  // Spare warps have too few registers where channels come first, and a bias may change the order in which the
  // preprocess takes the heads.
  const bool overlaps_preprocess = !params.channels_first && params.scores.bias.data == nullptr;
  int preprocessed = overlaps_preprocess ? regions.batch_heads : batch_heads;
  backward_preprocess(params, preprocessed, /*counters=*/0, stream);
  regions.for_each(params.geometry, [&](const Region& region) {
    const Range next{preprocessed, clamped(region.batch_heads.end + regions.batch_heads, preprocessed, batch_heads)};
    preprocessed = next.end;
    store_scores(params, region, next, stream);
    gradient_gemms(params, region, stream);
  });
}

void backward(const BackwardParams& params, cudaStream_t stream) {
  if (params.plan.query_gradient == QueryGradient::kStored) {
    backward_by_region(params, stream);
  } else if (params.grad_key.data != nullptr) {
    main_backward(params, stream);
  } else {
    backward_preprocess(params, params.geometry.batch_key_heads(), /*counters=*/0, stream);
  }
  if (params.plan.query_gradient == QueryGradient::kAtomic) convert_dq_accumulator(params, stream);
  if (params.plan.query_gradient == QueryGradient::kSeparate) query_gradient(params, stream);
  if (params.grad_bias.data != nullptr) bias_gradient(params, stream);
}

}  // namespace

const Kernels kHopperKernels{forward, plan_backward, backward};

}  // namespace heddle::cuda::attention
