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

/// The last tiles come first, since the cache still has what was written last.
__global__ void __launch_bounds__(kThreads) transpose_kernel(const __grid_constant__ Copies copies) {
  __shared__ Transposer transposer;
  wait_for_earlier_kernels();
  const TilePlace place(copies.rows, copies.width, kTileSide, static_cast<int>(gridDim.x) - 1 - block_index());
  if (block_index() == 0 && thread_index() == 0) *copies.transposed_scale = *copies.plain_scale;
#pragma unroll
  for (int first = 0; first < kPatchesPerColumn; first += kPatchesAtOnce) {
    const int number = first + (thread_index() / kLanesPerRow);
    Patch patch{};
    for (int i = 0; i < kPatchRows; ++i) {
      const int64_t row = (place.part * kTileSide) + (number * kPatchRows) + i;
      const uint8_t* const source = static_cast<const uint8_t*>(copies.plain) + (row * copies.width) + place.column;
      if (row < place.end_row) patch.rows[i] = *reinterpret_cast<const uint2*>(source);
    }
    transposer.put(number, patch);
  }
  __syncthreads();  // The transposer is full.
  transposer.store(copies.transposed, copies.rows, copies.width, place.part * kTileSide, place.first_column);
}

}  // namespace

void quantize(ElementType type, const void* matrix, const Copies& copies, cudaStream_t stream) {
  if (copies.type == Type::kE5m2) return quantize_as<__nv_bfloat16, Type::kE5m2>(matrix, copies, stream);
  type == ElementType::kFloat32 ? quantize_as<float, Type::kE4m3>(matrix, copies, stream)
                                : quantize_as<__nv_bfloat16, Type::kE4m3>(matrix, copies, stream);
}

void transpose(const Copies& copies, cudaStream_t stream) {
  Grid grid = TilePlace::grid(copies.rows, copies.width, kTileSide);
  grid.programmatic_dependent_launch = true;
  launch("the FP8 transposition", transpose_kernel, grid, stream, copies);
}

void quantize_rows(const void* matrix, int64_t rows, int64_t width, void* values, float* scales, cudaStream_t stream) {
  cast_rows(Stored<__nv_bfloat16, Type::kE4m3>{static_cast<const __nv_bfloat16*>(matrix), width}, rows, width, values,
            scales, stream);
}

}  // namespace heddle::cuda::float8
