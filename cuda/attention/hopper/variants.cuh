#pragma once

// The choice among the variants that Hopper has kernels for.

#include <heddle/cuda/attention/hopper/kernels.h>
#include <heddle/cuda/attention/common/variant.cuh>

namespace heddle::cuda::attention {

/// Calls `body<Variant>()` with the variant that can apply every rule but a layout, at a head size within the bounds.
template <int kLowestHeadDim, int kHighestHeadDim, typename Body>
void with_general_variant(const ForwardParams& params, Body body) {
  if constexpr (kLowestHeadDim < kHighestHeadDim) {
    if (params.padded_head_dim() > kLowestHeadDim) {
      return with_general_variant<2 * kLowestHeadDim, kHighestHeadDim>(params, body);
    }
  }
  with_16_bit_type(params.type, [&]<typename T>() {
    with_flag(params.dropout.seed != nullptr, [&]<bool kDropout>() {
      with_flag(params.channels_first, [&]<bool kChannelsFirst>() {
        body.template operator()<Variant<T, kLowestHeadDim, kDropout, ScoreKind::kModified, kChannelsFirst>>();
      });
    });
  });
}

/// Calls `body<Variant>()` with the leanest variant that the call allows. The wider the head, the less the rules cost
/// beside the GEMMs, so rare combinations are left to the general variant.
template <typename Body>
void with_variant(const ForwardParams& params, Body body) {
  with_general_variant<64, kMaxHeadDim>(params, [&]<typename V>() {
    const auto run = [&]<ScoreKind kKind>() {
      body.template operator()<Variant<typename V::Element, V::kHeadDim, V::kDropout, kKind, V::kChannelsFirst>>();
    };
    constexpr bool kIsCommon = !V::kChannelsFirst && V::kHeadDim <= kMaxNarrowHeadDim;
    if constexpr (kIsCommon) {
      if (!params.layout.is_dense()) return run.template operator()<ScoreKind::kGathered>();
    }
    if constexpr (has_biased_variant(V::kHeadDim, V::kChannelsFirst)) {
      if (params.scores.has_bias_alone()) return run.template operator()<ScoreKind::kBiased>();
    }
    if constexpr (kIsCommon && V::kHeadDim <= 128 && !V::kDropout) {
      if (params.scores.has_alibi_alone()) return run.template operator()<ScoreKind::kSloped>();
      // Head sizes such as 40, 80 and 96 leave the last quarter of the tile out of their GEMMs.
      constexpr int kUsed = V::kHeadDim / 4 * 3;
      if (!params.scores.modifies_scores() && params.widest_head_dim() <= kUsed) {
        return body
            .template operator()<Variant<typename V::Element, V::kHeadDim, false, ScoreKind::kPlain, false, kUsed>>();
      }
    }
    if constexpr (kIsCommon || (V::kHeadDim <= 128 && !V::kDropout)) {
      if (!params.scores.modifies_scores()) return run.template operator()<ScoreKind::kPlain>();
    }
    run.template operator()<ScoreKind::kModified>();
  });
}

template <typename Body>
void with_latent_variant(const ForwardParams& params, Body body) {
  with_16_bit_type(params.type, [&]<typename T>() {
    body.template
    operator()<Variant<T, kLatentHeadDim, false, ScoreKind::kPlain, false, kLatentHeadDim, kLatentValueDim>>();
  });
}

}  // namespace heddle::cuda::attention
