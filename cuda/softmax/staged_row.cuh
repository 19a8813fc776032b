#pragma once

#include <cuda_pipeline_primitives.h>
#include <heddle/cuda/softmax/team.cuh>

namespace heddle::cuda::softmax {

/// A thread's chunks of one array's row. As many as fit are copied to shared memory at once and read from there; the
/// rest of a longer row is read in place. No thread reads another's chunks, so nothing needs a barrier.
template <typename T>
class StagedRow {
 public:
  /// `bytes_before` is the size of an element of each array that is staged before this one.
  HEDDLE_DEVICE StagedRow(const Team& team, const void* array, int64_t start, int bytes_before)
      : team_(team), row_(static_cast<const T*>(array) + start) {
    extern __shared__ __align__(32) unsigned char storage[];
    slots_ =
        reinterpret_cast<Chunk<T>*>(storage + (blockDim.x * team.staged() * kChunk * bytes_before)) + thread_index();
  }

  HEDDLE_DEVICE void start_copies() const {
    team_.for_each_chunk(team_.visible(), [&](int number, int column) {
      if (!is_staged(number, column)) return;
      constexpr int kPiece = sizeof(Chunk<T>) < 16 ? sizeof(Chunk<T>) : 16;
      for (int i = 0; i < kChunk; i += kPiece / sizeof(T)) {
        __pipeline_memcpy_async(slot(number).values + i, row_ + column + i, kPiece);
      }
    });
  }

  /// Returns a chunk as floats, with zeros outside the row. It must follow `wait_for_staging`.
  [[nodiscard]] HEDDLE_DEVICE Chunk<float> read(int number, int column) const {
    if (team_.is_whole(column)) {
      return is_staged(number, column) ? load_floats<T, kChunk>(slot(number).values, 0)
                                       : load_floats<T, kChunk>(row_, column);
    }
    const T* const source = is_staged(number, column) ? slot(number).values : row_ + column;
    Chunk<float> chunk;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      chunk.values[i] = column + i >= 0 && column + i < team_.columns() ? static_cast<float>(source[i]) : 0;
    }
    return chunk;
  }

  /// Returns a chunk of a regular row, unconverted. It must follow `wait_for_staging` too.
  [[nodiscard]] HEDDLE_DEVICE Chunk<T> staged(int number) const { return load_vector<T, kChunk>(slot(number).values); }

 private:
  /// A partial chunk is staged with its neighbours from other rows, unless the array ends in it.
  [[nodiscard]] HEDDLE_DEVICE bool is_staged(int number, int column) const {
    return team_.is_regular() || (number < team_.staged() && team_.is_in_array(column));
  }
  [[nodiscard]] HEDDLE_DEVICE Chunk<T>& slot(int number) const { return slots_[number * blockDim.x]; }

  const Team& team_;
  const T* row_;
  Chunk<T>* slots_;
};

HEDDLE_DEVICE void wait_for_staging() { asm volatile("cp.async.wait_all;" ::: "memory"); }

}  // namespace heddle::cuda::softmax
