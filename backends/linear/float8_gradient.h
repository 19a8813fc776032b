#pragma once

// A layer in FP8 quantizes its output's gradient, which an earlier autograd node has computed. That node's kernel can
// write FP8 at once, and so save a pass. The gradient's tensor carries the request to the kernel, and the result back
// to the layer. A kernel that ignores the request writes floats as usual.

#include <heddle/backends/gemm/float8.h>

namespace heddle::backends {

/// What a layer in FP8 reads of its output's gradient, besides the FP8 values.
struct GradientNeeds {
  bool floats = false;   ///< for LoRA
  bool row_sum = false;  ///< for a bias that trains
};

struct Float8Gradient : c10::BackendMeta {
  /// Puts the request on a new, contiguous bfloat16 tensor. Its floats may then stay unwritten, so
  /// nothing but the layer may read it.
  static void request(const at::Tensor& gradient, const GradientNeeds& needs);
  /// Returns null for an undefined tensor, and for one that carries no request.
  static Float8Gradient* of(const at::Tensor& gradient);

  /// Allocates the results, which the caller's kernel must then write. That kernel is the last to change the gradient.
  void accept(const at::Tensor& gradient, int64_t partial_rows = 0);
  [[nodiscard]] bool is_accepted() const { return plain.values.defined(); }

  GradientNeeds needs;
  gemm::Float8Matrix plain;
  at::Tensor partial_sums;  ///< with `needs.row_sum`: float32 [partial_rows, width], whose sum is that of the rows
};

}  // namespace heddle::backends
