// Two kernels that smooth and quantize the keys and values before quantized attention. Both are bound by memory.

#include <heddle/cuda/attention/hopper/sage/key_tile.cuh>
#include <heddle/cuda/runtime/launch.cuh>

namespace heddle::cuda::attention::sage {
namespace {

constexpr int kChunk = 8;
/// The number of threads that share a token, each with a chunk of its channels.
constexpr int kRowThreads = kMaxHeadDim / kChunk;
constexpr int kRowGroups = 16;
constexpr int kThreads = kRowGroups * kRowThreads;
constexpr int kThreadKeys = kKeys / kRowGroups;

/// A Reader reads one thread's channels of one key head.
struct Reader {
  const Params& params;
  int batch;
  int head;
  int length;
  int channel = thread_index() % kRowThreads * kChunk;

  HEDDLE_DEVICE Reader(const Params& all, int batch_head)
      : params(all),
        batch(batch_head / all.key.heads),
        head(batch_head % all.key.heads),
        length(all.geometry.sequence(batch).key_length) {}

  [[nodiscard]] HEDDLE_DEVICE bool is_real(int key) const {
    const HeadsView& mask = params.key_mask;
    return key < length && (mask.data == nullptr || mask.row<bool>(batch, 0, 0)[key * mask.column_stride]);
  }

  /// Reads the nearest chunk that exists, so that no branch stands between a thread's loads.
  [[nodiscard]] HEDDLE_DEVICE uint4 read(const HeadsView& tensor, int key) const {
    const uint16_t* row = tensor.row<uint16_t>(batch, head, smaller(key, tensor.rows - 1));
    return *reinterpret_cast<const uint4*>(row + smaller(channel, tensor.columns - kChunk));
  }

  [[nodiscard]] HEDDLE_DEVICE float* means() const { return params.key_means.row<float>(batch, head, 0) + channel; }
};

template <typename T>
HEDDLE_DEVICE float channel_of(const uint4& chunk, int channel) {
  const float2 pair = unpack_pair<T>(reinterpret_cast<const uint32_t*>(&chunk)[channel / 2]);
  return channel % 2 == 0 ? pair.x : pair.y;
}

/// Cuts the keys into equal runs, and averages the first key of each that is not padding.
template <typename T>
__global__ void __launch_bounds__(kThreads) sage_key_means_kernel(const __grid_constant__ Params params) {
  const Reader reader(params, block_index());
  const int group = thread_index() / kRowThreads;
  const int spacing = ceil_div(reader.length, kKeys);
  uint4 chunks[kThreadKeys];
  bool is_real[kThreadKeys];
#pragma unroll
  for (int n = 0; n < kThreadKeys; ++n) {
    int key = ((n * kRowGroups) + group) * spacing;
    const int last = smaller(key + spacing, reader.length) - 1;
#pragma unroll 1
    while (key < last && !reader.is_real(key)) ++key;
    is_real[n] = reader.is_real(key);
    chunks[n] = reader.read(params.key, key);
  }
  Vector<float, kChunk> sum{};
  int count = 0;
#pragma unroll
  for (int n = 0; n < kThreadKeys; ++n) {
    for (int i = 0; i < kChunk; ++i) sum.values[i] += is_real[n] ? channel_of<T>(chunks[n], i) : 0;
    count += is_real[n] ? 1 : 0;
  }
  __shared__ Vector<float, kChunk> sums[kRowGroups][kRowThreads];
  __shared__ int counts[kRowGroups];
  sums[group][thread_index() % kRowThreads] = sum;
  if (reader.channel == 0) counts[group] = count;
  __syncthreads();
  if (group > 0 || reader.channel >= params.key.columns) return;
  for (int other = 1; other < kRowGroups; ++other) {
    for (int i = 0; i < kChunk; ++i) sum.values[i] += sums[other][thread_index()].values[i];
    count += counts[other];
  }
  for (int i = 0; i < kChunk; ++i) reader.means()[i] = sum.values[i] / static_cast<float>(larger(count, 1));
}

/// Quantizes the keys of a block's tile, or its values. A thread has eight tokens that share a scale, and make two
/// words of a row of FP8 values.
template <typename C, bool kOfKeys>
class Quantizer {
 public:
  using Quantized = std::conditional_t<kOfKeys, typename C::Keys, typename C::Values>;

  HEDDLE_DEVICE Quantizer(const Params& params, int tile)
      : params_(params),
        reader_(params, tile / ceil_div(params.key.rows, kKeys)),
        start_(tile % ceil_div(params.key.rows, kKeys) * kKeys) {}

  HEDDLE_DEVICE void run() {
    if (start_ >= reader_.length) return;
    load();
    const float scale = find_scale();
    auto& quantized = hopper::shared_storage<Quantized>();
    write(quantized, __fdividef(1, scale));
    __syncthreads();
    const KeyTile<C> tile(params_, reader_.batch, reader_.head, start_);
    auto* const target = reinterpret_cast<uint4*>(kOfKeys ? tile.keys : tile.values);
#pragma unroll
    for (int i = 0; i < sizeof(Quantized) / sizeof(uint4); i += kThreads) {
      target[i + thread_index()] = reinterpret_cast<const uint4*>(&quantized)[i + thread_index()];
    }
    Scales& scales = *reinterpret_cast<Scales*>(tile.scales);
    if (reader_.channel == 0 && group_ < kScales) (kOfKeys ? scales.keys[group_] : scales.values) = scale;
  }

