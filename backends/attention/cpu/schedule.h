#pragma once

// How `tiled` cuts a call into tasks for threads, and each sequence into tiles.

#include <heddle/cuda/attention/common/geometry.h>

#include <cstdint>
#include <vector>

namespace heddle::backends::tiled {

using cuda::attention::Geometry;
using cuda::attention::Range;
using cuda::attention::Sequence;

/// A task has one key head of one sequence, and all the queries that read it. Where that would be more than a thread's
/// share of the call, it has a part of those queries.
struct Task {
  Sequence sequence;
  bool has_few_queries;  ///< Then a tile holds all the queries of the task, from several heads.
  int queries_per_tile;
  int keys_per_tile;
  Range keys;  ///< covers the keys that the sequence's queries see, and begins with a tile
  int parts;
  int key_head = 0;
  int part = 0;
  /// Each part has sums of its own for dK and dV. This is its first row in the buffers of those.
  int64_t first_sum = 0;

  [[nodiscard]] int tiles_per_head() const { return cuda::ceil_div(sequence.query_length, queries_per_tile); }
};

/// The tasks of a call, the longest first, so that the threads finish together.
class Schedule {
 public:
  /// `block_size` is a layout's, or 0. Splitting a head costs the backward pass memory, so it splits fewer of them.
  Schedule(const Geometry& geometry, int block_size, int threads, bool is_backward);

  [[nodiscard]] int64_t size() const { return starts_.back(); }
  [[nodiscard]] Task operator[](int64_t number) const;

  /// Returns the rows of all the parts' own sums.
  [[nodiscard]] int64_t sum_rows() const { return sum_rows_; }

 private:
  std::vector<Task> firsts_;        ///< the first task of each sequence
  std::vector<int64_t> starts_{0};  ///< their numbers, and then the count of tasks
  int64_t sum_rows_ = 0;
};

}  // namespace heddle::backends::tiled
