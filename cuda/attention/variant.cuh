#pragma once

// The compile-time choices of an attention kernel. Everything else is a run-time branch that whole tiles take together.

#include <heddle/cuda/attention/params.h>
#include <heddle/cuda/launch.cuh>

namespace heddle::cuda::attention {

enum class ScoreKind : uint8_t {
  kPlain,
  kModified,  ///< see ScoreRules::modifies_scores
  kGathered,  ///< tiles come from a layout's lists
};

template <typename T, int kHeadDimension, bool kHasDropout, ScoreKind kKind>
struct Variant {
  using Element = T;
  static constexpr int kHeadDim = kHeadDimension;
  static constexpr bool kDropout = kHasDropout;
  static constexpr bool kModifiesScores = kKind == ScoreKind::kModified;
  static constexpr bool kGathers = kKind == ScoreKind::kGathered;
  /// Leaves the most registers for large tiles.
  static constexpr bool kIsPlain = kKind == ScoreKind::kPlain && !kDropout;
};

/// Calls `body<T, kHeadDim>()`.
template <typename Body>
void with_type_and_head_dim(const ForwardParams& params, Body body) {
  with_16_bit_type(params.type, [&]<typename T>() {
    switch (params.padded_head_dim()) {
      case 64:
        return body.template operator()<T, 64>();
      case 128:
        return body.template operator()<T, 128>();
      default:
        return body.template operator()<T, kMaxHeadDim>();
    }
  });
}

/// Calls `body<Variant>()`, for the given kind of scores.
template <ScoreKind kKind, typename Body>
void with_variant(const ForwardParams& params, Body body) {
  with_type_and_head_dim(params, [&]<typename T, int kHeadDim>() {
    with_flag(params.dropout.seed != nullptr,
              [&]<bool kDropout>() { body.template operator()<Variant<T, kHeadDim, kDropout, kKind>>(); });
  });
}

/// Likewise, for the kind that the call needs.
template <typename Body>
void with_variant(const ForwardParams& params, Body body) {
  if (!params.layout.is_dense()) return with_variant<ScoreKind::kGathered>(params, body);
  if (params.scores.modifies_scores()) return with_variant<ScoreKind::kModified>(params, body);
  with_variant<ScoreKind::kPlain>(params, body);
}

}  // namespace heddle::cuda::attention
