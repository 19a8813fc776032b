// The kernels that finish a matrix which another kernel has written in FP8. Each starts at the matrix's end, since the
// cache still has what was written last.

#include <heddle/cuda/float8/maxima.cuh>
#include <heddle/cuda/float8/transposer.cuh>

namespace heddle::cuda::float8 {
namespace {

constexpr int kJoinThreads = 128;

HEDDLE_DEVICE int block_from_the_end() { return static_cast<int>(gridDim.x) - 1 - block_index(); }

__global__ void __launch_bounds__(kThreads) row_factors_kernel(const __grid_constant__ Copies copies) {
  wait_for_earlier_kernels();
  survey_row_factors<kThreads>(copies);
}

template <bool kHasRowFactors>
__global__ void __launch_bounds__(kThreads) transpose_kernel(const __grid_constant__ Copies copies) {
  __shared__ Transposer transposer;
  wait_for_earlier_kernels();
  const TilePlace place(copies.rows, copies.width, kTileSide, block_from_the_end());
  const float largest_factor = kHasRowFactors ? largest_row_factor(copies) : 1;
  if (block_index() == 0 && thread_index() == 0) *copies.transposed_scale = *copies.plain_scale * largest_factor;
#pragma unroll
  for (int first = 0; first < kPatchesPerColumn; first += kPatchesAtOnce) {
    const int number = first + (thread_index() / kLanesPerRow);
    Patch patch{};
    float factors[kPatchRows] = {};
    for (int i = 0; i < kPatchRows; ++i) {
      const int64_t row = (place.part * kTileSide) + (number * kPatchRows) + i;
      const uint8_t* const source = static_cast<const uint8_t*>(copies.plain) + (row * copies.width) + place.column;
      if (row < place.end_row) patch.rows[i] = *reinterpret_cast<const uint2*>(source);
      if (kHasRowFactors && row < place.end_row) factors[i] = copies.row_factors[row];
    }
    for (int i = 0; kHasRowFactors && i < kPatchRows; ++i) {
      patch.rows[i] = rescaled<Type::kE5m2>(patch.rows[i], factors[i] * inverse_of(largest_factor));
    }
    transposer.put(number, patch);
  }
  __syncthreads();  // The transposer is full.
  transposer.store(copies.transposed, copies.rows, copies.width, place.part * kTileSide, place.first_column);
}

/// A block takes a row.
__global__ void __launch_bounds__(kJoinThreads)
    join_scales_kernel(const __grid_constant__ RowParts parts, float* row_scales) {
  using Bytes = Vector<uint32_t, kAlignment / 4>;
  constexpr int kInFlight = 4;
  wait_for_earlier_kernels();
  const int64_t row = block_from_the_end();
  const auto vectors = static_cast<int>(parts.width / kAlignment);
  const int vectors_per_part = parts.part_width / kAlignment;
  const int count = ceil_div(vectors, vectors_per_part);
  const float* const scales = parts.part_scales + (row * count);
  float scale = 0;
  for (int part = lane_index(); part < count; part += kWarpSize) scale = fmaxf(scale, scales[part]);
  scale = max_over_lanes(scale, kWarpSize);
  if (thread_index() == 0) row_scales[row] = scale;

  Bytes* const values = static_cast<Bytes*>(parts.values) + (row * vectors);
  for (int first = thread_index(); first < vectors; first += kInFlight * kJoinThreads) {
    Bytes loaded[kInFlight] = {};
    float factors[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int vector = first + (i * kJoinThreads);
      factors[i] = vector < vectors ? scales[vector / vectors_per_part] * inverse_of(scale) : 1;
      if (factors[i] != 1) loaded[i] = values[vector];
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      for (uint32_t& word : loaded[i].values) word = rescaled<Type::kE4m3>(word, factors[i]);
      if (factors[i] != 1) values[first + (i * kJoinThreads)] = loaded[i];
    }
  }
}

}  // namespace

void transpose(const Copies& copies, cudaStream_t stream) {
  const bool has_row_factors = copies.row_factors != nullptr;
  Grid grid{.blocks = kSampleBlocks, .threads = kThreads, .programmatic_dependent_launch = true};
  if (has_row_factors) launch("the survey of FP8 row factors", row_factors_kernel, grid, stream, copies);
  grid.blocks = TilePlace::grid(copies.rows, copies.width, kTileSide).blocks;
  launch("the FP8 transposition", has_row_factors ? transpose_kernel<true> : transpose_kernel<false>, grid, stream,
         copies);
}

void join_scales(const RowParts& parts, float* row_scales, cudaStream_t stream) {
  launch("the joining of FP8 scales", join_scales_kernel,
         {.blocks = parts.rows, .threads = kJoinThreads, .programmatic_dependent_launch = true}, stream, parts,
         row_scales);
}

}  // namespace heddle::cuda::float8
