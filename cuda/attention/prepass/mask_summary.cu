// The prepass that sorts a mask's tiles into empty, full and partial ones, as FlexAttention's block mask does (Dong et
// al., 2024), and packs their bits.

#include <heddle/cuda/attention/launch.h>
#include <heddle/cuda/ptx/warp/mask_entry.cuh>
#include <heddle/cuda/runtime/launch.cuh>

namespace heddle::cuda::attention {
namespace {

// A block has one thread for each word of a tile.
constexpr int kThreads = 64;

template <typename Entry>
HEDDLE_DEVICE TileFlags flags_of(Entry entry) {
  if (hides(entry)) return kPartial;
  return addend(entry) == 0 ? kVisible : kVisible | kBiased;
}

/// Returns whether all entries of the warp have the same bits, as they do in most tiles of most masks.
template <typename T>
HEDDLE_DEVICE bool are_all_alike(const Vector<T, 8> (&entries)[8]) {
  uint64_t words[sizeof(entries) / sizeof(uint64_t)];
  memcpy(words, entries, sizeof(entries));
  const uint64_t first = __shfl_sync(kAllLanes, words[0], 0);
  uint64_t differences = sizeof(T) == 8 ? 0 : (first ^ (first >> (sizeof(T) % 8 * 8))) << (sizeof(T) % 8 * 8);
#pragma unroll
  for (const uint64_t word : words) differences |= word ^ first;
  return __all_sync(kAllLanes, differences == 0);
}

/// Returns the word of `visible` that thread (a, c) writes, and adds to `flags`.
template <typename T>
HEDDLE_DEVICE uint64_t pack_bits(const Vector<T, 8> (&entries)[8], int c, TileFlags& flags) {
  uint64_t words[8] = {};  // The bits of key 8c + b are in words[b].
#pragma unroll
  for (int i = 0; i < 64; ++i) {
    const TileFlags entry = flags_of(entries[i / 8].values[i % 8]);
    words[i % 8] |= uint64_t{entry & kVisible} << (i / 8 * 8);
    flags |= entry;
  }

  // The eight threads of a row merge their bits, each round halving the words that a thread holds.
#pragma unroll
  for (uint64_t& word : words) word <<= c;
#pragma unroll
  for (int held = 4; held > 0; held /= 2) {
    const bool upper = (c & held) != 0;
#pragma unroll
    for (int b = 0; b < held; ++b) {
      const uint64_t received = __shfl_xor_sync(kAllLanes, upper ? words[b] : words[b + held], held);
      words[b] = (upper ? words[b + held] : words[b]) | received;
    }
  }
  return words[0];
}

template <typename T>
__global__ void __launch_bounds__(kThreads, 1) summarize_mask_kernel(const HeadsView mask, MaskTile* tiles) {
  const int key_tiles = ceil_div(mask.columns, kMaskTile);
  const int query_tiles = ceil_div(mask.rows, kMaskTile);
  const int first_key = block_index() % key_tiles * kMaskTile;
  const int first_query = block_index() / key_tiles % query_tiles * kMaskTile;
  const int batch_head = block_index() / key_tiles / query_tiles;

  // Thread (a, c) reads keys 8c to 8c + 7 of every eighth row.
  const int a = thread_index() / 8;
  const int c = thread_index() % 8;
  Vector<T, 8> entries[8];
  const auto row = [&](int i) {
    return mask.row<const T>(batch_head / mask.heads, batch_head % mask.heads,
                             smaller(first_query + (8 * i) + a, mask.rows - 1));
  };
  const int key = first_key + (8 * c);
  if (mask.row_stride % 8 == 0 && has_aligned_entries(mask, row(0), key)) {
    // With no branch between them, all loads are in flight together.
#pragma unroll
    for (int i = 0; i < 8; ++i) entries[i] = load_vector<T, 8>(row(i) + key);
  } else {
#pragma unroll
    for (int i = 0; i < 8; ++i) entries[i] = read_mask_entries(mask, row(i), key);
  }
  TileFlags flags = flags_of(entries[0].values[0]);
  MaskTile& tile = tiles[block_index()];
  tile.visible[a][c] = are_all_alike(entries) ? (flags == kPartial ? 0 : ~uint64_t{0}) : pack_bits(entries, c, flags);

  __shared__ TileFlags warp_flags[kThreads / kWarpSize];
  flags = __reduce_or_sync(kAllLanes, flags);
  if (lane_index() == 0) warp_flags[thread_index() / kWarpSize] = flags;
  __syncthreads();
  if (thread_index() == 0) tile.flags = warp_flags[0] | warp_flags[1];
}

}  // namespace

void summarize_mask(const HeadsView& mask, ElementType type, MaskTile* tiles, cudaStream_t stream) {
  const int64_t count =
      int64_t{mask.batch} * mask.heads * ceil_div(mask.rows, kMaskTile) * ceil_div(mask.columns, kMaskTile);
  const auto run = [&]<typename T>() {
    launch("attention's mask summary kernel", summarize_mask_kernel<T>, {.blocks = count, .threads = kThreads}, stream,
           mask, tiles);
  };
  if (type == ElementType::kBool) {
    run.operator()<uint8_t>();
  } else if (type == ElementType::kFloat64) {
    run.operator()<double>();
  } else {
    with_float_type(type, run);
  }
}

}  // namespace heddle::cuda::attention
