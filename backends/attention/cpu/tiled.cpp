#include <ATen/Parallel.h>
#include <heddle/backends/attention/cpu/scores.h>
#include <heddle/backends/attention/cpu/tiled.h>

#include <atomic>
#include <cmath>

namespace heddle::backends::tiled {
namespace {

/// A matrix for each tile of one head's keys or values, or of their gradients.
class KeyTiles {
 public:
  KeyTiles(const Tiling& tiling, int64_t channels, Along along)
      : tiles(tiling.key_tiles(),
              along == Along::kRows ? Matrix(tiling.keys, channels) : Matrix(channels, tiling.keys)),
        side_(tiling.keys),
        along_(along) {}

  std::vector<Matrix> tiles;

  void load(const at::Tensor& tensor, Tokens tokens) {
    for (Matrix& tile : tiles) tile.load(tensor, next(tokens), along_);
  }

  /// Leaves zeros.
  void move_to(const at::Tensor& tensor, Tokens tokens) {
    for (Matrix& tile : tiles) {
      tile.store(tensor, next(tokens), along_);
      tile.fill(0);
    }
  }

 private:
  Tokens next(Tokens& tokens) const {
    return {tokens.batch, tokens.head, std::exchange(tokens.first, tokens.first + side_)};
  }

  int side_;
  Along along_;
};

/// What the workers of both passes read. Per-row tensors are [B, H, Sq, 1].
struct Pass {
  const AttentionCall& call;
  const at::Tensor& output;
  at::Tensor shift;
  at::Tensor log_sum;
  Tiling tiling{call};
  int64_t head_dim = call.query.size(3);
  int64_t value_dim = call.value.size(3);
  float scale = static_cast<float>(call.scale());

  Pass(const AttentionCall& all, const AttentionResult& result)
      : call(all),
        output(result.output),
        shift(result.row_stats[0].unsqueeze(3)),
        log_sum(result.row_stats[1].unsqueeze(3)) {}

  /// Has each thread make a Worker, and run tasks on it until none is left.
  template <typename Worker, typename... Arguments>
  void run(const Arguments&... arguments) const {
    std::atomic<int64_t> next = 0;
    at::parallel_for(0, tiling.tasks(), 1, [&](int64_t, int64_t) {
      Worker worker{*this, arguments...};
      for (int64_t task = next++; task < tiling.tasks(); task = next++) worker.run(task);
    });
  }

  /// With a column for each of a tile's queries.
  [[nodiscard]] Matrix by_query(int64_t rows) const { return {rows, tiling.queries}; }
};

struct ForwardWorker {
  const Pass& pass;
  const AttentionCall& call = pass.call;
  KeyTiles keys{pass.tiling, pass.head_dim, Along::kRows};
  KeyTiles values{pass.tiling, pass.value_dim, Along::kColumns};
  ScoreTile tile{call, pass.tiling};
  Matrix queries = pass.by_query(pass.head_dim);
  Matrix output = pass.by_query(pass.value_dim);
  Matrix factors = pass.by_query(1);
  RowStats stats{factors, factors};

  void run(int64_t task) {
    keys.load(call.key, pass.tiling.keys_of(task));
    values.load(call.value, pass.tiling.keys_of(task));
    pass.tiling.for_each_query_tile(task, [&](Tokens tokens) { attend(tokens); });
  }

  void attend(Tokens tokens) {
    queries.load(call.query, tokens, Along::kColumns, pass.scale);
    output.fill(0);
    // A sink is a first score, whose value is zero.
    const float sink = call.sinks.defined() ? call.sinks.const_data_ptr<float>()[tokens.head] : -INFINITY;
    stats.max.fill(sink);
    stats.sum.fill(sink == -INFINITY ? 0 : 1);
    tile.for_each(tokens, queries, keys.tiles, [&](int number) {
      weigh(tile.scores, stats, factors);
      if (call.dropout_p > 0) tile.scores.multiply(tile.dropout_factors);
      output.scale_columns(factors);
      output.add_product(values.tiles[number], tile.scores);
    });
    for (int i = 0; i < pass.tiling.queries; ++i) {
      float& sum = stats.sum.row(0)[i];
      if (sum == 0) stats.max.row(0)[i] = 0;
      factors.row(0)[i] = sum == 0 ? 0 : 1 / sum;
      sum = std::log(sum);
    }
    output.scale_columns(factors);
    output.store(pass.output, tokens, Along::kColumns);
    stats.max.store(pass.shift, tokens, Along::kColumns);
    stats.sum.store(pass.log_sum, tokens, Along::kColumns);
  }
};

struct BackwardWorker {
  const Pass& pass;
  const AttentionGradients& gradients;  ///< those of keys and values have a batch entry for each part
  const AttentionCall& call = pass.call;
  KeyTiles keys{pass.tiling, pass.head_dim, Along::kRows};
  KeyTiles key_columns{pass.tiling, pass.head_dim, Along::kColumns};
  KeyTiles values{pass.tiling, pass.value_dim, Along::kRows};
  KeyTiles grad_keys = keys;
  KeyTiles grad_values = values;
  ScoreTile tile{call, pass.tiling};
  Matrix grad_scores = tile.scores;
  Matrix queries = pass.by_query(pass.head_dim);
  Matrix query_rows{pass.tiling.queries, pass.head_dim};
  Matrix grad_queries = queries;
  Matrix outputs = pass.by_query(pass.value_dim);
  Matrix grad_outputs = outputs;
  Matrix grad_output_rows{pass.tiling.queries, pass.value_dim};
  Matrix shift = pass.by_query(1);
  Matrix log_sum = shift;
  Matrix delta = shift;

