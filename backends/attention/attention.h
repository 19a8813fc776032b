#pragma once

#include <heddle/backends/attention/backend.h>
#include <heddle/backends/runtime/operation.h>

namespace heddle::backends {

/// Attention on the backend that the call names. It adds what is the same for all backends: calls without scores, the
/// log-sum-exp, and the gradients of sinks and of a mask that is constant along the keys.
struct Attention : Operation {
  using Inputs = AttentionInputs;
  using Settings = AttentionSettings;
  using Outputs = AttentionResult;
  using Call = AttentionCall;

  static bool is_fused(const Settings& settings) { return backend_named(settings.backend).compose == nullptr; }
  /// Runs the backend's own composition, or else that of `reference`.
  static Outputs compose(const Call& call);

  static Outputs empty_outputs(const Call& call);
  /// Allocates the other outputs beside a given `output`, for [B, H, Sq] `rows` of so many `keys`.
  static Outputs empty_outputs(const Settings& settings, const at::Tensor& output, c10::SymIntArrayRef rows,
                               const c10::SymInt& keys);
  static Inputs empty_gradients(const Inputs& wanted, const Outputs& incoming);

  static void forward(const Call& call, const Outputs& outputs);
  static void backward(const Call& call, const Outputs& outputs, const Outputs& incoming, const Inputs& gradients);
};

}  // namespace heddle::backends
