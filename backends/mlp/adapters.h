#pragma once

// The passes of a gated MLP with LoRA on all three projections, on a GPU. The activation's kernels take every thin GEMM
// that touches a tensor of the hidden width, which is two thirds of LoRA's cost in a block.

#include <heddle/backends/mlp/mlp.h>

namespace heddle::backends::mlp {

/// Whether the kernels take a call whose first layer's B is block-diagonal: the gate's, and the up projection's. The
/// caller then sets that layer's `defers_update`, which chooses these passes.
bool fuses_adapters(const Mlp::Call& call);

void forward_with_adapters_cuda(const Mlp::Call& call, const Mlp::Outputs& outputs);
void backward_with_adapters_cuda(const Mlp::Call& call, const Mlp::Outputs& outputs, const at::Tensor& gradient,
                                 const Mlp::Inputs& gradients);

}  // namespace heddle::backends::mlp
