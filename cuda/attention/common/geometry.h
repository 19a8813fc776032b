#pragma once

// Which keys each query sees, before any mask tensor.

#include <heddle/cuda/runtime/portable.h>

namespace heddle::cuda::attention {

/// Lengths stay below this, so that sums of a position, a shift and a window fit in an int.
inline constexpr int kMaxLength = 1 << 28;

/// A window that reaches every key from every query.
inline constexpr int kUnbounded = 2 * kMaxLength;

/// Backward's per-query buffers give each sequence a multiple of this many rows: the tallest tile that reads them.
inline constexpr int kQueryPadding = 128;

/// [begin, end), empty when end <= begin.
struct Range {
  int begin;
  int end;

  [[nodiscard]] HEDDLE_HOST_DEVICE bool empty() const { return end <= begin; }
  [[nodiscard]] HEDDLE_HOST_DEVICE int size() const { return end - begin; }
  /// The tiles of `size` that it touches.
  [[nodiscard]] HEDDLE_HOST_DEVICE Range in_tiles(int size) const {
    return empty() ? Range{0, 0} : Range{begin / size, ceil_div(end, size)};
  }
};

/// One batch entry or packed sequence. Positions count from its own start.
struct Sequence {
  int index;         ///< for masks and dropout
  int batch;         ///< in the tensors: 0 when packed
  int query_offset;  ///< its first row in the tensors
  int key_offset;
  int padded_offset;  ///< its first row in backward's per-query buffers
  int query_length;
  int key_length;  ///< keys that can be seen
  int key_rows;    ///< keys that it owns, those past `key_length` included
  int shift;       ///< query q lines up with key q + shift
  int lowest;      ///< query q sees keys q + lowest to q + highest
  int highest;

  /// The keys that some of these queries see.
  [[nodiscard]] HEDDLE_HOST_DEVICE Range keys_seen_by(Range queries) const {
    const int last = smaller(queries.end, query_length) - 1;
    if (last < queries.begin) return {0, 0};
    return {larger(queries.begin + lowest, 0), smaller(last + highest + 1, key_length)};
  }

  /// The queries that see some of these keys.
  [[nodiscard]] HEDDLE_HOST_DEVICE Range queries_seeing(Range keys) const {
    const int last = smaller(keys.end, key_length) - 1;
    if (last < keys.begin) return {0, 0};
    return {larger(keys.begin - highest, 0), smaller(last - lowest + 1, query_length)};
  }

  [[nodiscard]] HEDDLE_HOST_DEVICE bool sees_any(Range queries, Range keys) const {
    const Range seen = keys_seen_by(queries);
    return larger(seen.begin, keys.begin) < smaller(seen.end, keys.end);
  }

  /// Whether each of these queries that exists sees each of these keys.
  [[nodiscard]] HEDDLE_HOST_DEVICE bool sees_all(Range queries, Range keys) const {
    const int last = smaller(queries.end, query_length) - 1;
    return keys.end <= key_length && keys.begin >= last + lowest && keys.end - 1 <= queries.begin + highest;
  }
};

struct Geometry {
  int sequences = 0;
  int heads = 0;
  int heads_per_key_head = 1;
  int max_queries = 0;  ///< of one sequence
  int max_keys = 0;
  int query_rows = 0;  ///< of the tensors: all tokens when packed
  int key_rows = 0;

  const int* key_lengths = nullptr;   ///< [sequences], optional
  const int* query_starts = nullptr;  ///< [sequences + 1], when packed
  const int* key_starts = nullptr;

  int window_left = kUnbounded;
  int window_right = kUnbounded;  ///< 0 is causal
  bool bottom_right = false;

  [[nodiscard]] HEDDLE_HOST_DEVICE bool is_packed() const { return query_starts != nullptr; }

  /// The key heads of all sequences.
  [[nodiscard]] HEDDLE_HOST_DEVICE int key_matrices() const { return sequences * (heads / heads_per_key_head); }

  /// Rows per head of backward's per-query buffers.
  [[nodiscard]] HEDDLE_HOST_DEVICE int padded_rows() const {
    const int tiles =
        is_packed() ? (query_rows / kQueryPadding) + sequences : sequences * ceil_div(max_queries, kQueryPadding);
    return tiles * kQueryPadding;
  }

  /// Lengths on the device are clamped here, so that bad ones cannot reach outside a tensor.
  [[nodiscard]] HEDDLE_HOST_DEVICE Sequence sequence(int index) const {
    Sequence s{};
    s.index = index;
    if (is_packed()) {
      s.query_offset = clamped(query_starts[index], 0, query_rows);
      s.key_offset = clamped(key_starts[index], 0, key_rows);
      s.query_length = clamped(clamped(query_starts[index + 1], 0, query_rows) - s.query_offset, 0, max_queries);
      s.key_length = s.key_rows = clamped(clamped(key_starts[index + 1], 0, key_rows) - s.key_offset, 0, max_keys);
      s.padded_offset = ((s.query_offset / kQueryPadding) + index) * kQueryPadding;
    } else {
      s.batch = index;
      s.query_length = max_queries;
      s.key_rows = max_keys;
      s.key_length = key_lengths != nullptr ? clamped(key_lengths[index], 0, max_keys) : max_keys;
      s.padded_offset = index * ceil_div(max_queries, kQueryPadding) * kQueryPadding;
    }
    s.shift = bottom_right ? s.key_length - s.query_length : 0;
    s.lowest = s.shift - window_left;
    s.highest = s.shift + window_right;
    return s;
  }
};

}  // namespace heddle::cuda::attention
