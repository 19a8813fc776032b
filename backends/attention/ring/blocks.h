#pragma once

// Ring attention (Liu et al., 2023) cuts the scores into blocks: one rank's queries by another's keys. A sequence is
// cut into twice as many runs as there are ranks, and rank r holds the r-th run from the start and the r-th from the
// end. So under a causal mask every rank has the same work in every turn.

#include <heddle/backends/attention/aten/region.h>

#include <vector>

namespace heddle::backends::ring {

struct Ring {
  int64_t ranks = 1;
  int64_t run_length = 0;
  /// The packed sequences' first positions, and then their end. It is empty when a batch entry is one sequence.
  std::vector<int64_t> starts;
};

/// One attention call on some of a rank's queries, and some of the keys that it has received.
struct Block {
  Span queries;  ///< rows of the rank's own tensors
  Span keys;
  Band band;
  Origin origin;
  std::vector<int32_t> starts;  ///< With these, it holds whole packed sequences.
};

/// Returns the blocks that have any visible score. `call` has the whole call's settings.
std::vector<Block> blocks_of(const Ring& ring, const AttentionSettings& call, int64_t query_rank, int64_t key_rank);

}  // namespace heddle::backends::ring
