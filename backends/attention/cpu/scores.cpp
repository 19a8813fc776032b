#include <heddle/backends/attention/cpu/online_softmax.h>
#include <heddle/backends/attention/cpu/scores.h>
#include <heddle/cuda/dropout/bits.h>

#include <cstdlib>
#include <limits>

namespace heddle::backends::tiled {
namespace {

using cuda::dropout::Stream;
using cuda::dropout::Threshold;

constexpr float kHidden = -std::numeric_limits<float>::infinity();

template <typename Entry>
float addend(Entry entry) {
  if (entry <= std::numeric_limits<Entry>::lowest()) return kHidden;
  return std::is_same_v<Entry, bool> ? 0 : static_cast<float>(entry);
}

template <typename Entry>
void read_mask_as(const std::byte* first, int64_t stride, Range columns, float* bias) {
  const auto* const entries = reinterpret_cast<const Entry*>(first);
  if (stride == 0) return std::fill(bias + columns.begin, bias + columns.end, addend(*entries));
  for (int i = columns.begin; i < columns.end; ++i) bias[i] = addend(entries[i * stride]);
}

auto mask_reader(c10::ScalarType type) {
  switch (type) {
    case c10::kBool:
      return read_mask_as<bool>;
    case c10::kHalf:
      return read_mask_as<c10::Half>;
    case c10::kBFloat16:
      return read_mask_as<c10::BFloat16>;
    case c10::kDouble:
      return read_mask_as<double>;
    default:
      return read_mask_as<float>;
  }
}

/// Fills a tile that has a row for each key and starts at (`query`, `key`), a block of 16 x 16 at a time.
HEDDLE_VECTORIZED void draw_blocks(Matrix& factors, const Stream& bits, Threshold threshold, float dropout_scale,
                                   int query, int key) {
  for (int64_t block = 0; block < factors.rows() * factors.columns() / kLanes / kLanes; ++block) {
    const int64_t down = block % (factors.rows() / kLanes) * kLanes;
    const int64_t across = block / (factors.rows() / kLanes) * kLanes;
    uint32_t pairs[2][2][32];  // by the half of the keys and of the queries; then by the pair of keys and the query
#pragma omp simd
    for (uint32_t i = 0; i < 32; ++i) {
      const cuda::dropout::Words words =
          bits.bits((query + across) / kLanes, (key + down) / kLanes, (i % 8 * 4) + (i / 8));
      for (int part = 0; part < 4; ++part) pairs[part / 2][part % 2][i] = draws(words, part % 2 == 1, part / 2 == 1);
    }
    for (int64_t row = 0; row < kLanes; ++row) {
      uint32_t own[kLanes];
      for (int64_t half = 0; half < 2; ++half) std::copy_n(&pairs[row / 8][half][row % 8 / 2 * 8], 8, &own[8 * half]);
      float* const target = factors.row(down + row) + across;
      const unsigned shift = row % 2 == 0 ? 0 : 16;
#pragma omp simd
      for (int i = 0; i < kLanes; ++i) target[i] = threshold.keeps(own[i] >> shift) ? dropout_scale : 0;
    }
  }
}

}  // namespace

bool ScoreTile::move_to(const Sequence& sequence, Range heads, Range queries, Range keys) {
  sequence_ = sequence;
  heads_ = heads;
  queries_ = queries;
  keys_ = keys;
  const int64_t all_queries = int64_t{heads.size()} * queries.size();
  along_ == Along::kRows ? scores.reshape(all_queries, keys.size()) : scores.reshape(keys.size(), all_queries);
  is_biased_ = pass_.mask.defined() || pass_.alibi_slopes != nullptr || !sequence.sees_all(queries, keys);
  if (!is_biased_) return true;
  fill_bias();
  return std::any_of(bias_.row(0), bias_.row(bias_.rows()), [](float bias) { return bias != kHidden; });
}

void ScoreTile::modify() {
  if (pass_.softcap != 0) apply_softcap(scores, cap_gradients_, pass_.softcap);
  if (is_biased_) scores.add(bias_);
  if (pass_.dropout_p > 0) draw_dropout();
}

ScoreTile::Line ScoreTile::line(int row) const {
  const auto within = [](Range seen, Range tile) {
    const int begin = cuda::clamped(seen.begin - tile.begin, 0, tile.size());
    return Range{begin, cuda::clamped(seen.end - tile.begin, begin, tile.size())};
  };
  if (along_ == Along::kColumns) {
    const int key = keys_.begin + row;
    return {heads_.begin, queries_.begin, key, within(sequence_.queries_seeing({key, key + 1}), queries_)};
  }
  const int query = queries_.begin + (row % queries_.size());
  return {heads_.begin + (row / queries_.size()), query, keys_.begin,
          within(sequence_.keys_seen_by({query, query + 1}), keys_)};
}

void ScoreTile::fill_bias() {
  const Heads& mask = pass_.mask;
  const auto read_mask = mask_reader(mask.type);
  const bool runs_along_keys = along_ == Along::kRows;
  bias_.reshape(scores.rows(), scores.columns()).fill(kHidden);
  for (int row = 0; row < bias_.rows(); ++row) {
    const auto [head, query, key, shown] = line(row);
    if (shown.empty()) continue;
    float* const bias = bias_.row(row);
    if (mask.defined()) {
      read_mask(mask.at(sequence_.index, head, query, key), mask.strides[runs_along_keys ? 3 : 2], shown, bias);
    } else {
      std::fill(bias + shown.begin, bias + shown.end, 0);
    }
    if (pass_.alibi_slopes == nullptr) continue;
    const float slope = pass_.alibi_slopes[head];
    const int diagonal = (query + sequence_.shift - key) * (runs_along_keys ? 1 : -1);
    for (int i = shown.begin; i < shown.end; ++i) bias[i] -= slope * static_cast<float>(std::abs(i - diagonal));
  }
}

void ScoreTile::draw_dropout() {
  const Threshold threshold = Threshold::for_rate(pass_.dropout_p);
  const auto dropout_scale = static_cast<float>(cuda::dropout::keep_scale(pass_.dropout_p));
  const auto stream_of = [&](int head) {
    return Stream::of(pass_.dropout_seed, pass_.dropout_corner, sequence_.index, pass_.geometry.heads, head);
  };
  dropout_factors_.reshape(scores.rows(), scores.columns());
  if (along_ == Along::kColumns) {
    return draw_blocks(dropout_factors_, stream_of(heads_.begin), threshold, dropout_scale, queries_.begin,
                       keys_.begin);
  }
  for (int row = 0; row < scores.rows(); ++row) {
    const Line own = line(row);
    const Stream bits = stream_of(own.head);
    float* const factors = dropout_factors_.row(row);
    for (int i = 0; i < keys_.size(); ++i)
      factors[i] = keeps(bits, threshold, own.query, own.key + i) ? dropout_scale : 0;
  }
}

}  // namespace heddle::backends::tiled
