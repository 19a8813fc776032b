#pragma once

// What the delta rule's kernels share: where a chunk's tokens are, and what one kernel leaves for the next.

#include <heddle/cuda/delta/launch.h>
#include <heddle/cuda/ptx/sm80/tile.cuh>
#include <heddle/cuda/ptx/warp/blocked_tile.cuh>

namespace heddle::cuda::delta {

/// A sequence, or one chunk of it.
struct Span {
  int batch;
  int first;  ///< token
  int count;  ///< of tokens, which is 0 in an empty slot
  int slot;   ///< of its first chunk

  [[nodiscard]] HEDDLE_DEVICE int chunks() const { return ceil_div(count, kChunk); }

  [[nodiscard]] HEDDLE_DEVICE Span chunk(int number) const {
    return {batch, first + (number * kChunk), clamped(count - (number * kChunk), 0, kChunk), slot + number};
  }

  /// Returns the span's rows in one head of a tensor.
  template <typename T>
  [[nodiscard]] HEDDLE_DEVICE sm80::Rows<T> rows(const HeadsView& tensor, int head) const {
    return {tensor.row<T>(batch, head, first), tensor.row_stride, count, tensor.columns};
  }
};

HEDDLE_HOST_DEVICE int slots_of(const Params& params) {
  return slots_for(params.inputs.value.rows, params.sequences, params.cu_seqlens != nullptr);
}

/// Bounds are clamped to the tokens, so that wrong ones reach no memory outside the tensors.
HEDDLE_DEVICE Span sequence_at(const Params& params, int index) {
  const int tokens = params.inputs.value.rows;
  if (params.cu_seqlens == nullptr) return {index, 0, tokens, index * ceil_div(tokens, kChunk)};
  const int first = clamped(params.cu_seqlens[index], 0, tokens);
  return {0, first, clamped(params.cu_seqlens[index + 1], first, tokens) - first, (first / kChunk) + index};
}

HEDDLE_DEVICE Span chunk_in(const Params& params, int slot) {
  int index = 0;
  if (params.cu_seqlens == nullptr) {
    index = slot / ceil_div(params.inputs.value.rows, kChunk);
  } else {
    for (int end = params.sequences; end - index > 1;) {
      const int middle = (index + end) / 2;
      (sequence_at(params, middle).slot <= slot ? index : end) = middle;
    }
  }
  const Span sequence = sequence_at(params, index);
  return slot < sequence.slot ? Span{} : sequence.chunk(slot - sequence.slot);
}

HEDDLE_HOST_DEVICE int heads_per_key(const Params& params) {
  return params.inputs.value.heads / params.inputs.key.heads;
}

/// What the scans multiply a token's rows by. Q and K enter every GEMM as they are, and these hold their norms. g is
/// the running sum of the chunk's log-decays.
struct alignas(16) ScanFactors {
  float query_read[kChunk];  ///< exp(g) scale / |q|
  float key_read[kChunk];    ///< exp(g) / |k|
  float key_write[kChunk];   ///< exp(last g - g) / |k|
  float beta[kChunk];
  float decay;  ///< exp(last g), over the whole chunk
};

/// What the term of a pair of tokens is multiplied by, beside beta.
struct alignas(16) PairFactors {
  float log2_decay[kChunk];  ///< g, in base 2
  float query[kChunk];       ///< 1 / |q|
  float key[kChunk];         ///< 1 / |k|
};

/// All that a chunk's queries, keys and gates decide for one value head.
template <typename T>
struct Record {
  BlockedTile<T, kChunk, kChunk> pairs;  ///< P on and below the diagonal, and the transpose of N above it
  ScanFactors scan;
  PairFactors pair;
};
static_assert(sizeof(Record<__half>) == kRecordBytes);

template <typename T>
HEDDLE_DEVICE Record<T>& record_of(const Params& params, int slot, int head) {
  return static_cast<Record<T>*>(params.records)[(int64_t{slot} * params.inputs.value.heads) + head];
}

/// What backward's scans leave for the gradient kernel, for a slice of a chunk's value channels, which are the rows.
template <typename T, int kChannels>
struct Slice {
  BlockedTile<T, kChannels, kKeyChannels> state;       ///< S, before the chunk
  BlockedTile<T, kChannels, kKeyChannels> grad_state;  ///< dS, after the chunk
  BlockedTile<T, kChannels, kChunk> errors;            ///< U
};

/// A block of a scan takes this many value channels, and so the workspace has a multiple of them.
inline constexpr int kScanChannels = 64;

HEDDLE_HOST_DEVICE int scans_per_head(const Params& params) {
  return ceil_div(params.inputs.value.columns, kScanChannels);
}

/// Returns the slice that holds `channel`.
template <typename T, int kChannels>
HEDDLE_DEVICE Slice<T, kChannels>& slice_of(const BackwardParams& params, int slot, int head, int channel) {
  const int64_t record = (int64_t{slot} * params.inputs.value.heads) + head;
  const int slices = scans_per_head(params) * (kScanChannels / kChannels);
  return static_cast<Slice<T, kChannels>*>(params.workspace)[(record * slices) + (channel / kChannels)];
}

/// The gradient kernel needs dR, and dV is beta dR, so the reverse scan stores dV for both. A beta near 0 would lose
/// dR. Such a token stores dR itself, and the gradient kernel then multiplies it. This returns the stored multiple of
/// dR.
HEDDLE_DEVICE float stored_multiple(float beta) { return fabsf(beta) < 0x1p-8F ? 1 : beta; }

/// The tensors that backward's kernels load tiles of.
template <typename Gpu>
struct BackwardSources {
  Gpu::Source query;
  Gpu::Source key;
  Gpu::Source value;
  Gpu::Source grad_output;
  Gpu::Source grad_value;

  explicit BackwardSources(const BackwardParams& params)
      : query(Gpu::source_of(params.inputs.query)),
        key(Gpu::source_of(params.inputs.key)),
        value(Gpu::source_of(params.inputs.value)),
        grad_output(Gpu::source_of(params.grad_output)),
        grad_value(Gpu::source_of(params.gradients.value)) {}
};

/// Gives each lane the sum over the lanes below it.
HEDDLE_DEVICE float sum_of_lower_lanes(float x) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const float lower = __shfl_up_sync(kAllLanes, x, distance);
    if (Lane().index >= distance) x += lower;
  }
  x = __shfl_up_sync(kAllLanes, x, 1);
  return Lane().index > 0 ? x : 0;
}

HEDDLE_DEVICE float sum_of_higher_lanes(float x) {
  const auto mirrored = [](float value) { return __shfl_xor_sync(kAllLanes, value, kWarpSize - 1); };
  return mirrored(sum_of_lower_lanes(mirrored(x)));
}

void prepare_records(const Params& params, cudaStream_t stream);

}  // namespace heddle::cuda::delta
