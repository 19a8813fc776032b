// The mainloops of `tiled` on GEMMs. A tile of scores has a row for each key and a column for each query, so that the
// softmax runs along the queries and no sum crosses a vector's lanes.

#include <heddle/backends/attention/cpu/online_softmax.h>
#include <heddle/backends/attention/cpu/scores.h>

#include <cstring>
#include <span>
#include <utility>

namespace heddle::backends::tiled {
namespace {

using enum Along;

struct QueryTile {
  int head;
  Range queries;

  /// Returns those of its rows in a tensor that the sequence owns.
  [[nodiscard]] Tokens in(const Heads& tensor, const Task& task) const {
    return queries_of(tensor, task, head).slice(queries.begin, queries.size());
  }
};

/// The parts of a key head take its tiles in turns, which evens out a causal call.
template <typename Visit>
void for_each_query_tile(const Pass& pass, const Task& task, Visit visit) {
  const int64_t group = pass.geometry.heads_per_key_head;
  const int64_t tiles = task.tiles_per_head();
  for (int64_t n = task.part; n < group * tiles; n += task.parts) {
    const auto first = static_cast<int>(n % tiles * task.queries_per_tile);
    visit(QueryTile{static_cast<int>((task.key_head * group) + (n / tiles)), {first, first + task.queries_per_tile}});
  }
}

/// Returns the first key from `key` on that the layout shows to a tile of queries, or `end` if none comes before that.
int next_key_in_layout(const Pass& pass, const Task& task, const QueryTile& tile, int key, int end) {
  if (!pass.layout.defined() || key >= end) return key;
  const int size = pass.block_size;
  const std::byte* const row = pass.layout.at(task.sequence.index, tile.head, tile.queries.begin / size);
  const void* const visible = std::memchr(row + (key / size), 1, cuda::ceil_div(end, size) - (key / size));
  return visible == nullptr ? end
                            : std::max(key, static_cast<int>(static_cast<const std::byte*>(visible) - row) * size);
}

/// Moves `scores` to each tile in which the queries see a key, and calls `visit` with its first row in `task.keys`.
template <typename Visit>
void for_each_key_tile(const Pass& pass, const Task& task, const QueryTile& tile, ScoreTile& scores, Visit visit) {
  const int side = task.keys_per_tile;
  const Range seen = task.sequence.keys_seen_by(tile.queries);
  if (seen.empty()) return;
  const auto next = [&](int key) { return next_key_in_layout(pass, task, tile, key, seen.end); };
  for (int key = next(seen.begin / side * side); key < seen.end; key = next(key + side)) {
    if (scores.move_to(task.sequence, {tile.head, tile.head + 1}, tile.queries, {key, key + side})) {
      visit(key - task.keys.begin);
    }
  }
}

/// A tile of keys in float32, in the forms that the GEMMs take. The last three are for the backward pass.
struct KeyTile {
  static constexpr int kEmpty = -1;

  int first = kEmpty;  ///< its first row in `task.keys`
  Matrix keys;
  Matrix values;
  Matrix key_columns;
  Matrix grad_keys;
  Matrix grad_values;
};

/// Holds the tiles that a task has loaded for its later queries. A tile that no query sees is never loaded.
class KeyCache {
 public:
  void start(const Pass& pass, const Task& task) {
    // A lone tile of queries reads each key once, so one place serves all of them and stays in the processor's cache.
    const bool is_read_once = pass.geometry.heads_per_key_head == 1 && task.tiles_per_head() == 1;
    side_ = task.keys_per_tile;
    used_ = is_read_once ? 1 : cuda::ceil_div(task.keys.size(), side_);
    if (used_ > std::ssize(tiles_)) tiles_.resize(used_);
    for (KeyTile& tile : in_use()) tile.first = KeyTile::kEmpty;
  }

  [[nodiscard]] std::span<KeyTile> in_use() { return std::span(tiles_).first(used_); }
  [[nodiscard]] KeyTile& place_of(int first) { return tiles_[first / side_ % used_]; }

 private:
  std::vector<KeyTile> tiles_;
  int side_ = 0;
  int used_ = 0;
};

void compute_scores(ScoreTile& tile, const Matrix& keys, const Matrix& scaled_queries) {
  // Up to head size 256 two runs are accurate enough, and more cost a tenth of the time at 128.
  tile.scores.set_product(keys, scaled_queries, std::clamp<int64_t>((keys.columns() + 1) / 2, 32, 128));
  tile.modify();
}

struct ManyQueriesForward {
  const Pass& pass;
  ScoreTile tile{pass, kColumns};
  KeyCache cache;
  OnlineSoftmax softmax;
  Matrix queries;
  Matrix output;

  void operator()(const Task& task) {
    cache.start(pass, task);
    softmax.reshape(1, task.queries_per_tile);
    queries.reshape(pass.query.channels, task.queries_per_tile);
    output.reshape(pass.value.channels, task.queries_per_tile);
    for_each_query_tile(pass, task, [&](const QueryTile& own) { attend(task, own); });
  }

  const KeyTile& fetch(const Task& task, int first) {
    KeyTile& place = cache.place_of(first);
    if (std::exchange(place.first, first) == first) return place;
    const int side = task.keys_per_tile;
    place.keys.reshape(side, pass.key.channels).load(keys_of(pass.key, task).slice(first, side), kRows);
    place.values.reshape(pass.value.channels, side).load(keys_of(pass.value, task).slice(first, side), kColumns);
    return place;
  }

