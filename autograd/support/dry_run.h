#pragma once

// In a dry run (training/dry_run.h), a fused operation allocates what it would, and computes nothing.

#include <ATen/ops/empty.h>
#include <heddle/backends/runtime/operation.h>

#include <algorithm>
#include <optional>

namespace heddle::autograd {

/// The kind of device that the CPU stands in for in this thread's dry run. It is empty outside one.
std::optional<c10::DeviceType>& dry_run_device();

inline bool is_dry_run() { return dry_run_device().has_value(); }
inline bool is_dry_run_for_gpu() { return dry_run_device() == at::kCUDA; }

/// Allocates and frees the temporaries of an operation's pass. `incoming` is empty in the forward pass.
template <typename Op>
void touch_workspace(const typename Op::Call& call, const std::optional<typename Op::Outputs>& incoming) {
  int64_t bytes = 0;
  if constexpr (backends::HasWorkspace<Op>) {
    bytes = Op::workspace_bytes(call, incoming.has_value());
  } else if (incoming) {
    backends::for_each_tensor(*incoming, [&](const at::Tensor& gradient) {
      if (gradient.defined()) bytes = std::max(bytes, gradient.numel() * int64_t{sizeof(float)});
    });
  }
  at::empty({bytes}, at::kByte);
}

/// Runs an operation's forward pass on new outputs.
template <typename Op>
Op::Outputs run_forward(const typename Op::Call& call) {
  typename Op::Outputs outputs = Op::empty_outputs(call);
  is_dry_run() ? touch_workspace<Op>(call, std::nullopt) : Op::forward(call, outputs);
  return outputs;
}

}  // namespace heddle::autograd
