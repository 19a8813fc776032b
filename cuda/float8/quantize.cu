#include <heddle/cuda/float8/cast.cuh>
#include <heddle/cuda/float8/rows.cuh>

namespace heddle::cuda::float8 {
namespace {

/// The Source of a matrix that lies in memory.
template <typename T, Type kCopyType>
struct Stored {
  static constexpr Type kType = kCopyType;
  static constexpr int kBlocksPerSm = 3;
  static constexpr int kParts = 1;
  static constexpr bool kHasByproduct = false;
  using Loaded = Packed<T, kVector>;

  [[nodiscard]] HEDDLE_DEVICE Loaded load(int64_t row, int64_t column) const {
    return Loaded::load(matrix, (row * width) + column);
  }
  HEDDLE_DEVICE void prefetch(int64_t row, int64_t column) const {
    if (sizeof(T) == 2) prefetch_to_l2(matrix + (row * width) + column);  // Float32 has twice the bytes in flight.
  }
  [[nodiscard]] HEDDLE_DEVICE Computed<1> compute(const Loaded& loaded) const { return {{loaded.floats()}}; }
  HEDDLE_DEVICE void finish(int64_t /*row*/, int64_t /*column*/, const Computed<1>& /*computed*/) const {}

  const T* matrix;
  int64_t width;
};

template <typename T, Type kType>
void quantize_as(const void* matrix, const Copies& copies, cudaStream_t stream) {
  cast(Stored<T, kType>{static_cast<const T*>(matrix), copies.width}, copies, {}, stream);
}

}  // namespace

void quantize(ElementType type, const void* matrix, const Copies& copies, cudaStream_t stream) {
  if (copies.type == Type::kE5m2) return quantize_as<__nv_bfloat16, Type::kE5m2>(matrix, copies, stream);
  type == ElementType::kFloat32 ? quantize_as<float, Type::kE4m3>(matrix, copies, stream)
                                : quantize_as<__nv_bfloat16, Type::kE4m3>(matrix, copies, stream);
}

void quantize_rows(const void* matrix, int64_t rows, int64_t width, void* values, float* scales, cudaStream_t stream) {
  cast_rows(Stored<__nv_bfloat16, Type::kE4m3>{static_cast<const __nv_bfloat16*>(matrix), width}, rows, width, values,
            scales, stream);
}

}  // namespace heddle::cuda::float8
