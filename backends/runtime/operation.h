#pragma once

// What a fused operation is made of. autograd/support/fused_operation.h turns such a struct into two operators and an
// autograd node.
//
//   struct Example : GpuOperation<Example> {
//     struct Inputs;    // the tensors that can have a gradient; it also holds those gradients
//     struct Settings;  // numbers, flags, and tensors that have none
//     struct Outputs;   // what forward returns or saves; it also holds the incoming gradients
//     struct Call : Inputs, Settings {};
//
//     static Outputs compose(const Call&);        // the same computation in differentiable ATen
//     static Outputs empty_outputs(const Call&);  // reads sizes as symbols, and no data or device
//     static bool suits_kernels(const Call&);
//     static void forward_cuda(const Call&, const Outputs&);
//     static void backward_cuda(const Call&, const Outputs&, const Outputs& incoming, const Inputs& gradients);
//   };
//
// The three structs list their members with HEDDLE_FIELDS. A tensor that is off, unread or unwanted is undefined.

#include <heddle/backends/runtime/kernels.h>
#include <heddle/core/support/fields.h>
#include <heddle/core/support/tensors.h>

namespace heddle::backends {

/// The defaults that an operation may hide with functions of its own.
struct Operation {
  /// Only so many leading outputs can get a gradient. It saves arguments, of which an operator has at most 64.
  static constexpr size_t kVisibleOutputs = 64;

  /// Drops or replaces the tensors whose values backward does not read, so that autograd does not keep them alive.
  static void forget_unread(auto& /*inputs*/, auto& /*outputs*/) {}

  /// Allocates a gradient for each of the `wanted` inputs.
  template <typename Inputs>
  static Inputs empty_gradients(Inputs wanted, const auto& /*incoming*/) {
    for_each_field(wanted, [](at::Tensor& input) { input = empty_contiguous(input); });
    return wanted;
  }
};

/// An operation may also have `Inputs compose_backward(const Call&, const Outputs&, const Outputs& incoming, const
/// Inputs& wanted)`, its backward pass in differentiable ATen. Second derivatives then go through that in place of
/// `compose`, and its two passes can serve inside another operation on every device.
template <typename Op>
concept HasComposedBackward = requires { Op::compose_backward; };

/// An operation that has kernels for the GPU. Its composition serves the CPU and float64.
template <typename Op>
struct GpuOperation : Operation {
  /// Whether `forward` and `backward` take the call. Otherwise autograd differentiates `compose`.
  static bool is_fused(const auto& call) { return HasComposedBackward<Op> || (kWithCuda && Op::suits_kernels(call)); }

  static void forward(const auto& call, const auto& outputs) {
    if constexpr (kWithCuda) {
      if (Op::suits_kernels(call)) return Op::forward_cuda(call, outputs);
    }
    copy_fields(Op::compose(call), outputs);
  }

  static void backward(const auto& call, const auto& outputs, const auto& incoming, const auto& gradients) {
    if constexpr (kWithCuda) {
      if (Op::suits_kernels(call)) return Op::backward_cuda(call, outputs, incoming, gradients);
    }
    if constexpr (HasComposedBackward<Op>) {
      copy_fields(Op::compose_backward(call, outputs, incoming, gradients), gradients);
    }
  }

 private:
  friend Op;
  GpuOperation() = default;

  template <typename Tensors>
  static void copy_fields(const Tensors& results, const Tensors& targets) {
    std::vector<at::Tensor> sources;
    for_each_field(results, [&](const at::Tensor& result) { sources.push_back(result); });
    auto source = sources.begin();
    for_each_field(targets, [&](const at::Tensor& target) {
      if (target.defined() && source->defined()) target.copy_(*source);
      ++source;
    });
  }
};

}  // namespace heddle::backends
