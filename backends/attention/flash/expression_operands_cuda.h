#pragma once

#include <heddle/backends/attention/flash/expression_kernels.h>
#include <heddle/cuda/attention/params.h>

namespace heddle::backends::flash {

/// Puts a call's expressions into the parameters of one pass, and keeps their scratch space alive until the
/// launch.
class ExpressionOperands {
 public:
  /// Also launches the prepass of a `keep`, if that has not run. A backward pass gives `grad_tables` if that is
  /// wanted.
  ExpressionOperands(const AttentionCall& call, cuda::attention::ForwardParams& params, at::Tensor grad_tables = {});

  [[nodiscard]] const at::Tensor& keep_summary() const { return keep_summary_; }

  /// Completes `grad_tables`. It must follow the launch.
  void finish() const;

 private:
  at::Tensor reals_;
  at::Tensor integers_;
  at::Tensor keep_summary_;
  at::Tensor grad_tables_;
  at::Tensor exact_sums_;
};

}  // namespace heddle::backends::flash
