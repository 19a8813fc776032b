// The mainloops of `tiled` for a sequence with few queries, as in decoding. A tile of scores has a row for each query
// of each head that shares the task's keys, so the keys and values stream past once, and nothing is transposed.

#include <heddle/backends/attention/cpu/online_softmax.h>
#include <heddle/backends/attention/cpu/scores.h>
#include <heddle/backends/attention/cpu/thin_products.h>

namespace heddle::backends::tiled {
namespace {

/// A task's queries, as the rows of a matrix.
class QueryRows {
 public:
  QueryRows(const Pass& pass, const Task& task) : task_(task) {
    const int64_t group = pass.geometry.heads_per_key_head;
    const auto first_of = [&](int part) {
      return static_cast<int>((task.key_head * group) + (group * part / task.parts));
    };
    heads_ = {first_of(task.part), first_of(task.part + 1)};
  }

  [[nodiscard]] Range heads() const { return heads_; }
  [[nodiscard]] int64_t per_head() const { return task_.sequence.query_length; }
  [[nodiscard]] int64_t first_row_of(int head) const { return (head - heads_.begin) * per_head(); }
  [[nodiscard]] int64_t count() const { return first_row_of(heads_.end); }

  /// Gives the matrix a row of zeros for each query.
  Matrix& clear(Matrix& matrix, int64_t columns) const {
    matrix.reshape(count(), columns).fill(0);
    return matrix;
  }

  void load(Matrix& matrix, const Heads& tensor, float factor = 1) const {
    for (int head = heads_.begin; head < heads_.end; ++head) {
      copy(queries_of(tensor, task_, head), matrix.tokens().slice(first_row_of(head), per_head()), factor);
    }
  }

  void store(Matrix& matrix, const Heads& tensor, float factor = 1) const {
    for (int head = heads_.begin; head < heads_.end; ++head) {
      copy(matrix.tokens().slice(first_row_of(head), per_head()), queries_of(tensor, task_, head), factor);
    }
  }

  /// Moves `tile` to the keys from row `first` of `task.keys` on, and returns whether the queries see any.
  bool sees(ScoreTile& tile, int first) const {
    const int key = task_.keys.begin + first;
    const auto keys = static_cast<int>(in_whole_lanes(std::min(task_.keys_per_tile, task_.keys.end - key)));
    return tile.move_to(task_.sequence, heads_, {0, task_.sequence.query_length}, {key, key + keys});
  }

 private:
  const Task& task_;
  Range heads_{};
};

/// Returns keys or values as the thin products take them: where they lie if possible, or else copied into `buffer`.
Tokens as_floats(const Tokens& tokens, Matrix& buffer, int64_t readers) {
  // Rows that lie far apart evict each other from the first-level cache, so more queries than this want a copy.
  constexpr int64_t kMostReaders = 2;
  const bool fits = tokens.type == c10::kFloat && tokens.channel_stride == 1 && tokens.count % kLanes == 0 &&
                    tokens.channels % kLanes == 0;
  if (fits && (readers <= kMostReaders || tokens.token_stride == tokens.channels)) {
    prefetch(tokens);
    return tokens;
  }
  buffer.reshape(in_whole_lanes(tokens.count), in_whole_lanes(tokens.channels)).load(tokens, Along::kRows);
  return buffer.tokens();
}

struct FewQueriesForward {
  const Pass& pass;
  ScoreTile tile{pass, Along::kRows};
  OnlineSoftmax softmax;
  Matrix queries;
  Matrix output;
  Matrix buffer;

