#pragma once

#include <heddle/cuda/runtime/portable.h>

#include <cstdint>

namespace heddle::cuda {

/// A view of a [batch, heads, rows, columns] tensor. Strides count elements, and are 0 along an axis that broadcasts.
struct HeadsView {
  void* data = nullptr;
  int batch = 0;
  int heads = 0;
  int rows = 0;
  int columns = 0;
  int64_t batch_stride = 0;
  int64_t head_stride = 0;
  int64_t row_stride = 0;
  int64_t column_stride = 1;

  [[nodiscard]] HEDDLE_HOST_DEVICE int64_t offset(int batch_index, int head, int row_index) const {
    return (batch_index * batch_stride) + (head * head_stride) + (row_index * row_stride);
  }

  [[nodiscard]] HeadsView transposed() const {
    return {data, batch, heads, columns, rows, batch_stride, head_stride, column_stride, row_stride};
  }

  template <typename T>
  [[nodiscard]] HEDDLE_HOST_DEVICE T* row(int batch_index, int head, int row_index) const {
    return static_cast<T*>(data) + offset(batch_index, head, row_index);
  }
};

}  // namespace heddle::cuda
