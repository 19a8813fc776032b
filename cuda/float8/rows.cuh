#pragma once

// Writes a matrix in E4M3 with a scale for each row. A block takes a row from a Source (see cast.cuh), and holds it in
// shared memory, in bfloat16, until its largest magnitude is known.

#include <heddle/cuda/float8/rounding.cuh>
#include <heddle/cuda/runtime/launch.cuh>

namespace heddle::cuda::float8 {

inline constexpr int kRowThreads = 128;

template <typename Source>
__global__ void __launch_bounds__(kRowThreads)
    cast_rows_kernel(const __grid_constant__ Source source, int width, uint8_t* values, float* scales) {
  extern __shared__ __align__(16) uint8_t held_row[];
  constexpr int kStride = kRowThreads * kVector;
  constexpr int kInFlight = 4;
  const int64_t row = block_index();
  float largest = 0;
  for (int first = thread_index() * kVector; first < width; first += kInFlight * kStride) {
    typename Source::Loaded loaded[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + (i * kStride) < width) loaded[i] = source.load(row, first + (i * kStride));
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int column = first + (i * kStride);
      if (column >= width) continue;
      const auto computed = source.compute(loaded[i]);
      source.finish(row, column, computed);
      largest = largest_magnitude(computed.parts[0], largest);
      store_floats<__nv_bfloat16>(held_row, column, computed.parts[0]);
    }
  }
  const float scale = scale_for(largest_in_block<kRowThreads>(largest), Type::kE4m3);
  if (thread_index() == 0) scales[row] = scale;
  for (int column = thread_index() * kVector; column < width; column += kStride) {
    *reinterpret_cast<uint2*>(values + (row * width) + column) =
        round_vector<Type::kE4m3>(load_floats<__nv_bfloat16, kVector>(held_row, column), inverse_of(scale));
  }
}

template <typename Source>
void cast_rows(const Source& source, int64_t rows, int64_t width, void* values, float* scales, cudaStream_t stream) {
  launch("the FP8 cast of rows", cast_rows_kernel<Source>, {rows, kRowThreads, width * sizeof(__nv_bfloat16)}, stream,
         source, static_cast<int>(width), static_cast<uint8_t*>(values), scales);
}

}  // namespace heddle::cuda::float8
