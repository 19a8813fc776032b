#pragma once

#include <heddle/backends/attention/backend.h>
#include <heddle/cuda/attention/common/geometry.h>
#include <heddle/cuda/dropout/bits.h>

namespace heddle::backends {

/// Kernels count positions and tiles in 32 bits; only addresses have 64. Refuses a call that is too large for that.
Refusal refuse_huge_counts(const AttentionCall& call);

/// Returns which keys each query sees. The result points into the call's lengths.
cuda::attention::Geometry geometry_of(const AttentionCall& call);

cuda::dropout::Corner dropout_corner_of(const AttentionCall& call);

}  // namespace heddle::backends
