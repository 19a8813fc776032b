#pragma once

// Writes a matrix in FP8 while it is being computed, in one pass. A first small launch computes a sample of the rows,
// which gives the scale. The second computes and rounds every tile. The third ends at once, unless a number was too
// large for that scale: then it repeats the second with the scale that fits.
//
// A Source says how the matrix is computed, kVector columns at a time:
//
//   kType, kBlocksPerSm
//   kParts         how many parts lie side by side in the matrix; a vector of each is computed together, and with
//                  several the registers have no room for partial sums
//   kHasByproduct  whether it also computes a part's worth of another matrix, whose rows have known scales; it
//                  cannot be combined with row factors
//   Loaded load(row, column), Computed<kParts> compute(Loaded), and finish(row, column, Computed) for its own stores
//   prefetch(row, column), which asks the cache for what kPrefetchedColumns columns will load
//   prepare(), which is optional: every thread calls it before it computes anything

#include <heddle/cuda/float8/maxima.cuh>
#include <heddle/cuda/float8/transposer.cuh>

#include <algorithm>

namespace heddle::cuda::float8 {

/// Where a Source's byproduct goes, in E4M3. Without `transposed` it is dropped.
struct Byproduct {
  void* transposed = nullptr;
  const float* row_scales = nullptr;
};

inline constexpr int kSampleThreads = 512;
inline constexpr int kPrefetchedColumns = 64;  ///< a cache line of 16-bit numbers

HEDDLE_DEVICE void prefetch_to_l2(const void* source) { asm volatile("prefetch.global.L2 [%0];" ::"l"(source)); }

template <typename Source>
HEDDLE_DEVICE void begin(const Source& source) {
  if constexpr (requires { source.prepare(); }) source.prepare();
  wait_for_earlier_kernels();
}

template <typename Source>
__global__ void __launch_bounds__(kSampleThreads)
    sample_kernel(const __grid_constant__ Source source, const __grid_constant__ Copies copies) {
  begin(source);
  constexpr int kStride = kSampleBlocks * kSampleThreads;
  const int first = (block_index() * kSampleThreads) + thread_index();
  const int64_t per_row = copies.width / (Source::kParts * kVector);
  const int64_t vectors = ceil_div<int64_t>(copies.rows, kSampleStride) * per_row;
  float largest = 0;
#pragma unroll 2
  for (int64_t vector = first; vector < vectors; vector += kStride) {
    const auto computed = source.compute(source.load(vector / per_row * kSampleStride, vector % per_row * kVector));
    for (const Floats& part : computed.parts) largest = largest_magnitude(part, largest);
  }
  survey_row_factors<kSampleThreads>(copies);
  largest = largest_in_block<kSampleThreads>(largest);
  if (thread_index() != 0) return;
  copies.maxima->of_sample[block_index()] = largest;
  if (block_index() == 0) copies.maxima->needed_scale = 0;
}

/// A block's work on one tile of each part.
template <typename Source>
class TileCast {
 public:
  static constexpr int kParts = Source::kParts;
  static constexpr bool kIsGradient = Source::kType == Type::kE5m2;
  static constexpr int kTransposers = kParts + (Source::kHasByproduct ? 1 : 0);

  HEDDLE_DEVICE TileCast(const Source& source, const Copies& copies, const Byproduct& byproduct, int tile)
      : source_(source),
        copies_(copies),
        byproduct_(byproduct),
        place_(copies.rows, copies.width / kParts, kTileSide, tile) {}

  /// Has the cache fetch the whole tile, of which the registers can await only a few rows at a time.
  HEDDLE_DEVICE void prefetch() const {
    const int64_t row = (place_.part * kTileSide) + (thread_index() / 2);
    const int64_t column = place_.first_column + (thread_index() % 2 * kPrefetchedColumns);
    if (row < copies_.rows && column < place_.width) source_.prefetch(row, column);
  }

  /// Returns the largest magnitude that the thread has met. `factor` is the inverse of the scale, and
  /// `transposed_factor` that of the largest row factor.
  HEDDLE_DEVICE float run(float factor, float transposed_factor) {
#pragma unroll 1
    for (int first = 0; first < kPatchesPerColumn; first += kPatchesAtOnce) {
      cast_patch(first + (thread_index() / kLanesPerRow), factor, transposed_factor);
    }
    __syncthreads();  // The transposers are full.
#pragma unroll
    for (int part = 0; part < kParts && copies_.transposed != nullptr; ++part) {
      store_transposed(part, static_cast<uint8_t*>(copies_.transposed) + (part * place_.width * padded(copies_.rows)));
    }
    if (Source::kHasByproduct && byproduct_.transposed != nullptr) store_transposed(kParts, byproduct_.transposed);
    if (kIsGradient && kParts == 1 && copies_.partial_sums != nullptr) {
      float* const sums = copies_.partial_sums + (place_.part * copies_.width);
      place_.reduce(sums_, [&](int64_t column, Vector<float, 1> sum) { store_floats<float>(sums, column, sum); });
    }
    return largest_;
  }

 private:
  struct Row {
    typename Source::Loaded loaded;
    float factor;  ///< the row's factor, or the scale of its byproduct
  };

  static HEDDLE_DEVICE Transposer& transposer(int number) {
    extern __shared__ __align__(16) uint8_t transposers[];
    return reinterpret_cast<Transposer*>(transposers)[number];
  }

