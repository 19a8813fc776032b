#pragma once

// Writes the dropout mask to a tensor, for the backends that hold scores in memory.

#include <heddle/cuda/dropout/bits.h>

struct CUstream_st;

namespace heddle::cuda::dropout {

/// A [batch_heads, rows, columns] box of the dropout mask, and where it lies in the call's whole mask.
struct MaskParams {
  const int64_t* seed = nullptr;
  Threshold threshold;
  bool* mask = nullptr;  ///< the result, contiguous
  int64_t batch_heads = 0;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t heads = 1;  ///< the heads that the box has of each batch entry
  int64_t all_heads = 1;
  int64_t first_batch_head = 0;
  int64_t first_row = 0;
  int64_t first_column = 0;
  const int64_t* gathered_columns = nullptr;  ///< optional: each column's position

  /// Fills columns `begin`, `begin + step`, ... of one line of the box, in the same way on the host and the device.
  HEDDLE_HOST_DEVICE void fill_line(int64_t line, int64_t begin, int64_t step) const {
    const int64_t batch_head = line / rows;
    const Stream stream(*seed, first_batch_head + (batch_head / heads * all_heads) + (batch_head % heads));
    const auto row = static_cast<uint32_t>(first_row + (line % rows));
    for (int64_t column = begin; column < columns; column += step) {
      const int64_t position = gathered_columns != nullptr ? gathered_columns[column] : first_column + column;
      mask[(line * columns) + column] = dropout::keeps(stream, threshold, row, static_cast<uint32_t>(position));
    }
  }
};

void fill_mask(const MaskParams& params, CUstream_st* stream);

}  // namespace heddle::cuda::dropout
