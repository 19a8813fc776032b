// A thread block converts one group of weights, in a few passes of one word a thread, and thread t also has block t's
// maximum. All loads are issued first. The arithmetic is not contracted, so the bits equal the composed twin's.

#include <heddle/cuda/quantize/nf4.h>
#include <heddle/cuda/runtime/portable.h>
#include <heddle/cuda/float8/cast.cuh>
#include <heddle/cuda/runtime/launch.cuh>

namespace heddle::cuda::nf4 {
namespace {

constexpr int kThreads = kBlocksPerGroup;
constexpr int kLanesPerBlock = kBlockSize / kWeightsPerWord;
constexpr int kPasses = kGroupSize / (kThreads * kWeightsPerWord);

using Weights = Vector<float, kWeightsPerWord>;

__device__ const Levels kDeviceLevels = kLevels;

/// A thread's word in one pass.
struct Word {
  HEDDLE_DEVICE Word(const Matrix& matrix, int pass)
      : block(((pass * kThreads) + thread_index()) / kLanesPerBlock),
        index((((int64_t{block_index()} * kPasses) + pass) * kThreads) + thread_index()),
        exists(index * kWeightsPerWord < matrix.count) {}

  int block;      ///< within the group
  int64_t index;  ///< within the matrix
  bool exists;
};

/// Returns the first bit of a weight's index in its word. Of two neighbours, the first has the byte's upper half.
HEDDLE_DEVICE int shift_of(int weight) { return 4 * (weight ^ 1); }

/// Returns the bits of the block's largest magnitude. Those order as the magnitudes do, with NaN above all.
HEDDLE_DEVICE uint32_t block_maximum(const Weights& weights) {
  uint32_t bits = 0;
  for (const float weight : weights.values) bits = max(bits, __float_as_uint(weight) & 0x7FFFFFFFU);
  for (int distance = 1; distance < kLanesPerBlock; distance *= 2) {
    bits = max(bits, __shfl_xor_sync(kAllLanes, bits, distance));
  }
  return bits;
}

/// Finds each weight's nearest level, by bisection over the `midpoints` between the levels.
HEDDLE_DEVICE uint32_t nearest_levels(const Weights& weights, float maximum, const float* midpoints) {
  const float factor = __frcp_rn(fmaxf(maximum, kLeastDivisor));
  uint32_t word = 0;
  for (int i = 0; i < kWeightsPerWord; ++i) {
    const float scaled = __fmul_rn(weights.values[i], factor);
    uint32_t level = 0;
    for (int half = kLevelCount / 2; half > 0; half /= 2) level += scaled > midpoints[level + half - 1] ? half : 0;
    word |= level << shift_of(i);
  }
  return word;
}

/// Quantizes a group's maxima, of which each thread has the bits of one.
HEDDLE_DEVICE void store_maxima(uint32_t own, Maxima& maxima) {
  __shared__ uint2 range_by_warp[kThreads / kWarpSize];
  uint2 range{__reduce_min_sync(kAllLanes, own), __reduce_max_sync(kAllLanes, own)};
  if (lane_index() == 0) range_by_warp[thread_index() / kWarpSize] = range;
  __syncthreads();  // Every warp has written its range.
  for (const uint2& other : range_by_warp) range = {min(range.x, other.x), max(range.y, other.y)};

  const float least = __uint_as_float(range.x);
  const float unit = __fmul_rn(__uint_as_float(range.y) - least, kUnitPart);
  const float root = __fsqrt_rn(__fdiv_rn(__uint_as_float(own) - least, fmaxf(unit, kLeastDivisor)));
  maxima.roots[thread_index()] = static_cast<uint8_t>(fminf(rintf(root), kLargestRoot));
  if (thread_index() > 0) return;
  maxima.least = least;
  maxima.unit = unit;
}

template <typename T>
__global__ void __launch_bounds__(kThreads) encode_kernel(const Matrix matrix) {
  __shared__ float midpoints[kLevelCount - 1];
  __shared__ uint32_t maxima[kBlocksPerGroup];
  Vector<T, kWeightsPerWord> loaded[kPasses] = {};
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const Word word(matrix, pass);
    const T* const floats = static_cast<const T*>(matrix.floats);
    if (word.exists) loaded[pass] = load_vector<T, kWeightsPerWord>(floats + (word.index * kWeightsPerWord));
  }
  if (const int i = thread_index(); i < kLevelCount - 1) {
    midpoints[i] = (kDeviceLevels.values[i] + kDeviceLevels.values[i + 1]) / 2;
  }
  __syncthreads();  // The midpoints are written.

#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const Word word(matrix, pass);
    const Weights weights = convert<float>(loaded[pass]);
    const uint32_t maximum = block_maximum(weights);
    if (lane_index() % kLanesPerBlock == 0) maxima[word.block] = maximum;
    if (word.exists) matrix.indices[word.index] = nearest_levels(weights, __uint_as_float(maximum), midpoints);
  }
  __syncthreads();  // Every block's maximum is written.

