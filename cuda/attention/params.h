#pragma once

// The parameter structs, which are the whole interface of the fused attention kernels.
//
// Queries, keys, values, outputs and their gradients have one type. Their rows are dense, and their addresses, strides
// and widths are multiples of 16 bytes. With `channels_first` their columns are dense instead, and have room for such a
// multiple. No size is 0.

#include <heddle/cuda/attention/common/geometry.h>
#include <heddle/cuda/attention/common/regions.h>
#include <heddle/cuda/attention/expressions/params.h>
#include <heddle/cuda/attention/prepass/block_lists.h>
#include <heddle/cuda/attention/prepass/mask_summary.h>
#include <heddle/cuda/dropout/bits.h>
#include <heddle/cuda/runtime/element_type.h>
#include <heddle/cuda/runtime/heads_view.h>

#include <bit>
#include <cstdint>

namespace heddle::cuda::attention {

inline constexpr int kMaxHeadDim = 512;

/// The widest head of which a warpgroup's registers hold 64 whole rows. Wider ones take no layout.
inline constexpr int kMaxNarrowHeadDim = 256;

/// Returns the most keys that kFewKeysKernels take. Their backward pass then fills the registers, or a consumer card's
/// shared memory.
constexpr int most_few_keys(int head_dim) { return head_dim <= 32 ? 144 : (head_dim <= 64 ? 80 : 0); }

/// The bound on the row and column strides of a bias, so that offsets within a tile fit in an int.
inline constexpr int64_t kMaxBiasStride = 1 << 24;

/// Each partial sum along the rows of `BackwardParams::grad_bias` is this many rows high.
inline constexpr int kBiasPartRows = 4;

/// The rules that are applied to each score, in this order.
struct ScoreRules {
  float scale = 1;
  float softcap = 0;                    ///< 0 is off
  Expressions expressions;              ///< Expressions exclude channels first and the widest heads.
  const float* alibi_slopes = nullptr;  ///< [heads], optional
  HeadsView bias;                       ///< a float mask, optional: [sequences, heads, queries, keys]
  bool bias_is_float32 = false;         ///< Otherwise the bias has the inputs' type.
  bool bias_has_pairs = false;          ///< The bias has the inputs' type, and dense rows aligned to 4 bytes.
  MaskSummary mask;                     ///< the summary of the bool or float mask, if there is one

  /// Equals `unit()` where the bias's addition or the softmax can apply that for free, and otherwise 1.
  float deferred_unit = 1;

  /// Returns what multiplies Q K^T, or its tanh under the soft cap.
  [[nodiscard]] HEDDLE_HOST_DEVICE float unit() const { return softcap != 0 ? softcap : scale; }

  /// Sets `deferred_unit`. ALiBi's slopes are divided by it, which a `score` of any size could not be.
  void defer_unit() {
    constexpr float kLimit = 1 << 16;
    if (!expressions.has_score && unit() > 1 / kLimit && unit() < kLimit) deferred_unit = unit();
  }

  /// Returns whether scores need more than a positive scale, which the softmax applies for free.
  [[nodiscard]] bool modifies_scores() const { return expressions.has_score || has_built_in_rules(); }
  [[nodiscard]] bool has_alibi_alone() const {
    return alibi_slopes != nullptr && !expressions.has_score && softcap == 0 && bias.data == nullptr &&
           deferred_unit == scale;
  }
  [[nodiscard]] bool has_bias_alone() const {
    return bias.data != nullptr && !expressions.has_score && softcap == 0 && alibi_slopes == nullptr &&
           deferred_unit == scale;
  }
  [[nodiscard]] HEDDLE_HOST_DEVICE bool has_built_in_rules() const {
    return scale <= 0 || softcap != 0 || alibi_slopes != nullptr || bias.data != nullptr;
  }
};

/// A block-sparse layout says which blocks of scores are computed. It cannot be combined with packing.
struct Layout {
  HeadsView blocks;  ///< bool [sequences, heads, query blocks, key blocks]; empty for dense attention
  int block_size = 0;
  unsigned block_size_log2 = 0;
  BlockLists by_query;  ///< lists of keys
  BlockLists by_key;    ///< lists of queries

  [[nodiscard]] HEDDLE_HOST_DEVICE bool is_dense() const { return blocks.data == nullptr; }

  /// Returns whether the layout keeps a score. It keeps none outside its blocks.
  [[nodiscard]] HEDDLE_HOST_DEVICE bool keeps(int batch, int head, int query, int key) const {
    const int row = static_cast<int>(static_cast<unsigned>(query) >> block_size_log2);
    const int column = static_cast<int>(static_cast<unsigned>(key) >> block_size_log2);
    // The load is unconditional, so that no branch stands between a thread's loads.
    const bool is_kept =
        blocks.row<uint8_t>(
            batch, head, smaller(row, blocks.rows - 1))[smaller(column, blocks.columns - 1) * blocks.column_stride] !=
        0;
    return is_kept && row < blocks.rows && column < blocks.columns;
  }
};

struct Dropout {
  const int64_t* seed = nullptr;  ///< a pointer into device memory, or null without dropout
  dropout::Threshold threshold;
  float keep_scale = 1;
  dropout::Corner corner;
};

struct ForwardParams {
  ElementType type = ElementType::kBFloat16;
  bool rounds_to_tf32 = false;  ///< Float32 then takes one TF32 MMA in place of 3xTF32.
  bool channels_first = false;  ///< Only Hopper takes this, and not with packing, key lengths or a layout.
  Geometry geometry;
  Layout layout;
  ScoreRules scores;
  Dropout dropout;
  const float* sinks = nullptr;  ///< [heads], optional

