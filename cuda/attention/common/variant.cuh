#pragma once

// A Variant holds the compile-time choices of an attention kernel. Everything else is a run-time branch that whole
// tiles take together.

#include <heddle/cuda/attention/params.h>
#include <heddle/cuda/runtime/dispatch.cuh>

namespace heddle::cuda::attention {

enum class ScoreKind : uint8_t {
  kPlain,
  kSloped,    ///< The scores have ALiBi alone, which takes no more registers.
  kBiased,    ///< The scores have a float mask alone.
  kModified,  ///< The scores need more than a scale; see ScoreRules::modifies_scores.
  kGathered,  ///< Tiles are gathered from a layout's block lists.
};

template <typename T, int kHeadDimension, bool kHasDropout, ScoreKind kKind, bool kHasChannelsFirst,
          int kChannels = kHeadDimension, int kValueDimension = kHeadDimension>
struct Variant {
  using Element = T;
  static constexpr int kHeadDim = kHeadDimension;
  static constexpr int kUsedChannels = kChannels;  ///< The others are zeros, which GEMMs may leave out.
  static constexpr int kValueDim = kValueDimension;
  static constexpr int kUsedValueChannels = smaller(kChannels, kValueDim);
  static constexpr bool kDropout = kHasDropout;
  static constexpr bool kChannelsFirst = kHasChannelsFirst;
  static constexpr bool kHasBiasAlone = kKind == ScoreKind::kBiased;
  static constexpr bool kModifiesScores = kKind == ScoreKind::kModified || kHasBiasAlone;
  static constexpr bool kIsSloped = kKind == ScoreKind::kSloped;
  static constexpr bool kGathers = kKind == ScoreKind::kGathered;
  /// The plain variant leaves the most registers for large tiles.
  static constexpr bool kIsPlain = !kModifiesScores && !kGathers && !kDropout;
};

}  // namespace heddle::cuda::attention
