#include <heddle/backends/gemm/float8_cuda.h>
#include <heddle/backends/runtime/kernels_cuda.h>

namespace heddle::backends::gemm {

Float8Launch::Float8Launch(const Operand& matrix, const Float8Copies& targets, const GradientExtras& extras)
    : maxima_(scratch<cuda::float8::Maxima>(1)),
      row_sum_(extras.row_sum, cuda::ceil_div(matrix.size(0).expect_int(), cuda::float8::kTileSide)) {
  const auto& [plain, transposed] = targets;
  const at::Tensor& either = plain.values.defined() ? plain.values : transposed.values;
  const bool is_gradient = !either.defined() || either.scalar_type() == kFloat8Gradient;
  copies = {.type = is_gradient ? cuda::float8::Type::kE5m2 : cuda::float8::Type::kE4m3,
            .rows = matrix.size(0).expect_int(),
            .width = matrix.size(1).expect_int(),
            .plain = address_of(plain.values),
            .plain_scale = address_of<float>(plain.scales),
            .transposed = address_of(transposed.values),
            .transposed_scale = address_of<float>(transposed.scales),
            .row_factors = address_of<float>(extras.row_factors),
            .partial_sums = row_sum_.address(),
            .maxima = static_cast<cuda::float8::Maxima*>(maxima_.get())};
}

void quantize_cuda(const at::Tensor& matrix, const Float8Copies& copies, const GradientExtras& extras) {
  const LaunchScope scope(matrix);
  if (const Float8Matrix& plain = copies.plain; plain.values.defined() && plain.scales.dim() > 0) {
    return cuda::float8::quantize_rows(address_of(matrix), matrix.size(0), matrix.size(1), address_of(plain.values),
                                       address_of<float>(plain.scales), scope.stream());
  }
  const Float8Launch launch(matrix, copies, extras);
  cuda::float8::quantize(element_type(matrix), address_of(matrix), launch.copies, scope.stream());
  launch.sum_parts();
}

void transpose_cuda(const Float8Copies& copies, const at::Tensor& row_factors) {
  const LaunchScope scope(copies.plain.values);
  cuda::float8::transpose(Float8Launch(copies.plain.values, copies, {row_factors}).copies, scope.stream());
}

}  // namespace heddle::backends::gemm