  HeadsView query;
  HeadsView key;
  HeadsView value;
  HeadsView output;
  /// Float32 [batch, heads, queries, 1]: the running maximum, which is near the largest score, or 0 if there
  /// is none.
  HeadsView row_max;
  /// log sum exp(score - row_max), with the strides of `row_max`. The two add up to the LSE.
  HeadsView row_log_sum;

  uint32_t* work_counter = nullptr;  ///< scratch for `claim_items`, which each pass zeroes once

  struct BatchHead {
    int sequence;
    int head;
  };

  /// Gives the order in which kernels take the `heads` of all sequences.
  [[nodiscard]] HEDDLE_HOST_DEVICE BatchHead batch_head(int number, int heads) const {
    const bool by_head = goes_head_by_head();
    const int period = by_head ? geometry.sequences : heads;
    return by_head ? BatchHead{number % period, number / period} : BatchHead{number / period, number % period};
  }

  /// Returns a query head's number in the order of `batch_head`.
  [[nodiscard]] HEDDLE_HOST_DEVICE int number_of(BatchHead place) const {
    return goes_head_by_head() ? (place.head * geometry.sequences) + place.sequence
                               : (place.sequence * geometry.heads) + place.head;
  }

  /// Returns whether the sequences share a bias that is too large to stay in the L2 cache.
  [[nodiscard]] HEDDLE_HOST_DEVICE bool goes_head_by_head() const {
    constexpr int64_t kCachedEntries = 1 << 22;
    const HeadsView& bias = scores.bias;
    return bias.batch == 1 && int64_t{bias.rows} * bias.columns * bias.heads > kCachedEntries;
  }

  [[nodiscard]] bool has_expressions() const { return scores.expressions.kernels != nullptr; }

  /// Returns whether some tiles of queries may see far more keys than others.
  [[nodiscard]] bool has_uneven_tiles() const {
    return geometry.window_right != kUnbounded || scores.mask.query_tiles > 1 ||
           scores.expressions.keep.flags != nullptr;
  }

  [[nodiscard]] int widest_head_dim() const { return larger(query.columns, value.columns); }

  /// Returns the head size that the kernels run at. Loads fill the rest with zeros.
  [[nodiscard]] int padded_head_dim() const {
    return static_cast<int>(std::bit_ceil(static_cast<unsigned>(larger(widest_head_dim(), 64))));
  }
};

/// How the key tiles' parts of dQ come together.
enum class QueryGradient : uint8_t {
  kNone,      ///< Nobody needs dQ.
  kAtomic,    ///< The parts are added to a float32 accumulator as they come, which is then converted.
  kOwned,     ///< One block visits all of a head's key tiles in turn, and writes dQ itself.
  kSeparate,  ///< A second kernel holds the queries and streams the keys, which is deterministic.
  kStored,    ///< For wide heads, all three gradients come from P and dS in memory, a region at a time.
};

/// A plan holds what `plan_backward` chose, and the sizes of the scratch space that it needs.
struct BackwardPlan {
  QueryGradient query_gradient = QueryGradient::kNone;
  int head_dim = 0;                ///< the channels of a query in the dQ accumulator
  int splits = 1;                  ///< split-K: the parts that a key tile's queries are cut into
  bool splits_heads = false;       ///< instead of `splits`: a work tile takes one query head, and adds to dK and dV
  int carried_tiles = 0;           ///< for kOwned: the query tiles whose dQ a block carries between key tiles
  Regions regions;                 ///< for kStored: the sizes of the regions
  int64_t lse_delta_floats = 0;    ///< the size of `BackwardParams::lse_delta`
  int64_t accumulator_floats = 0;  ///< the size of `BackwardParams::accumulators`
  int64_t key_floats = 0;          ///< with `splits_heads`: how many of those floats, at the end, are for dK and dV
  int64_t stored_scores = 0;       ///< the size of `BackwardParams::probabilities`, and of `grad_scores`
  int64_t bias_floats = 0;         ///< the size of `BackwardParams::bias_accumulator`
  int64_t bias_tiles = 1024;       ///< how many tiles `BackwardParams::grad_bias` should have, to fill the GPU
};

struct BackwardParams : ForwardParams {
  BackwardPlan plan;

  HeadsView grad_output;
  HeadsView grad_lse;  ///< float32 [batch, heads, queries, 1], optional

  HeadsView grad_query;  ///< optional
  /// A call has both dK and dV, or neither. When the plan has splits they are float32 and hold each split's part, as
  /// [splits * batch, ...].
  HeadsView grad_key;
  HeadsView grad_value;
  /// The bias's optional gradient, sized like the bias, which has a column for each key. Along an axis where the bias
  /// broadcasts it may have several parts, which the caller sums; along the rows, each is kBiasPartRows high.
  HeadsView grad_bias;
  bool grad_bias_is_float32 = false;

  float* lse_delta = nullptr;         ///< scratch for the preprocess's results
  float* accumulators = nullptr;      ///< scratch for gradients that are summed in float32
  float* bias_accumulator = nullptr;  ///< zeros, if the plan has them and the bias needs a gradient
  void* probabilities = nullptr;      ///< scratch for a region's P, in the inputs' type
  void* grad_scores = nullptr;        ///< scratch for a region's dS, in the inputs' type
};

}  // namespace heddle::cuda::attention
