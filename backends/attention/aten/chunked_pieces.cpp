// How `chunked` leaves out what a call's lengths hide.

#include <heddle/backends/attention/aten/chunked.h>

#include <algorithm>

namespace heddle::backends::chunked {
namespace {

std::vector<Piece> packed_sequences(const AttentionCall& call) {
  const int* const queries = call.query_starts.const_data_ptr<int>();
  const int* const keys = call.key_starts.const_data_ptr<int>();
  std::vector<Piece> pieces(call.query_starts.numel() - 1, {Region::whole(call)});
  for (int64_t n = 0; n < std::ssize(pieces); ++n) {
    pieces[n].box.queries = {queries[n], queries[n + 1]};
    pieces[n].box.keys = {keys[n], keys[n + 1]};
    pieces[n].first_sequence = n;
  }
  return pieces;
}

std::vector<Piece> runs_of_one_length(const AttentionCall& call) {
  const int* const lengths = call.key_lengths.const_data_ptr<int>();
  std::vector<Piece> pieces;
  Region box = Region::whole(call);
  for (int64_t entry = 0; entry < call.query.size(0); ++entry) {
    box.batch = {entry, entry + 1};
    box.keys = {0, std::clamp<int64_t>(lengths[entry], 0, call.key.size(2))};
    if (!pieces.empty() && pieces.back().box.keys.end == box.keys.end) {
      ++pieces.back().box.batch.end;
    } else {
      pieces.push_back({box, entry});
    }
  }
  return pieces;
}

// The operators of one piece take about as long to call as this many elements take to compute.
bool has_small_entries(const AttentionCall& call) {
  constexpr int64_t kElementsPerPiece = 1 << 15;
  return call.query.size(1) * call.key.size(2) * (call.query.size(2) + call.query.size(3)) < kElementsPerPiece;
}

at::Tensor query_rows_of(const Region& box, const at::Tensor& tensor) {
  return tensor.defined() ? box.query_rows(tensor) : tensor;
}

at::Tensor key_rows_of(const Region& box, const at::Tensor& tensor) {
  return tensor.defined() ? box.key_rows(tensor) : tensor;
}

}  // namespace

std::vector<Piece> pieces_of(const AttentionCall& call) {
  if (call.query.is_cpu() && call.is_packed()) return packed_sequences(call);
  if (call.query.is_cpu() && call.key_lengths.defined() && !has_small_entries(call)) return runs_of_one_length(call);
  return {{.box = Region::whole(call), .is_padded = call.key_lengths.defined()}};
}

AttentionCall Piece::of(const AttentionCall& call) const {
  AttentionCall own = call;
  own.query = box.query_rows(call.query);
  own.key = box.key_rows(call.key);
  own.value = box.key_rows(call.value);
  if (call.mask.defined()) own.mask = box.scores(call.mask);
  if (call.layout.defined() && call.layout.size(0) > 1) own.layout = box.batch.of(call.layout, 0);
  own.origin.sequence += first_sequence;
  if (!is_padded) own.key_lengths.reset();
  own.query_starts = own.key_starts = at::Tensor();
  return own;
}

AttentionResult Piece::of(const AttentionResult& result) const {
  return {.output = query_rows_of(box, result.output),
          .row_stats = box.queries.of(box.batch.of(result.row_stats, 1), 3)};
}

AttentionGradients Piece::of(const AttentionGradients& gradients) const {
  return {.output = box.query_rows(gradients.output),
          .lse = query_rows_of(box, gradients.lse),
          .query = query_rows_of(box, gradients.query),
          .key = key_rows_of(box, gradients.key),
          .value = key_rows_of(box, gradients.value),
          .mask = gradients.mask.defined() ? box.scores(gradients.mask) : gradients.mask,
          .tables = gradients.tables};
}

}  // namespace heddle::backends::chunked