 private:
  static constexpr int kScales = kOfKeys ? 4 : 1;

  [[nodiscard]] HEDDLE_DEVICE int row(int number) const {
    return (group_ / 4 * 32) + (number / 2 * 8) + (group_ % 4 * 2) + (number % 2);
  }

  /// Loads the tokens, and subtracts the mean from keys. Padding becomes zeros.
  HEDDLE_DEVICE void load() {
    const HeadsView& tensor = kOfKeys ? params_.key : params_.value;
    const bool has_channels = reader_.channel < tensor.columns;
    uint4 chunks[kThreadKeys];
#pragma unroll
    for (int n = 0; n < kThreadKeys; ++n) chunks[n] = reader_.read(tensor, start_ + row(n));
    const auto means = kOfKeys && has_channels ? load_vector<float, kChunk>(reader_.means()) : Vector<float, kChunk>{};
#pragma unroll
    for (int n = 0; n < kThreadKeys; ++n) {
      const bool is_real = has_channels && reader_.is_real(start_ + row(n));
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        values_[n][i] = is_real ? channel_of<typename C::Element>(chunks[n], i) - means.values[i] : 0;
      }
    }
  }

  HEDDLE_DEVICE float find_scale() {
    __shared__ float magnitudes[kRowGroups];
    Magnitude magnitude;
#pragma unroll
    for (int i = 0; i < kThreadKeys * kChunk; ++i) magnitude.include(values_[i / kChunk][i % kChunk]);
    magnitude.include_lanes(kRowThreads);
    if (reader_.channel == 0) magnitudes[group_] = magnitude.value();
    __syncthreads();
#pragma unroll
    for (int first = 0; first < kRowGroups; first += kScales) magnitude.include(magnitudes[first + (group_ % kScales)]);
    if (kOfKeys) return magnitude.value() * (1 / kLargestInt8);
    // A power of four costs floats no digits. It is mostly the same as the last tile's, which spares the accumulator a
    // rescaling.
    return exp2f(2 * ceilf(__log2f(magnitude.value() * (1 / kLargestFp8)) / 2));
  }

  HEDDLE_DEVICE void write(Quantized& tile, float factor) {
    const int channel = reader_.channel;
    const auto at = [&](int n, int i) { return values_[n][i] * factor; };
    if (channel >= C::kHeadDim) return;
#pragma unroll
    for (int n = 0; n < kThreadKeys; n += !kOfKeys && C::kFp8Values ? 4 : 1) {
      if constexpr (kOfKeys) {
        const auto word = [&](int i) { return hopper::pack_int8(at(n, i), at(n, i + 1), at(n, i + 2), at(n, i + 3)); };
        reinterpret_cast<uint2*>(&tile.chunk(row(n), channel / 16))[channel / 8 % 2] = {word(0), word(4)};
      } else if constexpr (C::kFp8Values) {
#pragma unroll
        for (int i = 0; i < kChunk; ++i) {
          reinterpret_cast<uint32_t*>(&tile.chunk(channel + i, row(n) / 16))[group_ % 4] =
              hopper::pack_fp8(at(n, i), at(n + 1, i), at(n + 2, i), at(n + 3, i));
        }
      } else {
        const auto pair = [&](int i) { return pack_pair<__half>(at(n, i), at(n, i + 1)); };
        tile.chunk(row(n), channel / kChunk) = {pair(0), pair(2), pair(4), pair(6)};
      }
    }
  }

  const Params& params_;
  Reader reader_;
  int start_;
  int group_ = thread_index() / kRowThreads;
  float values_[kThreadKeys][kChunk];
};

template <typename C>
__global__ void __launch_bounds__(kThreads, 2) sage_quantize_kernel(const __grid_constant__ Params params) {
  if (block_index() == 0 && thread_index() == 0) *params.work_counter = 0;
  const int tile = block_index() / 2;
  block_index() % 2 == 0 ? Quantizer<C, true>(params, tile).run() : Quantizer<C, false>(params, tile).run();
}

int64_t count_tiles(const Params& params) {
  return int64_t{params.geometry.batch_key_heads()} * ceil_div(params.key.rows, kKeys);
}

}  // namespace

int64_t key_tile_bytes(const Params& params) {
  int64_t bytes = 0;
  with_config(params, [&]<typename C>() { bytes = count_tiles(params) * KeyTile<C>::kBytes; });
  return bytes;
}

void estimate_key_means(const Params& params, cudaStream_t stream) {
  with_16_bit_type(params.type, [&]<typename T>() {
    launch("sage's key means", sage_key_means_kernel<T>, {params.geometry.batch_key_heads(), kThreads}, stream, params);
  });
}

void quantize(const Params& params, cudaStream_t stream) {
  with_config(params, [&]<typename C>() {
    const Grid grid{2 * count_tiles(params), kThreads, std::max(sizeof(typename C::Keys), sizeof(typename C::Values))};
    launch("sage's quantization", sage_quantize_kernel<C>, grid, stream, params);
  });
}

}  // namespace heddle::cuda::attention::sage