  void run(int64_t task) {
    Tokens own = pass.tiling.keys_of(task);
    keys.load(call.key, own);
    key_columns.load(call.key, own);
    values.load(call.value, own);
    pass.tiling.for_each_query_tile(task, [&](Tokens tokens) { differentiate(tokens); });
    own.batch += task % pass.tiling.parts * pass.tiling.geometry.sequences;
    if (gradients.key.defined()) grad_keys.move_to(gradients.key, own);
    if (gradients.value.defined()) grad_values.move_to(gradients.value, own);
  }

  void load(Tokens tokens) {
    queries.load(call.query, tokens, Along::kColumns, pass.scale);
    query_rows.load(call.query, tokens, Along::kRows, pass.scale);
    outputs.load(pass.output, tokens, Along::kColumns);
    grad_outputs.load(gradients.output, tokens, Along::kColumns);
    grad_output_rows.load(gradients.output, tokens, Along::kRows);
    dot_columns(delta, outputs, grad_outputs);
    if (gradients.lse.defined()) {
      shift.load(gradients.lse, tokens, Along::kColumns, -1);
      delta.add(shift);
    }
    shift.load(pass.shift, tokens, Along::kColumns);
    log_sum.load(pass.log_sum, tokens, Along::kColumns);
    for (int i = 0; i < pass.tiling.queries; ++i) {
      if (log_sum.row(0)[i] == -INFINITY) log_sum.row(0)[i] = delta.row(0)[i] = 0;
    }
  }

  void differentiate(Tokens tokens) {
    load(tokens);
    grad_queries.fill(0);
    tile.for_each(tokens, queries, keys.tiles, [&](int number) {
      recover_probabilities(tile.scores, shift, log_sum);
      // In longer runs, dP would lose the digits that are left when delta is subtracted.
      grad_scores.set_product(values.tiles[number], grad_outputs, /*terms=*/32);
      if (call.dropout_p > 0) grad_scores.multiply(tile.dropout_factors);
      differentiate_softmax(grad_scores, tile.scores, delta);
      if (call.dropout_p > 0) tile.scores.multiply(tile.dropout_factors);
      if (gradients.value.defined()) grad_values.tiles[number].add_product(tile.scores, grad_output_rows);
      if (gradients.key.defined()) grad_keys.tiles[number].add_product(grad_scores, query_rows);
      if (gradients.query.defined()) grad_queries.add_product(key_columns.tiles[number], grad_scores);
    });
    if (gradients.query.defined()) grad_queries.store(gradients.query, tokens, Along::kColumns, pass.scale);
  }
};

}  // namespace

Refusal limits(const AttentionCall& call) {
  if (!call.query.is_cpu()) return c10::str("it needs CPU tensors, and these are on ", call.query.device());
  if (call.query.sym_size(3) == 0 || call.value.sym_size(3) == 0) return "it takes no head size of 0";
  return refuse_huge_counts(call);
}

void forward(const AttentionCall& call, const AttentionResult& result) { Pass(call, result).run<ForwardWorker>(); }

void backward(const AttentionCall& call, const AttentionResult& result, const AttentionGradients& gradients) {
  const Pass pass(call, result);
  const int64_t parts = pass.tiling.parts;
  const auto summed = {&AttentionGradients::key, &AttentionGradients::value};
  AttentionGradients by_part = gradients;
  if (gradients.lse.defined()) by_part.lse = gradients.lse.unsqueeze(3);
  for (const auto member : summed) {
    at::Tensor& sum = by_part.*member;
    if (sum.defined() && parts > 1) {
      sum = sum.new_empty({parts * sum.size(0), sum.size(1), sum.size(2), sum.size(3)}, at::kFloat);
    }
  }
  pass.run<BackwardWorker>(by_part);
  for (const auto member : summed) {
    if ((by_part.*member).defined() && parts > 1) {
      (gradients.*member).copy_((by_part.*member).unflatten(0, {parts, -1}).sum(0));
    }
  }
}

}  // namespace heddle::backends::tiled