  const int64_t last_block = ((matrix.count - 1) / kBlockSize) - (int64_t{block_index()} * kBlocksPerGroup);
  store_maxima(maxima[min(int64_t{thread_index()}, last_block)], matrix.maxima[block_index()]);
}

/// The levels in shared memory, where each has a bank of its own, so that look-ups never conflict.
HEDDLE_DEVICE float* shared_levels() {
  __shared__ float levels[kLevelCount];
  return levels;
}

/// A barrier must follow.
HEDDLE_DEVICE void fill_shared_levels() {
  if (thread_index() < kLevelCount) shared_levels()[thread_index()] = kDeviceLevels.values[thread_index()];
}

HEDDLE_DEVICE float decoded_maximum(float root, float unit, float least) {
  return __fadd_rn(__fmul_rn(root * root, unit), least);
}

HEDDLE_DEVICE Weights decoded_word(uint32_t indices, float maximum) {
  Weights weights;
  for (int i = 0; i < kWeightsPerWord; ++i) {
    weights.values[i] = shared_levels()[(indices >> shift_of(i)) % kLevelCount] * maximum;
  }
  return weights;
}

template <typename T>
__global__ void __launch_bounds__(kThreads) decode_kernel(const Matrix matrix) {
  __shared__ float maxima[kBlocksPerGroup];
  uint32_t indices[kPasses] = {};
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    if (const Word word(matrix, pass); word.exists) indices[pass] = __ldcs(matrix.indices + word.index);
  }
  const Maxima& group = matrix.maxima[block_index()];
  maxima[thread_index()] = decoded_maximum(group.roots[thread_index()], group.unit, group.least);
  fill_shared_levels();
  __syncthreads();  // The levels and the maxima are written.

#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const Word word(matrix, pass);
    const Weights weights = decoded_word(indices[pass], maxima[word.block]);
    if (word.exists) store_floats<T>(matrix.floats, word.index * kWeightsPerWord, weights);
  }
}

/// The Source of the decoded matrix (see cuda/float8/cast.cuh).
struct Decoded {
  static constexpr float8::Type kType = float8::Type::kE4m3;
  static constexpr int kBlocksPerSm = 4;
  static constexpr int kParts = 1;
  static constexpr bool kHasByproduct = false;

  struct Loaded {
    uint32_t indices;
    uint8_t root;
    float unit;
    float least;
  };

  HEDDLE_DEVICE void prepare() const {
    fill_shared_levels();
    __syncthreads();
  }

  [[nodiscard]] HEDDLE_DEVICE Loaded load(int64_t row, int64_t column) const {
    const uint64_t weight = (row * width) + column;
    const Maxima& group = matrix.maxima[weight / kGroupSize];
    return {matrix.indices[weight / kWeightsPerWord], group.roots[weight % kGroupSize / kBlockSize], group.unit,
            group.least};
  }

  HEDDLE_DEVICE void prefetch(int64_t row, int64_t column) const {
    const uint64_t weight = (row * width) + column;
    float8::prefetch_to_l2(matrix.indices + (weight / kWeightsPerWord));
  }

  [[nodiscard]] HEDDLE_DEVICE float8::Computed<1> compute(const Loaded& loaded) const {
    return {
        {float8::as_bfloat16(decoded_word(loaded.indices, decoded_maximum(loaded.root, loaded.unit, loaded.least)))}};
  }

  HEDDLE_DEVICE void finish(int64_t /*row*/, int64_t /*column*/, const float8::Computed<1>& /*computed*/) const {}

  Matrix matrix;
  int64_t width;
};

Grid grid_of(const Matrix& matrix) { return {ceil_div<int64_t>(matrix.count, kGroupSize), kThreads}; }

}  // namespace

void encode(const Matrix& matrix, cudaStream_t stream) {
  with_float_type(matrix.type,
                  [&]<typename T>() { launch("NF4's encoding", encode_kernel<T>, grid_of(matrix), stream, matrix); });
}

void decode(const Matrix& matrix, cudaStream_t stream) {
  with_float_type(matrix.type,
                  [&]<typename T>() { launch("NF4's decoding", decode_kernel<T>, grid_of(matrix), stream, matrix); });
}

void decode_to_float8(const Matrix& matrix, const float8::Copies& copies, cudaStream_t stream) {
  float8::cast(Decoded{matrix, copies.width}, copies, {}, stream);
}

}  // namespace heddle::cuda::nf4
