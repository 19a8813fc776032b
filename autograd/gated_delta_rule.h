#pragma once

#include <ATen/core/Tensor.h>
#include <heddle/core/api.h>
#include <torch/arg.h>

#include <optional>
#include <tuple>

namespace heddle {

struct GatedDeltaRuleOptions {
  /// Multiplies the queries. The default is 1/√Dk.
  TORCH_ARG(std::optional<double>, scale);
  /// Whether each query and key is divided by `sqrt(sum of squares + 1e-6)` first.
  TORCH_ARG(bool, normalize) = true;
  /// Each sequence's state before its first token, [sequences, Hv, Dk, Dv]. The default is zeros.
  TORCH_ARG(at::Tensor, initial_state);
  /// The cumulative lengths of packed sequences, as in `packed_attention`. B must then be 1.
  TORCH_ARG(at::Tensor, cu_seqlens);
};

/// Linear attention by the gated delta rule (Yang et al., 2025). For each token in turn, a head's state S, [Dk, Dv], is
/// multiplied by `exp(log_decay)` and then `beta kᵀ (v - k S)` is added to it. The token's output is `q S`.
///
/// `query` and `key` are [B, Hk, S, Dk], `value` is [B, Hv, S, Dv] with Hk dividing Hv, and `log_decay` and `beta` are
/// [B, Hv, S] of any float type. Returns the output, shaped as `value`, and each sequence's last state, in at least
/// float32. Autocast casts `query`, `key` and `value`. A call that is wrong throws c10::ValueError.
HEDDLE_API std::tuple<at::Tensor, at::Tensor> gated_delta_rule(const at::Tensor& query, const at::Tensor& key,
                                                               const at::Tensor& value, const at::Tensor& log_decay,
                                                               const at::Tensor& beta,
                                                               const GatedDeltaRuleOptions& options = {});

}  // namespace heddle
