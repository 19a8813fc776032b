#pragma once

// What the pre-pass keeps of a mask.

namespace heddle::cuda {

/// Masks are summarized in square tiles of this side, which divides every kernel's tile.
inline constexpr int kMaskTile = 64;

/// 64-bit words per tile: one for each row's worth of bits, and two that hold the tile's kind and keep alignment.
inline constexpr int kMaskTileWords = kMaskTile + 2;

}  // namespace heddle::cuda
