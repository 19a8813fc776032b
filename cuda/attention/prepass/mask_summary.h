#pragma once

// A mask summary is what the pre-pass keeps of a mask: the flags and the bits of each tile.

#include <heddle/cuda/runtime/portable.h>

#include <cstdint>

namespace heddle::cuda::attention {

/// Masks are summarized in square tiles of this side, which divides every kernel's tile.
inline constexpr int kMaskTile = 64;

/// Flags that say what a tile of scores holds. An empty tile has none, and is skipped. A full tile has kVisible alone,
/// and needs no mask code.
using TileFlags = uint32_t;
inline constexpr TileFlags kVisible = 1;   ///< Some score counts.
inline constexpr TileFlags kPartial = 2;   ///< The mask hides some score.
inline constexpr TileFlags kBiased = 4;    ///< The mask adds something other than 0 to some visible score.
inline constexpr TileFlags kBoundary = 8;  ///< The band or the end of the keys cuts the tile. No summary has this.
inline constexpr TileFlags kUnkept = 64;   ///< A `keep` hides some score. Only its own summary has this.

struct MaskTile {
  /// Bit `8 * (q / 8) + k / 8` of word [q % 8][k % 8] says whether query q sees key k. A lane of a tensor-core
  /// fragment then finds its bits in two words, whether its rows are queries or keys.
  uint64_t visible[8][8];
  TileFlags flags;
};

/// A view of a [batch, heads, query tiles, key tiles] array of MaskTile. A stride is 0 where the mask broadcasts.
struct MaskSummary {
  const MaskTile* tiles = nullptr;  ///< null without a mask
  int64_t batch_stride = 0;
  int64_t head_stride = 0;
  int query_tiles = 0;
  int key_tiles = 0;

  /// Returns the tile that holds a score. Positions past the end, as on an axis of size 1, get the last tile.
  [[nodiscard]] HEDDLE_HOST_DEVICE const MaskTile& at(int batch, int head, int query, int key) const {
    const int64_t row = smaller(query / kMaskTile, query_tiles - 1);
    return tiles[(batch * batch_stride) + (head * head_stride) + (row * key_tiles) +
                 smaller(key / kMaskTile, key_tiles - 1)];
  }
};

}  // namespace heddle::cuda::attention
