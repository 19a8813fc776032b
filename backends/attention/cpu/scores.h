#pragma once

// Which tiles of scores `tiled` visits, and what is added to them or dropped.

#include <heddle/backends/attention/cpu/matrix.h>
#include <heddle/backends/attention/geometry.h>

namespace heddle::backends::tiled {

/// How a call is cut into tiles, and into tasks for threads. A task has one key head of one batch entry, and all of the
/// tiles of queries that read it. Where those are too few for the threads, it has a part of the queries.
struct Tiling {
  explicit Tiling(const AttentionCall& call);

  cuda::attention::Geometry geometry;
  int queries;  ///< in a tile
  int keys;
  int64_t key_heads;
  int64_t parts;

  [[nodiscard]] int key_tiles() const { return cuda::ceil_div(geometry.max_keys, keys); }
  [[nodiscard]] int64_t tasks() const { return geometry.sequences * key_heads * parts; }

  /// The first of a task's keys.
  [[nodiscard]] Tokens keys_of(int64_t task) const { return {task / parts / key_heads, task / parts % key_heads, 0}; }

  /// Calls `visit(tokens)` for each of a task's tiles of queries. Parts take turns, which evens out a causal call.
  template <typename Visit>
  void for_each_query_tile(int64_t task, Visit visit) const {
    const Tokens own = keys_of(task);
    const int64_t tiles = cuda::ceil_div(geometry.max_queries, queries);
    for (int64_t n = task % parts; n < geometry.heads_per_key_head * tiles; n += parts) {
      visit(Tokens{own.batch, (own.head * geometry.heads_per_key_head) + (n / tiles),
                   static_cast<int>(n % tiles * queries)});
    }
  }
};

/// One thread's tile of scores.
class ScoreTile {
 public:
  ScoreTile(const AttentionCall& call, const Tiling& tiling);

  Matrix scores;
  Matrix dropout_factors;  ///< when the call has dropout

  /// For each tile of keys of which `queries` see any, fills the above and calls `visit(tile)`.
  template <typename Visit>
  void for_each(Tokens queries, const Matrix& scaled_queries, const std::vector<Matrix>& keys, Visit visit) {
    const Sequence sequence = tiling_.geometry.sequence(static_cast<int>(queries.batch));
    const Range tiles = sequence.keys_seen_by({queries.first, queries.first + tiling_.queries}).in_tiles(tiling_.keys);
    for (int tile = tiles.begin; tile < tiles.end; ++tile) {
      if (compute(sequence, queries, tile * tiling_.keys, scaled_queries, keys[tile])) visit(tile);
    }
  }

 private:
  using Range = cuda::attention::Range;
  using Sequence = cuda::attention::Sequence;

  bool compute(const Sequence& sequence, Tokens queries, int key, const Matrix& scaled_queries, const Matrix& keys);
  void fill_bias(const Sequence& sequence, Tokens queries, int key);

  const AttentionCall& call_;
  const Tiling& tiling_;
  Matrix bias_;  ///< -inf where a score is hidden
};

}  // namespace heddle::backends::tiled
