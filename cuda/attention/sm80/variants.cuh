#pragma once

// The variants that have mma.sync kernels: the plain one, and two that take dropout as a run-time branch.

#include <heddle/cuda/attention/scores.cuh>
#include <heddle/cuda/attention/variant.cuh>

namespace heddle::cuda::attention::sm80 {

template <typename T, int kHeadDim, ScoreKind kKind>
using VariantOf = Variant<T, kHeadDim, kKind != ScoreKind::kPlain, kKind, false>;

/// Tiny matrices are bound by latency. With heads this narrow, registers allow twice the blocks to hide it.
inline constexpr int kTinyHeadDim = 32;

template <int kHeadDim>
inline constexpr int kBlocksPerProcessor = kHeadDim == kTinyHeadDim ? 4 : 2;

/// Calls `body<Variant>()`. A kernel that is rarely needed goes without `kHasPlain`, and without tiny heads.
template <bool kHasPlain = true, int kHeadDim = 64, typename Body>
void with_variant(const ForwardParams& params, Body body) {
  if constexpr (kHeadDim < kMaxNarrowHeadDim) {
    if (params.padded_head_dim() > kHeadDim) return with_variant<kHasPlain, 2 * kHeadDim>(params, body);
  }
  with_float_type(params.type, [&]<typename T>() {
    if (!params.layout.is_dense()) return body.template operator()<VariantOf<T, kHeadDim, ScoreKind::kGathered>>();
    if constexpr (kHasPlain && sizeof(T) == 2 && kHeadDim == 64) {
      if (params.is_tiny() && params.widest_head_dim() <= kTinyHeadDim) {
        return body.template operator()<VariantOf<T, kTinyHeadDim, ScoreKind::kModified>>();
      }
    }
    // Beside float32's products, and those of wide heads, the rules cost little.
    if constexpr (kHasPlain && sizeof(T) == 2 && kHeadDim <= 128) {
      if (!params.scores.modifies_scores() && params.dropout.seed == nullptr && !params.is_tiny()) {
        return body.template operator()<VariantOf<T, kHeadDim, ScoreKind::kPlain>>();
      }
    }
    body.template operator()<VariantOf<T, kHeadDim, ScoreKind::kModified>>();
  });
}

template <typename V, int kColumns, bool kTransposed>
HEDDLE_DEVICE auto draw_if_dropping(const ForwardParams& params, const Place<kTransposed>& place) {
  dropout::Draws<V::kDropout, kColumns, kTransposed> draws;
  if (V::kDropout && params.dropout.seed != nullptr) {
    draws = draw_dropout<V, kColumns>(dropout_stream(params, place.sequence, place.head), params.dropout, place);
  }
  return draws;
}

}  // namespace heddle::cuda::attention::sm80