  void attend(const Task& task, const QueryTile& own) {
    queries.load(own.in(pass.query, task), kColumns, pass.scale);
    output.fill(0);
    softmax.start(0, task.queries_per_tile, pass.sink_of(own.head));
    for_each_key_tile(pass, task, own, tile, [&](int first) {
      const KeyTile& loaded = fetch(task, first);
      compute_scores(tile, loaded.keys, queries);
      softmax.exponentiate(tile.scores, kColumns);
      tile.drop(tile.scores);
      output.scale(softmax.factors, kColumns);
      output.add_product(loaded.values, tile.scores);
    });
    softmax.finish();
    output.scale(softmax.factors, kColumns);
    output.store(own.in(pass.output, task), kColumns);
    softmax.max.store(own.in(pass.shift, task), kColumns);
    softmax.sum.store(own.in(pass.log_sum, task), kColumns);
  }
};

struct ManyQueriesBackward {
  const Pass& pass;
  ScoreTile tile{pass, kColumns};
  KeyCache cache;
  int written = 0;  ///< the rows of `task.keys` whose gradients are written
  SoftmaxGradient softmax;
  Matrix grad_scores;
  Matrix queries;
  Matrix query_rows;
  Matrix grad_queries;
  Matrix outputs;
  Matrix grad_outputs;
  Matrix grad_output_rows;

  void operator()(const Task& task) {
    cache.start(pass, task);
    written = 0;
    for_each_query_tile(pass, task, [&](const QueryTile& own) { differentiate(task, own); });
    for (KeyTile& place : cache.in_use()) write_gradients(task, place);
    write_zeros_until(task, task.keys.size());
  }

  void write_zeros_until(const Task& task, int end) const {
    if (written >= end) return;
    for (const KeyGradient* gradient : {&pass.grad_key, &pass.grad_value}) {
      if (gradient->defined()) set_to_zero(gradient->rows_of(task).slice(written, end - written));
    }
  }

  /// Tiles come here in the order of their keys, so the rows between two of them are those that no query saw.
  void write_gradients(const Task& task, KeyTile& place) {
    if (place.first == KeyTile::kEmpty) return;
    write_zeros_until(task, place.first);
    const auto write = [&](Matrix& source, const KeyGradient& gradient) {
      if (gradient.defined()) source.store(gradient.rows_of(task).slice(place.first, task.keys_per_tile), kRows);
    };
    write(place.grad_keys, pass.grad_key);
    write(place.grad_values, pass.grad_value);
    written = place.first + task.keys_per_tile;
  }

  KeyTile& fetch(const Task& task, int first) {
    KeyTile& place = cache.place_of(first);
    if (place.first == first) return place;
    write_gradients(task, place);
    place.first = first;
    const int side = task.keys_per_tile;
    place.keys.reshape(side, pass.key.channels).load(keys_of(pass.key, task).slice(first, side), kRows);
    place.values.reshape(side, pass.value.channels).load(keys_of(pass.value, task).slice(first, side), kRows);
    copy(place.keys.tokens(), place.key_columns.reshape(pass.key.channels, side).tokens(kColumns));
    place.grad_keys.reshape(side, pass.key.channels).fill(0);
    place.grad_values.reshape(side, pass.value.channels).fill(0);
    return place;
  }

  void load(const Task& task, const QueryTile& own) {
    const int side = task.queries_per_tile;
    query_rows.reshape(side, pass.query.channels).load(own.in(pass.query, task), kRows, pass.scale);
    grad_output_rows.reshape(side, pass.value.channels).load(own.in(pass.grad_output, task), kRows);
    outputs.reshape(pass.value.channels, side).load(own.in(pass.output, task), kColumns);
    copy(query_rows.tokens(), queries.reshape(pass.query.channels, side).tokens(kColumns));
    copy(grad_output_rows.tokens(), grad_outputs.reshape(pass.value.channels, side).tokens(kColumns));
    softmax.reshape(1, side);
    softmax.shift.load(own.in(pass.shift, task), kColumns);
    softmax.log_sum.load(own.in(pass.log_sum, task), kColumns);
    pass.grad_lse.defined() ? softmax.delta.load(own.in(pass.grad_lse, task), kColumns, -1) : softmax.delta.fill(0);
    softmax.start(outputs, grad_outputs, kColumns);
  }

  void differentiate(const Task& task, const QueryTile& own) {
    load(task, own);
    grad_queries.reshape(queries.rows(), queries.columns()).fill(0);
    for_each_key_tile(pass, task, own, tile, [&](int first) {
      KeyTile& loaded = fetch(task, first);
      compute_scores(tile, loaded.keys, queries);
      softmax.recover_probabilities(tile.scores, kColumns);
      // In longer runs, dP would lose the digits that are left when delta is subtracted.
      grad_scores.set_product(loaded.values, grad_outputs, /*terms=*/32);
      tile.drop(grad_scores);
      softmax.differentiate(grad_scores, tile.scores, kColumns);
      tile.differentiate(grad_scores);
      tile.drop(tile.scores);
      if (pass.grad_value.defined()) loaded.grad_values.add_product(tile.scores, grad_output_rows);
      if (pass.grad_key.defined()) loaded.grad_keys.add_product(grad_scores, query_rows);
      if (pass.grad_query.defined()) grad_queries.add_product(loaded.key_columns, grad_scores);
    });
    if (pass.grad_query.defined()) grad_queries.store(own.in(pass.grad_query, task), kColumns, pass.scale);
  }
};

}  // namespace

Worker many_queries_forward(const Pass& pass) { return ManyQueriesForward{pass}; }
Worker many_queries_backward(const Pass& pass) { return ManyQueriesBackward{pass}; }

}  // namespace heddle::backends::tiled
