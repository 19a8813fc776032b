#pragma once

#include <cuda.h>
#include <heddle/cuda/runtime/heads_view.h>

namespace heddle::cuda::hopper {

/// The 16-bit values in one swizzled row of 128 bytes.
inline constexpr int kPanelColumns = 64;

/// The most that one copy loads.
inline constexpr int kMaxBoxRows = 256;

/// Describes a 16-bit tensor to TMA, for loads of [tile_rows, kPanelColumns] boxes. Its address and strides must be
/// multiples of 16 bytes.
CUtensorMap tensor_map(const HeadsView& tensor, int tile_rows);

}  // namespace heddle::cuda::hopper
