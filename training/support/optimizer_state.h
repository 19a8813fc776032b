#pragma once

// An optimizer's state as the tensors of a checkpoint. LibTorch's element-wise optimizers have a few named tensors for
// each parameter, which survive a change in the parameters' order or in the number of ranks. Any other optimizer is
// one archive, which its own `save` writes.

#include <heddle/training/safetensors.h>
#include <torch/optim/optimizer.h>

#include <memory>
#include <optional>

namespace heddle::training {

/// The name of the step count in a parameter's state. Every other tensor there has the parameter's shape.
inline constexpr const char* kStepCount = "step";

/// How one kind of optimizer's state for a parameter turns into named tensors, and back.
struct StateFormat {
  std::string optimizer;  ///< the name of LibTorch's class, such as "SGD"
  std::function<TensorMap(torch::optim::OptimizerParamState&)> to_tensors;
  std::function<std::unique_ptr<torch::optim::OptimizerParamState>(const TensorMap&)> from_tensors;
};

/// Returns the format of the optimizer's class or of a base class, if one of them has a format.
std::optional<StateFormat> inherited_format_of(const torch::optim::Optimizer& optimizer);

/// Returns nothing for an optimizer that needs an archive. A caller's subclass does, since it may have more state.
std::optional<StateFormat> state_format_of(const torch::optim::Optimizer& optimizer);

/// Returns the bytes that `optimizer.save` writes. Throws c10::ValueError if it has a state, and writes nothing.
at::Tensor archive_of(const torch::optim::Optimizer& optimizer);

/// Gives such bytes to `optimizer.load`, with their tensors on its parameters' device. Its groups' options stay.
void load_archive(torch::optim::Optimizer& optimizer, const at::Tensor& bytes);

}  // namespace heddle::training
