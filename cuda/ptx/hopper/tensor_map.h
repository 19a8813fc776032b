#pragma once

#include <cuda.h>
#include <heddle/cuda/runtime/heads_view.h>

namespace heddle::cuda::hopper {

/// One swizzled row of 128 bytes holds this many 16-bit values.
inline constexpr int kPanelColumns = 64;

/// One TMA copy loads at most this many rows.
inline constexpr int kMaxBoxRows = 256;

/// Describes a 16-bit tensor to TMA, for loads of [tile_rows, kPanelColumns] boxes. Its address and strides must be
/// multiples of 16 bytes.
CUtensorMap tensor_map(const HeadsView& tensor, int tile_rows);

}  // namespace heddle::cuda::hopper