  HEDDLE_DEVICE void cast_patch(int number, float factor, float transposed_factor) {
    Patch patches[kTransposers] = {};
    const int64_t first_row = (place_.part * kTileSide) + (number * kPatchRows);
    Row rows[kPatchRows] = {};
#pragma unroll
    for (int i = 0; i < kPatchRows; ++i) {
      if (first_row + i < place_.end_row) rows[i] = load_row(first_row + i);
    }
#pragma unroll
    for (int i = 0; i < kPatchRows; ++i) {
      const int64_t row = first_row + i;
      if (row >= place_.end_row) continue;
      const auto computed = source_.compute(rows[i].loaded);
      source_.finish(row, place_.column, computed);
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        patches[part].rows[i] =
            cast_vector(computed.parts[part], part, row, factor, transposed_factor * rows[i].factor);
      }
      if constexpr (Source::kHasByproduct) {
        patches[kParts].rows[i] = round_vector<Type::kE4m3>(computed.byproduct, inverse_of(rows[i].factor));
      }
    }
#pragma unroll
    for (int part = 0; part < kTransposers; ++part) transposer(part).put(number, patches[part]);
  }

  [[nodiscard]] HEDDLE_DEVICE Row load_row(int64_t row) const {
    const float* const factors = Source::kHasByproduct ? byproduct_.row_scales : copies_.row_factors;
    return {source_.load(row, place_.column), kIsGradient && factors != nullptr ? factors[row] : 1};
  }

  /// Stores a vector of the plain copy, and returns the transposed copy's bytes.
  HEDDLE_DEVICE uint2 cast_vector(const Floats& floats, int part, int64_t row, float factor, float transposed_factor) {
    largest_ = largest_magnitude(floats, largest_);
#pragma unroll
    for (int i = 0; i < kVector; ++i) sums_.values[i] += floats.values[i];
    const uint2 bytes = round_vector<Source::kType>(floats, factor);
    if (copies_.plain != nullptr) {
      const int64_t index = (row * copies_.width) + (part * place_.width) + place_.column;
      *reinterpret_cast<uint2*>(static_cast<uint8_t*>(copies_.plain) + index) = bytes;
    }
    if (!kIsGradient || Source::kHasByproduct || copies_.row_factors == nullptr) return bytes;
    return rescaled<Source::kType>(bytes, transposed_factor);
  }

  HEDDLE_DEVICE void store_transposed(int number, void* target) const {
    transposer(number).store(target, copies_.rows, place_.width, place_.part * kTileSide, place_.first_column);
  }

  const Source& source_;
  const Copies& copies_;
  const Byproduct& byproduct_;
  TilePlace place_;
  Floats sums_ = {};
  float largest_ = 0;
};

/// Writes the scales, and rounds one tile. Returns the largest magnitude that the thread has met.
template <typename Source>
HEDDLE_DEVICE float cast_tile(const Source& source, const Copies& copies, const Byproduct& byproduct, int tile,
                              float scale) {
  const float row_factor = largest_row_factor(copies);
  if (tile == 0 && thread_index() == 0) {
    if (copies.plain != nullptr) *copies.plain_scale = scale;
    if (copies.transposed != nullptr) *copies.transposed_scale = scale * row_factor;
  }
  return TileCast<Source>(source, copies, byproduct, tile).run(inverse_of(scale), inverse_of(row_factor));
}

template <typename Source>
__global__ void __launch_bounds__(kThreads, Source::kBlocksPerSm)
    cast_kernel(const __grid_constant__ Source source, const __grid_constant__ Copies copies,
                const __grid_constant__ Byproduct byproduct) {
  begin(source);
  TileCast<Source>(source, copies, byproduct, block_index()).prefetch();
  const float scale = sampled_scale(*copies.maxima, Source::kType);
  check_scale(*copies.maxima, scale, cast_tile(source, copies, byproduct, block_index(), scale), Source::kType);
}

/// Few blocks share all tiles, so that the usual case of nothing to do is quick.
template <typename Source>
__global__ void __launch_bounds__(kThreads)
    repeat_kernel(const __grid_constant__ Source source, const __grid_constant__ Copies copies,
                  const __grid_constant__ Byproduct byproduct, int tiles) {
  begin(source);
  const float scale = copies.maxima->needed_scale;
#pragma unroll 1
  for (int tile = block_index(); scale != 0 && tile < tiles; tile += static_cast<int>(gridDim.x)) {
    cast_tile(source, copies, byproduct, tile, scale);
    __syncthreads();  // The transposers have been read.
  }
}

template <typename Source>
void cast(const Source& source, const Copies& copies, const Byproduct& byproduct, cudaStream_t stream) {
  using Tile = TileCast<Source>;
  const int64_t tiles = TilePlace::grid(copies.rows, copies.width / Source::kParts, kTileSide).blocks;
  Grid grid{.blocks = kSampleBlocks, .threads = kSampleThreads, .programmatic_dependent_launch = true};
  launch("the FP8 sample", sample_kernel<Source>, grid, stream, source, copies);
  grid = {tiles, kThreads, Tile::kTransposers * sizeof(Transposer), 1, true};
  launch("the FP8 cast", cast_kernel<Source>, grid, stream, source, copies, byproduct);
  grid.blocks = std::min<int64_t>(tiles, 2 * sm_count());
  launch("the repeated FP8 cast", repeat_kernel<Source>, grid, stream, source, copies, byproduct,
         static_cast<int>(tiles));
}

}  // namespace heddle::cuda::float8
