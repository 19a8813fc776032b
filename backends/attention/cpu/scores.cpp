#include <ATen/Dispatch.h>
#include <ATen/Parallel.h>
#include <heddle/backends/attention/cpu/scores.h>

#include <limits>

namespace heddle::backends::tiled {
namespace {

constexpr float kHidden = -std::numeric_limits<float>::infinity();

/// Within one block of a layout. Otherwise up to 64, at which a step's matrices stay in the first-level cache, or up to
/// twice that where it leaves less of the last tile empty.
int tile_side(const AttentionCall& call, int length) {
  constexpr int kCached = 64;
  if (call.layout.defined()) return std::min(static_cast<int>(call.block_size), kCached);
  const auto up_to = [&](int largest) { return cuda::ceil_div(length, 16 * cuda::ceil_div(length, largest)) * 16; };
  return std::ranges::min(up_to(kCached), up_to(2 * kCached), {},
                          [&](int side) { return cuda::ceil_div(length, side) * side; });
}

int64_t broadcast_stride(const at::Tensor& tensor, int axis) {
  return tensor.size(axis) == 1 ? 0 : tensor.stride(axis);
}

template <typename Entry>
const Entry* entry_at(const at::Tensor& tensor, std::array<int64_t, 4> index) {
  const auto* entry = tensor.const_data_ptr<Entry>();
  for (int axis = 0; axis < 4; ++axis) entry += index[axis] * broadcast_stride(tensor, axis);
  return entry;
}

template <typename Entry>
float addend(Entry entry) {
  if (entry <= std::numeric_limits<Entry>::lowest()) return kHidden;
  return std::is_same_v<Entry, bool> ? 0 : static_cast<float>(entry);
}

}  // namespace

Tiling::Tiling(const AttentionCall& call)
    : geometry(geometry_of(call)),
      queries(tile_side(call, geometry.max_queries)),
      keys(tile_side(call, geometry.max_keys)),
      key_heads(call.key.size(1)) {
  // A part has sums of its own for dK and dV, and loads all keys.
  constexpr int64_t kTilesPerPart = 4;
  const int64_t tiles = int64_t{geometry.heads_per_key_head} * cuda::ceil_div(geometry.max_queries, queries);
  parts =
      std::max<int64_t>(std::min(at::get_num_threads() / (geometry.sequences * key_heads), tiles / kTilesPerPart), 1);
}

ScoreTile::ScoreTile(const AttentionCall& call, const Tiling& tiling)
    : scores(tiling.keys, tiling.queries), dropout_factors(scores), call_(call), tiling_(tiling), bias_(scores) {}

bool ScoreTile::compute(const Sequence& sequence, Tokens queries, int key, const Matrix& scaled_queries,
                        const Matrix& keys) {
  if (call_.layout.defined() &&
      !*entry_at<bool>(call_.layout,
                       {queries.batch, queries.head, queries.first / call_.block_size, key / call_.block_size})) {
    return false;
  }
  const bool is_biased = call_.mask.defined() || !sequence.sees_all({queries.first, queries.first + tiling_.queries},
                                                                    {key, key + tiling_.keys});
  if (is_biased) {
    fill_bias(sequence, queries, key);
    if (std::all_of(bias_.row(0), bias_.row(bias_.rows()), [](float bias) { return bias == kHidden; })) return false;
  }
  // Two runs are accurate enough, and more cost a tenth of the time at head size 128.
  scores.set_product(keys, scaled_queries, std::max<int64_t>((keys.columns() + 1) / 2, 32));
  if (is_biased) scores.add(bias_);
  if (call_.dropout_p > 0) {
    using namespace cuda::dropout;
    const Stream bits(*call_.dropout_seed.const_data_ptr<int64_t>(),
                      (queries.batch * tiling_.geometry.heads) + queries.head);
    draw_dropout(dropout_factors, bits, Threshold::for_rate(call_.dropout_p),
                 static_cast<float>(keep_scale(call_.dropout_p)), queries.first, key);
  }
  return true;
}

void ScoreTile::fill_bias(const Sequence& sequence, Tokens queries, int key) {
  // Calls `fill(row, begin, end)` with the columns that the band shows in each row.
  const auto for_each_row = [&](auto fill) {
    for (int row = 0; row < tiling_.keys; ++row) {
      const Range seeing = sequence.queries_seeing({key + row, key + row + 1});
      const int begin = cuda::clamped(seeing.begin - queries.first, 0, tiling_.queries);
      fill(row, begin, cuda::clamped(seeing.end - queries.first, begin, tiling_.queries));
    }
  };
  bias_.fill(kHidden);
  const at::Tensor& mask = call_.mask;
  if (!mask.defined()) {
    return for_each_row(
        [&](int row, int begin, int end) { std::fill(bias_.row(row) + begin, bias_.row(row) + end, 0); });
  }
  const int64_t by_query = broadcast_stride(mask, 2);
  const int64_t by_key = broadcast_stride(mask, 3);
  AT_DISPATCH_FLOATING_TYPES_AND3(at::kBool, at::kHalf, at::kBFloat16, mask.scalar_type(), "mask", [&] {
    const auto* const corner = entry_at<scalar_t>(mask, {queries.batch, queries.head, queries.first, key});
    for_each_row([&](int row, int begin, int end) {
      float* const target = bias_.row(row);
      if (by_query == 0 && begin < end) return std::fill(target + begin, target + end, addend(corner[row * by_key]));
      for (int i = begin; i < end; ++i) target[i] = addend(corner[(row * by_key) + (i * by_query)]);
    });
  });
}

}  // namespace heddle::backends::tiled
