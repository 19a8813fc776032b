#pragma once

// The compile-time choices of an attention kernel. Everything else is a run-time branch that whole tiles take together.

#include <heddle/cuda/attention/params.h>
#include <heddle/cuda/launch.cuh>

namespace heddle::cuda::attention {

template <typename T, int kHeadDimension, bool kHasDropout, bool kModifies>
struct Variant {
  using Element = T;
  static constexpr int kHeadDim = kHeadDimension;
  static constexpr bool kDropout = kHasDropout;
  static constexpr bool kModifiesScores = kModifies;  ///< see ScoreRules::modifies_scores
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

/// Calls `body<Variant>()`.
template <typename Body>
void with_variant(const ForwardParams& params, Body body) {
  with_type_and_head_dim(params, [&]<typename T, int kHeadDim>() {
    with_flag(params.dropout.seed != nullptr, [&]<bool kDropout>() {
      with_flag(params.scores.modifies_scores(),
                [&]<bool kModifies>() { body.template operator()<Variant<T, kHeadDim, kDropout, kModifies>>(); });
    });
  });
}

}  // namespace heddle::cuda::attention
