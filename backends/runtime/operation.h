#pragma once

// What a fused operation is made of. autograd/support/fused_operation.h turns such a struct into two operators and an
// autograd node.
//
//   struct Example : GpuOperation<Example> {
//     struct Inputs;    // the tensors that can have a gradient, and linear layers; it also holds the gradients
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
//
// An operation whose GEMMs can add a weight's gradient to the sum of earlier micro-batches has two more things:
// `accumulated(Inputs&)` returns pointers to those weights, and `backward` ends with `const Inputs& addends = {}`.
// Where an addend is defined, it is the gradient's own tensor, and is added to instead of overwritten.
//
// An operation that hands its first output's gradient straight to a linear layer has `gradient_needs(const Call&)`, so
// that the kernel which computes that gradient can write it in FP8 (see linear/float8_gradient.h).
//
// An operation with large temporaries has `int64_t workspace_bytes(const Call&, bool is_backward)`, the most that a
// pass holds at once on a GPU. A dry run otherwise assumes a float32 copy of the largest incoming gradient.

#include <heddle/backends/runtime/kernels.h>
#include <heddle/core/support/fields.h>
#include <heddle/core/support/tensors.h>

#include <array>

namespace heddle::backends {

/// Calls `visit(tensor)` for each of a struct's tensors, and passes over its other members.
template <HasFields Struct, typename Visit>
void for_each_tensor(Struct& value, Visit visit) {
  for_each_field(value, [&]<typename Member>(Member& member) {
    if constexpr (std::is_same_v<std::remove_const_t<Member>, at::Tensor>) visit(member);
  });
}

/// The Settings of an operation that has none.
struct NoSettings {
  static constexpr std::string_view kFieldNames{};
  static std::tuple<> fields_of(auto& /*self*/) { return {}; }
};

/// The defaults that an operation may hide with functions of its own.
struct Operation {
  /// Drops or replaces the tensors whose values backward does not read, so that autograd does not save them.
  static void forget_unread(auto& /*inputs*/, auto& /*outputs*/) {}

  /// Allocates a gradient for each of the `wanted` inputs.
  template <typename Inputs>
  static Inputs empty_gradients(Inputs wanted, const auto& /*incoming*/) {
    for_each_tensor(wanted, [](at::Tensor& input) { input = empty_contiguous(input); });
    return wanted;
  }
};

/// An operation may also have `Inputs compose_backward(const Call&, const Outputs&, const Outputs& incoming, const
/// Inputs& wanted)`, its backward pass in differentiable ATen. Second derivatives then go through that in place of
/// `compose`, and its two passes can serve inside another operation on every device.
template <typename Op>
concept HasComposedBackward = requires { Op::compose_backward; };

template <typename Op>
concept AccumulatesGradients = requires { Op::accumulated; };

template <typename Op>
concept QuantizesGradient = requires { Op::gradient_needs; };

template <typename Op>
concept HasWorkspace = requires(const Op::Call& call) { Op::workspace_bytes(call, true); };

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
      if (target.defined() && source->defined() && !is_stand_in(target)) target.copy_(*source);
      ++source;
    });
  }
};

}  // namespace heddle::backends
