#include <ATen/TensorOperators.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/isclose.h>
#include <ATen/ops/zeros.h>
#include <heddle/training/gradcheck.h>
#include <heddle/training/support/random_state.h>
#include <torch/csrc/autograd/autograd.h>

namespace heddle {
namespace {

using Tensors = std::vector<at::Tensor>;

bool is_checked(const at::Tensor& input) { return input.defined() && input.requires_grad(); }

class Checker {
 public:
  Checker(const TensorFunction& function, Tensors inputs) : function_(function), inputs_(std::move(inputs)) {
    states_.emplace_back(at::kCPU, training::random_state(at::kCPU));
    for (at::Tensor& input : inputs_) {
      if (input.defined() && !input.is_cpu()) {
        states_.emplace_back(input.device(), training::random_state(input.device()));
      }
      if (is_checked(input)) input = input.detach().clone(at::MemoryFormat::Contiguous).requires_grad_();
    }
    for (const at::Tensor& output : evaluate()) {
      if (output.defined() && output.is_floating_point()) outputs_.push_back(output);
      const int64_t entries = output.defined() && output.is_floating_point() ? output.numel() : 0;
      for (int64_t entry = 0; entry < entries; ++entry) columns_.emplace_back(output_count_, entry);
      ++output_count_;
    }
  }

  /// For each input, [input entries, output entries].
  [[nodiscard]] Tensors analytical() const {
    Tensors checked;
    std::ranges::copy_if(inputs_, std::back_inserter(checked), is_checked);
    Tensors jacobians;
    for (const at::Tensor& input : checked) jacobians.push_back(empty_jacobian(input));
    int64_t column = 0;
    for (const at::Tensor& output : outputs_) {
      for (int64_t entry = 0; entry < output.numel(); ++entry, ++column) {
        if (!output.requires_grad()) continue;
        const at::Tensor seed = output.new_zeros(output.sizes());
        seed.view(-1)[entry].fill_(1);
        const Tensors gradients = torch::autograd::grad({output}, checked, {seed}, /*retain_graph=*/true,
                                                        /*create_graph=*/false, /*allow_unused=*/true);
        for (size_t i = 0; i < checked.size(); ++i) {
          if (gradients[i].defined()) jacobians[i].select(1, column).copy_(gradients[i].flatten());
        }
      }
    }
    return jacobians;
  }

  [[nodiscard]] at::Tensor numerical(size_t input, double step) const {
    at::Tensor jacobian = empty_jacobian(inputs_[input]);
    const at::Tensor entries = inputs_[input].detach().view(-1);
    for (int64_t entry = 0; entry < entries.numel(); ++entry) {
      const auto center = entries[entry].item<double>();
      const auto outputs_at = [&](double value) {
        entries[entry].fill_(value);
        Tensors flat{at::zeros({0}, at::kDouble)};
        for (const at::Tensor& output : evaluate()) {
          if (output.defined() && output.is_floating_point()) {
            flat.push_back(output.detach().flatten().to(at::kCPU, at::kDouble));
          }
        }
        return at::cat(flat);
      };
      const at::Tensor above = outputs_at(center + step);
      const at::Tensor below = outputs_at(center - step);
      entries[entry].fill_(center);
      // An output that stays at -inf has not changed.
      jacobian[entry].copy_(((above - below) / (2 * step)).masked_fill_(above == below, 0));
    }
    return jacobian;
  }

  /// Which output a column of the Jacobian belongs to, and which entry of it.
  [[nodiscard]] std::pair<size_t, int64_t> place(int64_t column) const { return columns_.at(column); }

 private:
  [[nodiscard]] Tensors evaluate() const {
    for (const auto& [device, state] : states_) training::set_random_state(device, state);
    return function_(inputs_);
  }

  [[nodiscard]] at::Tensor empty_jacobian(const at::Tensor& input) const {
    return at::zeros({input.numel(), static_cast<int64_t>(columns_.size())}, at::kDouble);
  }

  const TensorFunction& function_;
  Tensors inputs_;
  std::vector<std::pair<at::Device, at::Tensor>> states_;
  Tensors outputs_;  ///< those that are floats
  std::vector<std::pair<size_t, int64_t>> columns_;
  size_t output_count_ = 0;
};

}  // namespace

GradcheckResult gradcheck(const TensorFunction& function, const std::vector<at::Tensor>& inputs,
                          const GradcheckOptions& options) {
  TORCH_CHECK_VALUE(std::ranges::any_of(inputs, is_checked), "gradcheck: no input requires a gradient");
  TORCH_CHECK_VALUE(options.eps() > 0, "gradcheck: eps must be positive, but is ", options.eps());
  for (size_t i = 0; i < inputs.size(); ++i) {
    TORCH_CHECK_VALUE(!is_checked(inputs[i]) || inputs[i].scalar_type() == at::kDouble, "gradcheck: input ", i,
                      " must be float64, but is ", inputs[i].scalar_type());
  }
  const at::AutoGradMode with_gradients(true);
  const Checker checker(function, inputs);
  const Tensors jacobians = checker.analytical();
  for (size_t i = 0, next = 0; i < inputs.size(); ++i) {
    if (!is_checked(inputs[i])) continue;
    const at::Tensor& analytical = jacobians[next++];
    const at::Tensor numerical = checker.numerical(i, options.eps());
    const at::Tensor wrong = (~at::isclose(analytical, numerical, options.rtol(), options.atol())).nonzero();
    if (wrong.size(0) == 0) continue;
    const auto row = wrong[0][0].item<int64_t>();
    const auto column = wrong[0][1].item<int64_t>();
    const auto [output, entry] = checker.place(column);
    return {false,
            c10::str("the derivative of output ", output, " (entry ", entry, ") by input ", i, " (entry ", row, ") is ",
                     analytical[row][column].item<double>(), " by autograd and ", numerical[row][column].item<double>(),
                     " by finite differences; ", wrong.size(0), " of this input's derivatives differ")};
  }
  return {};
}

}  // namespace heddle
