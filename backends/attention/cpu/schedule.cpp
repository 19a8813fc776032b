#include <heddle/backends/attention/cpu/schedule.h>
#include <heddle/backends/attention/cpu/vectorized.h>

#include <algorithm>
#include <cmath>
#include <functional>

namespace heddle::backends::tiled {
namespace {

using cuda::ceil_div;

/// At this side of a tile, a step's matrices stay in the first-level cache.
constexpr int kCachedSide = 64;

/// With more queries than this, the GEMMs repay the empty lanes of their tiles and the transposed copies.
constexpr int kFewQueries = 24;

/// A tile lies within one block of a layout. Otherwise its side is up to kCachedSide, or up to twice that where it
/// leaves less of the last tile empty.
int tile_side(int length, int block_size) {
  if (block_size > 0) return std::min(block_size, kCachedSide);
  length = std::max(length, 1);
  const auto up_to = [&](int largest) { return ceil_div(length, kLanes * ceil_div(length, largest)) * kLanes; };
  return std::ranges::min(up_to(kCachedSide), up_to(2 * kCachedSide), {},
                          [&](int side) { return ceil_div(length, side) * side; });
}

Task first_task_of(const Sequence& sequence, int block_size) {
  const Range seen = sequence.keys_seen_by({0, sequence.query_length});
  Task task{.sequence = sequence,
            .has_few_queries = block_size == 0 && sequence.query_length <= kFewQueries,
            .queries_per_tile = std::max(sequence.query_length, 1),
            .keys_per_tile = kCachedSide,
            .keys = seen.empty() ? Range{0, 0} : seen,
            .parts = 1};
  if (!task.has_few_queries) {
    task.queries_per_tile = tile_side(sequence.query_length, block_size);
    task.keys_per_tile = tile_side(task.keys.end, block_size);
    task.keys.begin -= task.keys.begin % task.keys_per_tile;
  }
  return task;
}

/// Estimates the time of one head from its middle query. A query takes about as long to load as kLanes scores.
double cost_of(const Task& task) {
  const int queries = task.sequence.query_length;
  const Range seen = task.sequence.keys_seen_by({queries / 2, (queries / 2) + 1});
  return static_cast<double>(queries) * (std::max(seen.size(), 0) + kLanes);
}

/// `shares` is the size of one of the sequence's key heads, where a thread's share of the call is 1.
int count_parts(const Task& task, int heads_per_key_head, double shares, bool is_backward) {
  // Each part loads the keys anew, which this many tiles of queries repay.
  constexpr int kTilesPerPart = 4;
  // A head that is only this much above a share stays whole.
  constexpr double kSlack = 0.25;
  const double tiles = static_cast<double>(heads_per_key_head) * task.tiles_per_head();
  const double wanted = std::ceil((is_backward || task.has_few_queries ? shares : 2 * shares) - kSlack);
  return std::max(static_cast<int>(std::min(wanted, task.has_few_queries ? tiles : tiles / kTilesPerPart)), 1);
}

}  // namespace

Schedule::Schedule(const Geometry& geometry, int block_size, int threads, bool is_backward) {
  const int64_t key_heads = geometry.heads / geometry.heads_per_key_head;
  double total = 0;
  firsts_.reserve(geometry.sequences);
  for (int index = 0; index < geometry.sequences; ++index) {
    firsts_.push_back(first_task_of(geometry.sequence(index), block_size));
    total += static_cast<double>(key_heads) * cost_of(firsts_.back());
  }
  if (threads > 1 && total > 0) {
    for (Task& task : firsts_) {
      task.parts = count_parts(task, geometry.heads_per_key_head, cost_of(task) * threads / total, is_backward);
    }
    std::ranges::sort(firsts_, {},
                      [](const Task& task) { return std::pair(-cost_of(task) / task.parts, task.sequence.index); });
  }
  for (Task& task : firsts_) {
    starts_.push_back(starts_.back() + (key_heads * task.parts));
    task.first_sum = sum_rows_;
    if (task.parts > 1) sum_rows_ += key_heads * task.parts * task.keys.size();
  }
}

Task Schedule::operator[](int64_t number) const {
  const int64_t place = std::ranges::upper_bound(starts_, number) - starts_.begin() - 1;
  const int64_t within = number - starts_[place];
  Task task = firsts_[place];
  task.key_head = static_cast<int>(within / task.parts);
  task.part = static_cast<int>(within % task.parts);
  task.first_sum += within * task.keys.size();
  return task;
}

}  // namespace heddle::backends::tiled
