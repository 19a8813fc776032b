#pragma once

// Three variants have mma.sync kernels: the plain one, and two that take dropout as a run-time branch.

#include <heddle/cuda/attention/common/scores.cuh>
#include <heddle/cuda/attention/common/variant.cuh>

namespace heddle::cuda::attention::sm80 {

template <typename T, int kHeadDim, ScoreKind kKind>
using VariantOf = Variant<T, kHeadDim, kKind != ScoreKind::kPlain, kKind, false>;

/// The blocks of an SM hide each other's loads.
inline constexpr int kBlocksPerSm = 2;

/// Calls `body<Variant>()`. A kernel that is rarely needed goes without `kHasPlain`.
template <bool kHasPlain = true, int kHeadDim = 64, typename Body>
void with_variant(const ForwardParams& params, Body body) {
  if constexpr (kHeadDim < kMaxNarrowHeadDim) {
    if (params.padded_head_dim() > kHeadDim) return with_variant<kHasPlain, 2 * kHeadDim>(params, body);
  }
  with_float_type(params.type, [&]<typename T>() {
    if (!params.layout.is_dense()) return body.template operator()<VariantOf<T, kHeadDim, ScoreKind::kGathered>>();
    // Beside float32's GEMMs, and those of wide heads, the rules cost little.
    if constexpr (kHasPlain && sizeof(T) == 2 && kHeadDim <= 128) {
      if (!params.scores.modifies_scores() && params.dropout.seed == nullptr) {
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
