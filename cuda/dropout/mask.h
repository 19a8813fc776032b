#pragma once

// Dropout's decisions as a tensor, for the backends that hold scores in memory.

#include <heddle/cuda/dropout/bits.h>

struct CUstream_st;

namespace heddle::cuda::dropout {

/// A box of [matrices, rows, columns] decisions, and where it lies among all of a call's.
struct MaskParams {
  const int64_t* seed = nullptr;
  Threshold threshold;
  bool* keeps = nullptr;  ///< the result, contiguous
  int64_t matrices = 0;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t heads = 1;  ///< of each batch entry, in the box
  int64_t all_heads = 1;
  int64_t first_matrix = 0;
  int64_t first_row = 0;
  int64_t first_column = 0;
  const int64_t* gathered_columns = nullptr;  ///< optional: each column's position

  /// The same on the host and the device. Fills columns `begin`, `begin + step`, ... of one line of the box.
  HEDDLE_HOST_DEVICE void fill_line(int64_t line, int64_t begin, int64_t step) const {
    const int64_t matrix = line / rows;
    const Stream stream(*seed, first_matrix + (matrix / heads * all_heads) + (matrix % heads));
    const auto row = static_cast<uint32_t>(first_row + (line % rows));
    for (int64_t column = begin; column < columns; column += step) {
      const int64_t position = gathered_columns != nullptr ? gathered_columns[column] : first_column + column;
      keeps[(line * columns) + column] = dropout::keeps(stream, threshold, row, static_cast<uint32_t>(position));
    }
  }
};

void fill_mask(const MaskParams& params, CUstream_st* stream);

}  // namespace heddle::cuda::dropout
