#include <heddle/backends/linear/float8_gradient.h>
#include <heddle/core/support/tensors.h>

namespace heddle::backends {

void Float8Gradient::request(const at::Tensor& gradient, const GradientNeeds& needs) {
  const auto carried = c10::make_intrusive<Float8Gradient>();
  carried->needs = needs;
  gradient.unsafeGetTensorImpl()->set_backend_meta(carried);
}

Float8Gradient* Float8Gradient::of(const at::Tensor& gradient) {
  return dynamic_cast<Float8Gradient*>(gradient.unsafeGetTensorImpl()->get_backend_meta());
}

void Float8Gradient::accept(const at::Tensor& gradient, int64_t partial_rows) {
  plain = gemm::empty_float8(as_matrix(gradient), gemm::kFloat8Gradient);
  if (needs.row_sum) partial_sums = gradient.new_empty({partial_rows, gradient.size(-1)}, at::kFloat);
}

}  // namespace heddle::backends
