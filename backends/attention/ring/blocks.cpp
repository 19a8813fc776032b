#include <heddle/backends/attention/ring/blocks.h>

#include <algorithm>

namespace heddle::backends::ring {
namespace {

/// One of a rank's two runs.
struct Run {
  Span positions;
  int64_t first_row;

  Run(const Ring& ring, int64_t rank, int64_t half) : first_row(half * ring.run_length) {
    const int64_t number = half == 0 ? rank : (2 * ring.ranks) - 1 - rank;
    positions = {number * ring.run_length, (number + 1) * ring.run_length};
  }

  [[nodiscard]] Span rows_of(Span part) const {
    return {first_row + part.begin - positions.begin, first_row + part.end - positions.begin};
  }
};

Span overlap(Span one, Span other) { return {std::max(one.begin, other.begin), std::min(one.end, other.end)}; }

// Adds the block of one sequence, cut down to the queries and the keys that the band lets meet.
void add_dense(const AttentionSettings& call, const Run& of_queries, const Run& of_keys, int64_t number, Span sequence,
               std::vector<Block>& blocks) {
  const auto reach = [&](int64_t side) { return side == Band::kUnbounded ? sequence.size() : side; };
  const int64_t left = reach(call.band.left);
  const int64_t right = reach(call.band.right);
  Span queries = overlap(of_queries.positions, sequence);
  Span keys = overlap(of_keys.positions, sequence);
  if (queries.size() <= 0) return;
  keys = overlap(keys, {queries.begin - left, queries.end + right});
  if (keys.size() <= 0) return;
  queries = overlap(queries, {keys.begin - right, keys.end + left});

  Block block{of_queries.rows_of(queries),
              of_keys.rows_of(keys),
              {call.band.left, call.band.right},
              {number, queries.begin - sequence.begin, keys.begin - sequence.begin}};
  if (keys.begin >= queries.end - 1 - left) block.band.left = Band::kUnbounded;
  if (keys.end - 1 <= queries.begin + right) block.band.right = Band::kUnbounded;
  blocks.push_back(block);
}

// Only the sequence in which the later run begins can reach into both.
void add_packed(const Ring& ring, const AttentionSettings& call, const Run& of_queries, const Run& of_keys,
                std::vector<Block>& blocks) {
  const std::vector<int64_t>& starts = ring.starts;
  const int64_t later = std::max(of_queries.positions.begin, of_keys.positions.begin);
  const auto next = std::ranges::lower_bound(starts, later);
  if (next == starts.end()) return;
  const int64_t number = next - starts.begin();
  if (*next > later) add_dense(call, of_queries, of_keys, number - 1, {next[-1], *next}, blocks);
  const Span run = of_queries.positions;
  if (run.begin != of_keys.positions.begin) return;

  const Span rest = overlap(run, {*next, starts.back()});
  if (rest.size() <= 0) return;
  Block block{of_queries.rows_of(rest), of_keys.rows_of(rest), {call.band.left, call.band.right}, {number}};
  for (auto start = next; *start < rest.end; ++start) block.starts.push_back(static_cast<int32_t>(*start - rest.begin));
  block.starts.push_back(static_cast<int32_t>(rest.size()));
  blocks.push_back(std::move(block));
}

// Two blocks whose positions no longer matter become one call where their rows touch.
bool join(Block& block, const Block& next) {
  const auto is_same = [](Span one, Span other) { return one.begin == other.begin && one.end == other.end; };
  const auto is_full = [](const Block& each) { return each.band.is_unbounded() && each.starts.empty(); };
  if (!is_full(block) || !is_full(next)) return false;
  if (is_same(block.queries, next.queries) && block.keys.end == next.keys.begin) {
    block.keys.end = next.keys.end;
  } else if (is_same(block.keys, next.keys) && block.queries.end == next.queries.begin) {
    block.queries.end = next.queries.end;
  } else {
    return false;
  }
  return true;
}

}  // namespace

std::vector<Block> blocks_of(const Ring& ring, const AttentionSettings& call, int64_t query_rank, int64_t key_rank) {
  std::vector<Block> blocks;
  for (const int64_t pair : {0, 1, 2, 3}) {
    const Run of_queries(ring, query_rank, pair / 2);
    const Run of_keys(ring, key_rank, pair % 2);
    ring.starts.empty() ? add_dense(call, of_queries, of_keys, 0, {0, 2 * ring.ranks * ring.run_length}, blocks)
                        : add_packed(ring, call, of_queries, of_keys, blocks);
  }
  if (call.dropout_p > 0 || call.alibi_slopes.defined() || call.key_lengths.defined()) return blocks;
  std::vector<Block> joined;
  for (Block& block : blocks) {
    if (joined.empty() || !join(joined.back(), block)) joined.push_back(std::move(block));
  }
  return joined;
}

}  // namespace heddle::backends::ring
