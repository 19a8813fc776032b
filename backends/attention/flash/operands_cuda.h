#pragma once

// Turns a call into the parameters that the fused kernels take.

#include <heddle/backends/attention/flash/expression_operands_cuda.h>
#include <heddle/backends/attention/flash/tensors_cuda.h>
#include <heddle/cuda/attention/params.h>

namespace heddle::backends::flash {

cuda::attention::Layout layout_of(const at::Tensor& blocks, int64_t block_size, const at::Tensor& lists);

/// Holds what both passes read, and keeps the copies alive until the launch.
struct Operands {
  Arrangement arrangement;
  at::Tensor query;
  at::Tensor key;
  at::Tensor value;
  at::Tensor bias;
  c10::DataPtr work_counter;
  cuda::attention::ForwardParams params;
  ExpressionOperands expressions;

  Operands(Mainloop mainloop, const AttentionCall& call, const AttentionResult& result,
           const at::Tensor& grad_tables = {});
};

}  // namespace heddle::backends::flash
