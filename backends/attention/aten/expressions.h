#pragma once

// Evaluates a call's `score` and `keep` in differentiable ATen. Each node is a tensor of the axes that it depends on.

#include <heddle/core/attention/call.h>
#include <heddle/core/expression/program.h>

namespace heddle::backends {

class ExpressionValues {
 public:
  /// Int64 tensors that broadcast to the scores: b, h, i, j, query_length and key_length.
  using Coordinates = std::array<at::Tensor, 6>;

  struct Gradients {
    at::Tensor scores;
    /// What to add to the gradient of the call's `tables`, and where.
    std::vector<std::pair<at::Tensor, at::Tensor>> places_and_values;
  };

  ExpressionValues(const AttentionCall& call, Coordinates coordinates);

  /// Returns an undefined tensor without a `keep`.
  at::Tensor hidden();
  /// Returns the scores themselves without a `score`, and otherwise a new tensor of their shape. Call it once.
  at::Tensor replace(const at::Tensor& scores);
  /// Takes the gradient of what `replace` has returned. The scores that it was given must be unchanged.
  Gradients differentiate(const at::Tensor& gradient, bool needs_tables);

 private:
  /// Where one of the caller's tensors lies in the call's `tables` or `integer_tables`.
  struct Table {
    c10::SymInt offset;
    std::vector<c10::SymInt> sizes;
  };

  at::Tensor value_of(expression::NodeId result);
  [[nodiscard]] at::Tensor compute(const expression::Node& node) const;
  [[nodiscard]] at::Tensor places_of(const expression::Node& load) const;

  at::TensorOptions reals_;
  at::Tensor real_tables_;
  at::Tensor integer_tables_;
  std::vector<Table> tables_;
  Coordinates coordinates_;
  expression::Program program_;
  at::Tensor scores_;
  at::Tensor gradient_;
  std::vector<at::Tensor> values_;
};

}  // namespace heddle::backends
