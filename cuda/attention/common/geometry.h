#pragma once

// The geometry says which keys each query sees, before any mask tensor. It covers sequence lengths, packed (varlen)
// sequences, and the band that causality and sliding windows leave around the diagonal.

#include <heddle/cuda/runtime/portable.h>

namespace heddle::cuda::attention {

/// Lengths stay below this, so that sums of a position, a shift and a window fit in an int.
inline constexpr int kMaxLength = 1 << 28;

/// A window of this size reaches every key from every query.
inline constexpr int kUnbounded = 2 * kMaxLength;

/// Backward's per-query buffers give each sequence a multiple of this many rows: the tallest tile that reads them.
inline constexpr int kQueryPadding = 128;

/// The interval [begin, end), which is empty when end <= begin.
struct Range {
  int begin;
  int end;

  [[nodiscard]] HEDDLE_HOST_DEVICE bool empty() const { return end <= begin; }
  [[nodiscard]] HEDDLE_HOST_DEVICE int size() const { return end - begin; }
  /// Returns the tiles of `size` that the range touches.
  [[nodiscard]] HEDDLE_HOST_DEVICE Range in_tiles(int size) const {
    return empty() ? Range{0, 0} : Range{begin / size, ceil_div(end, size)};
  }
};

/// A Sequence is one batch entry, or one sequence of a packed (varlen) batch. Positions count from its own start.
struct Sequence {
  int index;         ///< its number in masks and in dropout
  int batch;         ///< its batch index in the tensors: 0 when packed
  int query_offset;  ///< its first row in the tensors
  int key_offset;
  int padded_offset;  ///< its first row in backward's per-query buffers
  int query_length;
  int key_length;  ///< the keys that can be seen
  int key_rows;    ///< the keys that it owns, those past `key_length` included
  int shift;       ///< query q lines up with key q + shift
  int lowest;      ///< query q sees keys q + lowest to q + highest
  int highest;

  /// Returns the keys that some of these queries see.
  [[nodiscard]] HEDDLE_HOST_DEVICE Range keys_seen_by(Range queries) const {
    const int last = smaller(queries.end, query_length) - 1;
    if (last < queries.begin) return {0, 0};
    return {larger(queries.begin + lowest, 0), smaller(last + highest + 1, key_length)};
  }

  /// Returns the queries that see some of these keys.
  [[nodiscard]] HEDDLE_HOST_DEVICE Range queries_seeing(Range keys) const {
    const int last = smaller(keys.end, key_length) - 1;
    if (last < keys.begin) return {0, 0};
    return {larger(keys.begin - highest, 0), smaller(last - lowest + 1, query_length)};
  }

  [[nodiscard]] HEDDLE_HOST_DEVICE bool sees_any(Range queries, Range keys) const {
    const Range seen = keys_seen_by(queries);
    return larger(seen.begin, keys.begin) < smaller(seen.end, keys.end);
  }

  /// Returns whether each of these queries that exists sees each of these keys.
  [[nodiscard]] HEDDLE_HOST_DEVICE bool sees_all(Range queries, Range keys) const {
    const int last = smaller(queries.end, query_length) - 1;
    return keys.end <= key_length && keys.begin >= last + lowest && keys.end - 1 <= queries.begin + highest;
  }
};

struct Geometry {
  int sequences = 0;
  int heads = 0;
  int heads_per_key_head = 1;
  int max_queries = 0;  ///< the most queries in one sequence
  int max_keys = 0;
  int query_rows = 0;  ///< the rows of the query tensor: all tokens when packed
  int key_rows = 0;

  const int* key_lengths = nullptr;   ///< [sequences], optional
  const int* query_starts = nullptr;  ///< [sequences + 1], when packed: varlen's cu_seqlens
  const int* key_starts = nullptr;

  int window_left = kUnbounded;
  int window_right = kUnbounded;  ///< 0 is causal
  bool bottom_right = false;
  int shift = 0;  ///< is added to each sequence's own

  [[nodiscard]] HEDDLE_HOST_DEVICE bool is_packed() const { return query_starts != nullptr; }

  /// Returns whether the first keys are seen by all queries, and the last by few.
  [[nodiscard]] bool is_triangular() const {
    return window_right != kUnbounded && window_left >= max_keys / 2 && max_queries > max_keys / 2;
  }

  /// Returns the most keys that this many neighbouring queries see together.
  [[nodiscard]] int most_seen_keys(int queries) const {
    return smaller(max_keys, queries + smaller(window_left, max_keys) + smaller(window_right, max_keys));
  }

  /// Returns a guess at the length of the sequence that the average query is in.
  [[nodiscard]] int typical_queries() const {
    return is_packed() ? smaller(max_queries, 2 * (query_rows / sequences)) : max_queries;
  }

  /// Returns the number of (sequence, query head) pairs.
  [[nodiscard]] HEDDLE_HOST_DEVICE int batch_heads() const { return sequences * heads; }

  /// Returns the number of (sequence, key head) pairs.
  [[nodiscard]] HEDDLE_HOST_DEVICE int batch_key_heads() const { return sequences * (heads / heads_per_key_head); }

  /// Returns how many rows each head has in backward's per-query buffers.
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
    s.shift = shift + (bottom_right ? s.key_length - s.query_length : 0);
    s.lowest = s.shift - window_left;
    s.highest = s.shift + window_right;
    return s;
  }
};

}  // namespace heddle::cuda::attention