  void operator()(const Task& task) {
    const QueryRows rows(pass, task);
    if (rows.count() == 0) return;
    rows.load(rows.clear(queries, in_whole_lanes(pass.query.channels)), pass.query, pass.scale);
    rows.clear(output, in_whole_lanes(pass.value.channels));
    softmax.reshape(rows.count(), 1);
    for (int head = rows.heads().begin; head < rows.heads().end; ++head) {
      softmax.start(rows.first_row_of(head), rows.per_head(), pass.sink_of(head));
    }
    for (int first = 0; first < task.keys.size(); first += task.keys_per_tile) {
      if (!rows.sees(tile, first)) continue;
      const auto fetch = [&](const Heads& tensor) {
        return as_floats(keys_of(tensor, task).slice(first, task.keys_per_tile), buffer, rows.count());
      };
      dot_tokens(tile.scores, queries, fetch(pass.key));
      tile.modify();
      softmax.exponentiate(tile.scores, Along::kRows);
      tile.drop(tile.scores);
      output.scale(softmax.factors, Along::kRows);
      add_weighted_tokens(output, tile.scores, fetch(pass.value));
    }
    softmax.finish();
    output.scale(softmax.factors, Along::kRows);
    rows.store(output, pass.output);
    rows.store(softmax.max, pass.shift);
    rows.store(softmax.sum, pass.log_sum);
  }
};

struct FewQueriesBackward {
  const Pass& pass;
  ScoreTile tile{pass, Along::kRows};
  SoftmaxGradient softmax;
  Matrix grad_scores;
  Matrix queries;
  Matrix grad_queries;
  Matrix outputs;
  Matrix grad_outputs;
  Matrix key_buffer;
  Matrix value_buffer;

  void operator()(const Task& task) {
    const QueryRows rows(pass, task);
    if (rows.count() == 0) return;
    load(rows);
    rows.clear(grad_queries, queries.columns());
    for (int first = 0; first < task.keys.size(); first += task.keys_per_tile) {
      if (rows.sees(tile, first)) {
        differentiate(task, first);
        continue;
      }
      for (const KeyGradient* gradient : {&pass.grad_key, &pass.grad_value}) {
        if (gradient->defined()) set_to_zero(gradient->rows_of(task).slice(first, task.keys_per_tile));
      }
    }
    if (pass.grad_query.defined()) rows.store(grad_queries, pass.grad_query, pass.scale);
  }

  void load(const QueryRows& rows) {
    rows.load(rows.clear(queries, in_whole_lanes(pass.query.channels)), pass.query, pass.scale);
    rows.load(rows.clear(outputs, in_whole_lanes(pass.value.channels)), pass.output);
    rows.load(rows.clear(grad_outputs, outputs.columns()), pass.grad_output);
    softmax.reshape(rows.count(), 1);
    rows.load(softmax.shift, pass.shift);
    rows.load(softmax.log_sum, pass.log_sum);
    pass.grad_lse.defined() ? rows.load(softmax.delta, pass.grad_lse, -1) : softmax.delta.fill(0);
    softmax.start(outputs, grad_outputs, Along::kRows);
  }

  void differentiate(const Task& task, int first) {
    const auto own = [&](const Tokens& tokens) { return tokens.slice(first, task.keys_per_tile); };
    const Tokens keys = as_floats(own(keys_of(pass.key, task)), key_buffer, queries.rows());
    dot_tokens(tile.scores, queries, keys);
    tile.modify();
    softmax.recover_probabilities(tile.scores, Along::kRows);
    dot_tokens(grad_scores, grad_outputs, as_floats(own(keys_of(pass.value, task)), value_buffer, queries.rows()));
    tile.drop(grad_scores);
    softmax.differentiate(grad_scores, tile.scores, Along::kRows);
    tile.differentiate(grad_scores);
    tile.drop(tile.scores);
    if (pass.grad_query.defined()) add_weighted_tokens(grad_queries, grad_scores, keys);
    const auto write = [&](const KeyGradient& gradient, const Matrix& weights, const Matrix& rows) {
      if (!gradient.defined()) return;
      sum_outer_products(value_buffer, weights, rows);
      value_buffer.store(own(gradient.rows_of(task)), Along::kRows);
    };
    write(pass.grad_key, grad_scores, queries);
    write(pass.grad_value, tile.scores, grad_outputs);
  }
};

}  // namespace

Worker few_queries_forward(const Pass& pass) { return FewQueriesForward{pass}; }
Worker few_queries_backward(const Pass& pass) { return FewQueriesBackward{pass}; }

}  // namespace heddle::backends::tiled
