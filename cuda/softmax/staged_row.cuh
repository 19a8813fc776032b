#pragma once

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
      if (!is_staged(number)) return;
      for (int i = 0; i < kChunk; i += kPiece) start_copy(slot(number).values + i, column + i);
    });
  }

  /// After `wait_for_staging`. Zeros outside the row.
  [[nodiscard]] HEDDLE_DEVICE Chunk<float> read(int number, int column) const {
    if (team_.is_whole(column)) {
      return is_staged(number) ? load_floats<T, kChunk>(slot(number).values, 0) : load_floats<T, kChunk>(row_, column);
    }
    const T* const source = is_staged(number) ? slot(number).values : row_ + column;
    Chunk<float> chunk;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      chunk.values[i] = column + i >= 0 && column + i < team_.columns() ? static_cast<float>(source[i]) : 0;
    }
    return chunk;
  }

  /// The same for a regular row, unconverted.
  [[nodiscard]] HEDDLE_DEVICE Chunk<T> staged(int number) const { return load_vector<T, kChunk>(slot(number).values); }

 private:
  static constexpr int kPiece = sizeof(T) == 4 ? kChunk / 2 : kChunk;

  /// A piece may begin in the row before. It stops at this row's end, which may be the array's.
  HEDDLE_DEVICE void start_copy(T* target, int column) const {
    constexpr int kBytes = kPiece * sizeof(T);
    const int bytes = team_.is_regular() ? kBytes : clamped(team_.columns() - column, 0, kPiece) * sizeof(T);
    if constexpr (kBytes == 16) {
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(target)), "l"(row_ + column),
                   "r"(bytes)
                   : "memory");
    } else {
      asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(shared_address(target)), "l"(row_ + column),
                   "r"(bytes)
                   : "memory");
    }
  }

  [[nodiscard]] HEDDLE_DEVICE bool is_staged(int number) const { return team_.is_regular() || number < team_.staged(); }
  [[nodiscard]] HEDDLE_DEVICE Chunk<T>& slot(int number) const { return slots_[number * blockDim.x]; }

  const Team& team_;
  const T* row_;
  Chunk<T>* slots_;
};

HEDDLE_DEVICE void wait_for_staging() { asm volatile("cp.async.wait_all;" ::: "memory"); }

}  // namespace heddle::cuda::softmax
