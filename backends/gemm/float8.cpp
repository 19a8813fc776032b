#include <ATen/TensorOperators.h>
#include <ATen/ops/constant_pad_nd.h>
#include <heddle/backends/gemm/float8.h>
#include <heddle/backends/gemm/gemm.h>
#include <heddle/backends/gemm/nf4.h>
#include <heddle/backends/runtime/kernels.h>
#include <heddle/core/support/tensors.h>
#include <heddle/cuda/float8/recipe.h>

#include <algorithm>
#include <iterator>

namespace heddle::backends::gemm {
namespace {

namespace recipe = cuda::float8;

constexpr int kFirstWithFloat8 = 89;

at::Tensor empty_scales(const Operand& matrix, bool scales_rows) {
  return scales_rows ? matrix.values.new_empty_symint({matrix.size(0), 1}, at::kFloat)
                     : matrix.values.new_empty({}, at::kFloat);
}

// Returns the least scales that bring float32 magnitudes below the type's limit.
at::Tensor scales_for(const at::Tensor& magnitudes, recipe::Type type) {
  constexpr int32_t kExponentBits = 0x7F800000;
  const at::Tensor powers_of_two = magnitudes.view(at::kInt).bitwise_and(kExponentBits).view(at::kFloat);
  return (powers_of_two * (2 / recipe::limit(type))).clamp_min(recipe::kLeastScale);
}

at::Tensor scale_of_matrix(const at::Tensor& row_maxima, recipe::Type type) {
  const at::Tensor of_sample = scales_for(row_maxima.slice(0, 0, std::nullopt, recipe::kSampleStride).amax(), type);
  return scales_for(row_maxima.amax(), type).maximum(of_sample * recipe::headroom(type));
}

const Float8Matrix& either_of(const Float8Copies& copies) {
  return copies.plain.values.defined() ? copies.plain : copies.transposed;
}

bool suits_quantize_kernels(const at::Tensor& matrix, const Float8Copies& copies) {
  constexpr size_t kAlignedBytes = 32;
  const Float8Matrix& copy = either_of(copies);
  const bool scales_rows = copy.scales.dim() > 0;
  const bool is_gradient = copy.values.scalar_type() == kFloat8Gradient;
  if (scales_rows && (is_gradient || copies.transposed.values.defined() || matrix.size(1) > recipe::kMaxRowWidth))
    return false;
  const at::ScalarType type = matrix.scalar_type();
  return suits_float8_kernels(matrix) &&
         (type == at::kBFloat16 || (type == at::kFloat && !is_gradient && !scales_rows)) &&
         is_aligned(matrix, kAlignedBytes);
}

void compose_transpose(const Float8Copies& copies, const at::Tensor& row_factors) {
  const auto& [plain, transposed] = copies;
  at::Tensor values = plain.values.to(at::kFloat);
  transposed.scales.copy_(plain.scales);
  if (row_factors.defined()) {
    values *= row_factors / row_factors.amax();
    transposed.scales.mul_(row_factors.amax());
  }
  transposed.values.copy_(at::constant_pad_nd(values.t(), {0, transposed.values.size(1) - values.size(0)}));
}

}  // namespace

bool suits_float8_kernels(const Operand& matrix) {
  const at::Tensor& values = matrix.values;
  return values.is_cuda() && values.numel() > 0 && lack_of_float8(values.device()).empty() &&
         matrix.size(1).expect_int() % recipe::kAlignment == 0;
}

Float8Matrix empty_float8(const Operand& matrix, at::ScalarType type, bool scales_rows) {
  return {matrix.values.new_empty_symint({matrix.size(0), matrix.size(1)}, type), empty_scales(matrix, scales_rows)};
}

Float8Matrix empty_transposed_float8(const Operand& matrix, at::ScalarType type, bool scales_rows) {
  return {matrix.values.new_empty_symint({matrix.size(1), recipe::padded(matrix.size(0))}, type),
          empty_scales(matrix, scales_rows)};
}

Float8Copies empty_float8_copies(const Operand& matrix, at::ScalarType type, const Forms& forms) {
  return {forms.plain ? empty_float8(matrix, type) : Float8Matrix(),
          forms.transposed ? empty_transposed_float8(matrix, type) : Float8Matrix()};
}

void quantize(const at::Tensor& matrix, const Float8Copies& copies, const GradientExtras& extras) {
  if (!either_of(copies).values.defined()) {
    if (extras.row_sum.defined()) sum_rows(matrix, extras.row_sum);
    return;
  }
  if constexpr (kWithCuda) {
    const at::Tensor dense = matrix.contiguous();
    if (suits_quantize_kernels(dense, copies)) return quantize_cuda(dense, copies, extras);
  }
  compose_quantize(matrix, copies, extras);
}

void write_and_quantize(const at::Tensor& floats, const Float8Copies& copies,
                        c10::function_ref<void(const at::Tensor&)> write) {
  const at::Tensor written = is_stand_in(floats) ? empty_contiguous(floats) : floats;
  write(written);
  quantize(as_matrix(written), copies);
}

Float8Matrix transposed(const Float8Matrix& plain, const at::Tensor& row_factors) {
  const Float8Copies copies{plain, empty_transposed_float8(plain.values, kFloat8Gradient)};
  if constexpr (kWithCuda) {
    if (suits_float8_kernels(plain.values)) {
      transpose_cuda(copies, row_factors);
      return copies.transposed;
    }
  }
  compose_transpose(copies, row_factors);
  return copies.transposed;
}

void quantize_weight(const Operand& weight, const Float8Copies& copies) {
  if constexpr (kWithCuda) {
    if (weight.format == WeightFormat::kNf4 && suits_float8_kernels(weight) &&
        decode_nf4_to_float8_cuda(weight, copies))
      return;
  }
  quantize(weight.is_quantized() ? weight.to(at::kBFloat16) : weight.values, copies);
}

void compose_quantize(const at::Tensor& matrix, const Float8Copies& copies, const GradientExtras& extras) {
  const auto& [plain, transposed] = copies;
  const Float8Matrix& either = either_of(copies);
  const recipe::Type type = either.values.scalar_type() == kFloat8 ? recipe::Type::kE4m3 : recipe::Type::kE5m2;
  const at::Tensor floats = matrix.to(at::kFloat);
  const at::Tensor row_maxima = floats.abs().amax(1, /*keepdim=*/true);
  const at::Tensor scales = either.scales.dim() > 0 ? scales_for(row_maxima, type) : scale_of_matrix(row_maxima, type);
  if (extras.row_sum.defined()) sum_rows(matrix, extras.row_sum);
  const Float8Matrix rounded{(floats / scales).to(either.values.scalar_type()), scales};
  if (plain.values.defined()) {
    plain.values.copy_(rounded.values);
    plain.scales.copy_(scales);
  }
  if (transposed.values.defined()) compose_transpose({rounded, transposed}, extras.row_factors);
}

Operand encode_float8(const at::Tensor& matrix) {
  const Float8Matrix encoded = empty_float8(matrix, kFloat8);
  if (!matrix.is_meta()) quantize(matrix, {encoded});
  return encoded.operand();
}

// The scales are powers of two, so the product is exact in bfloat16 too. Float16 lacks their range.
at::Tensor decode_float8(const Operand& operand, at::ScalarType type) {
  const at::Tensor values = operand.values.to(type == at::kHalf ? at::kFloat : type);
  return (operand.scales.defined() ? values.mul_(operand.scales) : values).to(type);
}

// A GEMM saves time in proportion to the product of its sizes, and quantizing takes time in proportion to the areas of
// its three matrices. So the harmonic sum of the sizes decides.
bool gains_from_float8(int64_t tokens, int64_t in_features, int64_t out_features) {
  constexpr double kBreakEven = 370;
  const auto inverse = [](int64_t size) { return 1 / static_cast<double>(size); };
  return in_features % recipe::kAlignment == 0 && out_features % recipe::kAlignment == 0 && tokens > 0 &&
         kBreakEven * (inverse(tokens) + inverse(in_features) + inverse(out_features)) < 1;
}

std::string lack_of_float8(int capability, at::ArrayRef<int> built) {
  if (capability < kFirstWithFloat8) {
    return c10::str("FP8 needs a GPU of compute capability 8.9 (Ada) or later, and this one has ", capability / 10, ".",
                    capability % 10, "; use bfloat16");
  }
  std::vector<int> with_float8;
  std::ranges::copy_if(built, std::back_inserter(with_float8), [](int code) { return code >= kFirstWithFloat8; });
  return lack_of_kernels(capability, with_float8);
}

std::string lack_of_float8(at::Device device) {
  if (!device.is_cuda()) return "";
  if (std::string lack = lack_of_kernels(device); !lack.empty()) return lack;
#ifdef HEDDLE_WITH_CUBLAS_LT
  return lack_of_float8(compute_capability_cuda(device), {HEDDLE_BUILT_CAPABILITIES});
#else
  return "FP8 needs cuBLASLt, and this build was made without its header; install cuBLAS's headers and rebuild";
#endif
}

}  // namespace heddle::backends::gemm
