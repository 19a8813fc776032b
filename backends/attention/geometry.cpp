#include <heddle/backends/attention/geometry.h>
#include <heddle/cuda/attention/params.h>

namespace heddle::backends {

Refusal refuse_huge_counts(const AttentionCall& call) {
  constexpr int64_t kMaxCount = 1 << 30;
  const at::Tensor& query = call.query;
  const c10::SymInt rows = query.sym_size(2).max(call.key.sym_size(2));
  const c10::SymInt sequences = call.is_packed() ? call.query_starts.sym_numel() : query.sym_size(0);
  const c10::SymInt longest = call.is_packed() ? call.max_query_length.max(call.max_key_length) : rows;
  const c10::SymInt padded_rows = sequences * (longest + cuda::attention::kQueryPadding);
  if (rows + std::max(call.origin.query, call.origin.key) >= cuda::attention::kMaxLength || padded_rows >= kMaxCount ||
      padded_rows / cuda::attention::kMaskTile * query.sym_size(1) >= kMaxCount) {
    return "it takes lengths below 2^28, and fewer than 2^30 rows to a head and tiles in all";
  }
  return std::nullopt;
}

cuda::dropout::Corner dropout_corner_of(const AttentionCall& call) {
  const auto square = [](int64_t position) { return static_cast<uint32_t>(position / Origin::kDropoutSquare); };
  return {static_cast<uint32_t>(call.origin.sequence), square(call.origin.query), square(call.origin.key)};
}

cuda::attention::Geometry geometry_of(const AttentionCall& call) {
  using cuda::attention::kUnbounded;
  const auto count = [](int64_t size) { return static_cast<int>(size); };
  const auto window = [&](int64_t size) {
    return size == Band::kUnbounded || size >= kUnbounded ? kUnbounded : count(size);
  };
  const auto integers = [](const at::Tensor& tensor) {
    return tensor.defined() ? tensor.const_data_ptr<int>() : nullptr;
  };
  return {
      .sequences = count(call.is_packed() ? call.query_starts.numel() - 1 : call.query.size(0)),
      .heads = count(call.query.size(1)),
      .heads_per_key_head = count(call.query.size(1) / call.key.size(1)),
      .max_queries = count(call.is_packed() ? call.max_query_length.expect_int() : call.query.size(2)),
      .max_keys = count(call.is_packed() ? call.max_key_length.expect_int() : call.key.size(2)),
      .query_rows = count(call.query.size(2)),
      .key_rows = count(call.key.size(2)),
      .key_lengths = integers(call.key_lengths),
      .query_starts = integers(call.query_starts),
      .key_starts = integers(call.key_starts),
      .window_left = window(call.band.left),
      .window_right = window(call.band.right),
      .bottom_right = call.band.bottom_right,
      .shift = count(call.origin.shift()),
  };
}

}  // namespace heddle::backends
