#include <heddle/backends/gemm/float8.h>
#include <heddle/backends/gemm/nf4.h>
#include <heddle/backends/gemm/operand.h>

#include <array>

namespace heddle::backends::gemm {
namespace {

struct Codec {
  int64_t numbers_per_element;
  Operand (*encode)(const at::Tensor& matrix);
  /// Returns the stored matrix, whether or not the operand is transposed.
  at::Tensor (*decode)(const Operand& operand, at::ScalarType type);
};

// A row for each WeightFormat, in their order.
constexpr std::array kCodecs{
    Codec{1, [](const at::Tensor& matrix) { return Operand(matrix); },
          [](const Operand& operand, at::ScalarType type) { return operand.values.to(type); }},
    Codec{2, encode_nf4, decode_nf4},
    Codec{1, encode_float8, decode_float8},
};

const Codec& codec_of(WeightFormat format) {
  const auto row = static_cast<size_t>(format);
  TORCH_CHECK_VALUE(row < kCodecs.size(), "there is no weight format ", row);
  return kCodecs[row];
}

}  // namespace

c10::SymInt Operand::size(int64_t axis) const {
  const bool counts_stored_rows = (axis == 0) != is_transposed;
  return counts_stored_rows ? values.sym_size(0) : values.sym_size(1) * codec_of(format).numbers_per_element;
}

Operand Operand::t() const {
  Operand transposed = *this;
  transposed.is_transposed = !is_transposed;
  return transposed;
}

at::Tensor Operand::to(at::ScalarType type) const {
  const at::Tensor stored = codec_of(format).decode(*this, type);
  return is_transposed ? stored.t() : stored;
}

Operand encode(const at::Tensor& matrix, WeightFormat format) { return codec_of(format).encode(matrix); }

}  // namespace heddle::backends::gemm
