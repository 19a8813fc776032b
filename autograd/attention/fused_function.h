#pragma once

// The autograd node behind the fused attention functions.

#include <heddle/autograd/attention/pass.h>
#include <heddle/autograd/fused_attention.h>

namespace heddle::autograd {

/// A checked call. Tensors that are off are undefined.
struct FusedCall {
  at::Tensor input;  ///< [B, S, E]; in the weight's type unless it is normalized first
  at::Tensor norm_weight;
  at::Tensor norm_bias;
  at::Tensor weight;
  at::Tensor bias;
  at::Tensor memory;  ///< [B, Sk, E]
  double epsilon = 0;
  AttentionPass attention;  ///< whose query, key and value are stand-ins with the right sizes
};

FusedAttentionOutputs run_fused(const FusedCall& call);

}  // namespace heddle::autograd
