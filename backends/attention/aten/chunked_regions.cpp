// How `chunked` cuts a call into regions.

#include <ATen/Context.h>
#include <ATen/ops/tensor.h>
#include <heddle/backends/attention/aten/chunked.h>
#include <heddle/backends/runtime/stream_origin.h>

#include <algorithm>
#include <span>

namespace heddle::backends::chunked {
namespace {

using Visit = std::function<void(const Region&)>;

bool may_retry(const AttentionCall& call) {
  return capture_id(call.query.device()) == 0 && !at::globalContext().deterministicAlgorithms();
}

// Returns the keys of a region that the band may show. Never empty: a key that is hidden anyway keeps the arithmetic
// free of special cases.
Span keys_in_band(const AttentionCall& call, const Region& region) {
  const Band& band = call.band;
  if (band.bottom_right && call.key_lengths.defined()) return region.keys;  // the shift is known only on the device
  const int64_t shift = call.origin.shift() + (band.bottom_right ? call.key.size(2) - call.query.size(2) : 0);
  Span keys = region.keys;
  if (band.left != Band::kUnbounded) {
    keys.begin = std::clamp(region.queries.begin + shift - band.left, keys.begin, keys.end - 1);
  }
  if (band.right != Band::kUnbounded) {
    keys.end = std::clamp(region.queries.end + shift + band.right, keys.begin + 1, keys.end);
  }
  return keys;
}

// Visits `whole` in the largest parts that fit: several batch entries, or some of one's queries.
void visit_in_parts(const AttentionCall& call, const Region& whole, int64_t& budget, const Visit& visit) {
  const int64_t row_scores = whole.heads.size() * whole.key_count();
  int64_t batch = whole.batch.begin;
  int64_t query = whole.queries.begin;
  while (batch < whole.batch.end) {
    const int64_t rows = std::max<int64_t>(budget / row_scores, 1);
    const int64_t entries = query == whole.queries.begin ? std::max<int64_t>(rows / whole.queries.size(), 1) : 1;
    Region part = whole;
    part.batch = {batch, std::min(batch + entries, whole.batch.end)};
    part.queries = {query, std::min(query + rows, whole.queries.end)};
    part.keys = keys_in_band(call, part);
    try {
      visit(part);
    } catch (const c10::OutOfMemoryError&) {
      const int64_t tried = part.batch.size() * part.queries.size();
      if (tried == 1 || !may_retry(call)) throw;
      budget = tried / 2 * row_scores;
      continue;
    }
    query = part.queries.end < whole.queries.end ? part.queries.end : whole.queries.begin;
    if (query == whole.queries.begin) batch = part.batch.end;
  }
}

// Narrows a region of one block row to the keys that `visible` and the band leave.
Region gather(const AttentionCall& call, Region region, std::span<const bool> visible) {
  const Span band = keys_in_band(call, region);
  const int64_t size = call.block_size;
  std::vector<int64_t> keys;
  for (int64_t block = band.begin / size; block * size < band.end; ++block) {
    if (!visible[block]) continue;
    for (int64_t key = block * size; key < std::min((block + 1) * size, band.end); ++key) keys.push_back(key);
  }
  if (keys.empty()) {
    region.keys = {0, 1};
  } else {
    region.gathered_keys = at::tensor(keys);
  }
  return region;
}

void for_each_block_row(const AttentionCall& call, const Visit& visit) {
  const at::Tensor layout = call.layout.contiguous();
  const auto columns = static_cast<size_t>(layout.size(3));
  const bool* visible = layout.const_data_ptr<bool>();
  const int64_t group = call.query.size(1) / call.key.size(1);
  Region region = Region::whole(call);
  for (int64_t matrix = 0; matrix < layout.size(0) * layout.size(1); ++matrix) {
    const int64_t batch = matrix / layout.size(1);
    const int64_t head = matrix % layout.size(1);
    if (layout.size(0) > 1) region.batch = {batch, batch + 1};
    if (layout.size(1) > 1) {
      region.heads = {head, head + 1};
      region.key_heads = {head / group, (head / group) + 1};
    }
    for (int64_t query = 0; query < call.query.size(2); query += call.block_size, visible += columns) {
      region.queries = {query, std::min(query + call.block_size, call.query.size(2))};
      visit(gather(call, region, {visible, columns}));
    }
  }
}

}  // namespace

void for_each_region(const AttentionCall& call, int64_t budget, const Visit& visit) {
  // Reading a layout on a GPU would make the host wait, so there it acts as a mask.
  if (!call.layout.defined() || !call.layout.is_cpu()) return visit_in_parts(call, Region::whole(call), budget, visit);
  for_each_block_row(call, [&](const Region& row) { visit_in_parts(call, row, budget, visit); });
}

}  // namespace heddle::backends::chunked
