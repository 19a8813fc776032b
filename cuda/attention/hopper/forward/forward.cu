// Chooses the forward kernel's tile, and launches it.

#include <heddle/cuda/attention/expressions/compiled.cuh>
#include <heddle/cuda/attention/hopper/forward/forward.cuh>
#include <heddle/cuda/attention/hopper/pipeline/persistent.cuh>
#include <heddle/cuda/attention/hopper/variants.cuh>

namespace heddle::cuda::attention {
namespace {

template <typename Config>
void launch_forward(const ForwardParams& params, cudaStream_t stream) {
  constexpr const char* kName = "attention's forward kernel";
  const auto kernel = with_expressions<Config>(params, attention_forward_kernel<Config>, "hopper/forward/forward.cuh",
                                               "attention_forward_kernel");
  const ForwardArguments<Config> arguments(params);
  if (arguments.schedule.size() > sm_count()) {
    check(cudaMemsetAsync(params.work_counter, 0, sizeof(uint32_t), stream), kName);
  }
  launch_persistent<KeyStream<Config>>(kName, kernel, WarpRoles<Config::kWarpgroups>::kThreads, arguments, stream);
}

/// Narrow heads are bound by the softmax. A third warpgroup hides more of it, unless its taller tile is mostly padding,
/// or much of it lies outside a narrow window or a short packed sequence. With dropout its steps are half as long, and
/// it then gains less than it loses on a short causal sequence's diagonal.
bool prefers_three_warpgroups(const Geometry& geometry, bool has_dropout) {
  constexpr double kSpeedup = 1.15;
  constexpr int kShort = 512;
  if (geometry.most_seen_keys(1) < smaller(kShort, geometry.max_keys)) return false;
  if (geometry.is_packed() && geometry.typical_queries() < kShort) return false;
  if (has_dropout && geometry.is_triangular() && geometry.typical_queries() < 4 * kShort) return false;
  const auto padded = [&](int warpgroups) {
    return ceil_div(geometry.max_queries, warpgroups * kWarpgroupRows) * warpgroups;
  };
  return padded(3) < kSpeedup * padded(2);
}

}  // namespace

void forward(const ForwardParams& params, cudaStream_t stream) {
  const auto run = [&]<typename V>() {
    // Variants with other modifiers do not fit in a third warpgroup's registers.
    if constexpr (V::kHeadDim == 64 && !V::kModifiesScores && !V::kGathers) {
      if (prefers_three_warpgroups(params.geometry, V::kDropout)) {
        return launch_forward<ForwardConfig<V, 3>>(params, stream);
      }
    }
    launch_forward<ForwardConfig<V, 2>>(params, stream);
  };
  is_latent(params) ? with_latent_variant(params, run) : with_variant(params, run);
}

}  // namespace heddle::cuda::attention
