#pragma once

#include <cuda.h>
#include <heddle/cuda/runtime/heads_view.h>

namespace heddle::cuda::hopper {

/// One swizzled row of 128 bytes holds this many 16-bit values.
inline constexpr int kPanelColumns = 64;

/// One TMA copy loads at most this many rows.
inline constexpr int kMaxBoxRows = 256;

/// Describes a 16-bit [batch, heads, rows, columns] tensor to TMA, so that each copy can name the row at which it
/// stops. What lies past that row is never read, and arrives as zeros.
///
/// TMA has one bound for each axis, so a copy shifts the tensor until its last row lies at the bound of the rows. Two
/// further axes make that shift, and also select the head: together they hold a 64-bit offset, which wraps around when
/// it is negative. The descriptor's own address must stay the tensor's, since TMA touches it for a row out of bounds.
struct TensorMap {
  static constexpr int kUnitBytes = 16;   ///< Strides and offsets count these.
  static constexpr int kOffsetBits = 30;  ///< Each of the two axes has this many.

  CUtensorMap descriptor;
  int batch_stride;
  int head_stride;
  int row_stride;
  int rows;
};

/// A range of `count` rows of one head, from row `first`.
struct HeadRows {
  int batch;
  int head;
  int first;
  int count;
};

/// Describes a tensor for loads of [tile_rows, kPanelColumns] boxes. Its address and strides must be multiples of 16
/// bytes.
TensorMap tensor_map(const HeadsView& tensor, int tile_rows);

}  // namespace heddle::cuda::hopper
