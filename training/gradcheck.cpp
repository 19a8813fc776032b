#include <ATen/TensorOperators.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/isclose.h>
#include <ATen/ops/zeros.h>
#include <c10/util/ScopeExit.h>
#include <heddle/training/gradcheck.h>
#include <heddle/training/support/random_state.h>
#include <torch/csrc/autograd/autograd.h>

namespace heddle {
namespace {

using Tensors = std::vector<at::Tensor>;

bool is_checked(const at::Tensor& input) { return input.defined() && input.requires_grad(); }

/// Returns a view of one entry, counted in row-major order. Autograd does not record writes through it.
at::Tensor entry_of(const at::Tensor& tensor, int64_t number) {
  at::Tensor entry = tensor.variable_data();
  while (entry.dim() > 0) {
    const int64_t size = entry.size(-1);
    entry = entry.select(-1, number % size);
    number /= size;
  }
  return entry;
}

/// Each checked input exists twice. The function's argument is a copy, so that inputs which share memory vary apart.
/// The original varies with its copy, for a function that holds it, and their gradients add up.
class Checker {
 public:
  Checker(const TensorFunction& function, const Tensors& inputs) : function_(function), arguments_(inputs) {
    std::ranges::copy_if(inputs, std::back_inserter(originals_), is_checked);
    states_.emplace_back(at::kCPU, training::random_state(at::kCPU));
    for (at::Tensor& argument : arguments_) {
      if (!argument.defined()) continue;
      if (!argument.is_cpu()) states_.emplace_back(argument.device(), training::random_state(argument.device()));
      if (is_checked(argument)) {
        argument = argument.detach().clone(at::MemoryFormat::Contiguous).requires_grad_();
        copies_.push_back(argument);
      } else if (std::ranges::any_of(originals_, std::bind_front(&at::Tensor::is_alias_of, argument))) {
        argument = argument.clone();
      }
    }
    for (const at::Tensor& output : evaluate()) {
      if (output.defined() && output.is_floating_point()) outputs_.push_back(output);
      const int64_t entries = output.defined() && output.is_floating_point() ? output.numel() : 0;
      for (int64_t entry = 0; entry < entries; ++entry) columns_.emplace_back(output_count_, entry);
      ++output_count_;
    }
  }

  /// Returns the Jacobian [input entries, output entries] of each checked input.
  [[nodiscard]] Tensors analytical() const {
    Tensors jacobians;
    for (const at::Tensor& copy : copies_) jacobians.push_back(empty_jacobian(copy));
    int64_t column = 0;
    for (const at::Tensor& output : outputs_) {
      for (int64_t entry = 0; entry < output.numel(); ++entry, ++column) {
        const Tensors gradients = gradients_of(output, entry);
        for (size_t i = 0; i < gradients.size(); ++i) {
          if (gradients[i].defined())
            jacobians[i % copies_.size()].select(1, column).add_(gradients[i].flatten().cpu());
        }
      }
    }
    return jacobians;
  }

  /// Whether autograd finds a path from some output to some input.
  [[nodiscard]] bool has_path() const {
    return std::ranges::any_of(outputs_, [&](const at::Tensor& output) {
      return output.numel() == 0 || std::ranges::any_of(gradients_of(output, 0), &at::Tensor::defined);
    });
  }

  /// Returns the Jacobian of the checked input of this number.
  [[nodiscard]] at::Tensor numerical(size_t input, double step) const {
    at::Tensor jacobian = empty_jacobian(copies_[input]);
    for (int64_t entry = 0; entry < jacobian.size(0); ++entry) {
      const std::array places{entry_of(copies_[input], entry), entry_of(originals_[input], entry)};
      const auto center = places[0].item<double>();
      const auto set = [&](double value) {
        for (const at::Tensor& place : places) place.fill_(value);
      };
      const auto restore = c10::make_scope_exit([&] { set(center); });
      const auto outputs_at = [&](double value) {
        set(value);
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
    return function_(arguments_);
  }

  /// Returns the gradients of one entry of an output: those of the copies, and then those of the originals.
  [[nodiscard]] Tensors gradients_of(const at::Tensor& output, int64_t entry) const {
    if (!output.requires_grad()) return {};
    Tensors leaves = copies_;
    leaves.insert(leaves.end(), originals_.begin(), originals_.end());
    const at::Tensor seed = output.new_zeros(output.sizes());
    seed.view(-1)[entry].fill_(1);
    return torch::autograd::grad({output}, leaves, {seed}, /*retain_graph=*/true, /*create_graph=*/false,
                                 /*allow_unused=*/true);
  }

  [[nodiscard]] at::Tensor empty_jacobian(const at::Tensor& input) const {
    return at::zeros({input.numel(), static_cast<int64_t>(columns_.size())}, at::kDouble);
  }

  const TensorFunction& function_;
  Tensors arguments_;
  Tensors originals_;  ///< the inputs that are checked
  Tensors copies_;     ///< the arguments that stand for `originals_`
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
    const at::Tensor& analytical = jacobians[next];
    const at::Tensor numerical = checker.numerical(next++, options.eps());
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
  if (!checker.has_path()) return {false, "no float output depends on any input, so there is no derivative to check"};
  return {};
}

}  // namespace heddle
