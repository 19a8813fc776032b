#pragma once

// Runs a backend's forward and backward pair for a Function, and keeps between the two what they need.

#include <heddle/autograd/support/function.h>
#include <heddle/backends/attention/backend.h>

namespace heddle::autograd {

struct AttentionPass {
  const backends::Backend* backend = nullptr;
  AttentionCall call;
  AttentionResult result;

  /// Picks the backend, or throws, and adds what it needs to the call: a dropout seed and the pre-pass's findings.
  static AttentionPass plan(std::string_view function, AttentionCall call, std::string_view backend_names);

  /// Fills `output` and the rest of `result`.
  void forward(const at::Tensor& output);
  void backward(AttentionGradients gradients) const;

  /// Saves the pass after `tensors`, which come back at the front of the context's saved variables.
  void save(Context& context, Tensors tensors) const;
  static AttentionPass restore(const Backward& state);
};

}  // namespace heddle::autograd
