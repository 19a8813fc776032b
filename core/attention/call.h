#pragma once

// One attention call, checked and brought to the form that every backend takes, and the features that it uses.

#include <ATen/core/Tensor.h>
#include <heddle/core/support/enum_set.h>
#include <heddle/core/support/fields.h>
#include <heddle/core/support/tensors.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace heddle {

/// The diagonal band of keys that a query sees: query i sees key j when `i + shift - left <= j <= i + shift + right`.
/// Causal attention is `right = 0`.
struct Band {
  static constexpr int64_t kUnbounded = -1;

  int64_t left = kUnbounded;
  int64_t right = kUnbounded;
  /// When this is false, the shift is 0. Otherwise it is the sequence's own key count (after `key_lengths` or packing)
  /// minus its query count, so that the last query lines up with the last key. ALiBi's distances use the same shift.
  bool bottom_right = false;

  HEDDLE_FIELDS(left, right, bottom_right)

  [[nodiscard]] bool is_unbounded() const { return left == kUnbounded && right == kUnbounded; }
  /// Whether it is top-left causal, and no more than that.
  [[nodiscard]] bool is_causal() const { return left == kUnbounded && right == 0 && !bottom_right; }
};

/// Says that a call is a block of a larger one: its first sequence, query and key have these numbers there. They shift
/// the band and ALiBi's distances, and select dropout's bits.
struct Origin {
  /// Under dropout, the query and the key are multiples of this.
  static constexpr int64_t kDropoutSquare = 16;

  int64_t sequence = 0;
  int64_t query = 0;
  int64_t key = 0;
  /// A block's queries also see keys outside it. So its backward pass gets the larger call's output and row statistics,
  /// and must take delta from dO . O.
  bool is_block = false;

  HEDDLE_FIELDS(sequence, query, key, is_block)

  [[nodiscard]] int64_t shift() const { return query - key; }
};

/// A caller's `score` and `keep`. The tensors that they read lie end to end: the float ones in the call's `tables`, and
/// the others here.
struct Expressions {
  std::string source;  ///< an expression::Source; it is empty when there are none
  at::Tensor integer_tables;
  std::vector<c10::SymInt> table_sizes;  ///< each tensor's sizes in turn
  at::Tensor keep_summary;               ///< what the prepass of `flash` found of `keep`, if that has run

  HEDDLE_FIELDS(source, integer_tables, table_sizes, keep_summary)

  [[nodiscard]] bool are_given() const { return !source.empty(); }
};

/// The tensors that can have a gradient. They may have any strides, and an undefined tensor is an option that is off.
struct AttentionInputs {
  at::Tensor query;   ///< [B, H, Sq, D]
  at::Tensor key;     ///< [B, Hkv, Sk, D]; query head h reads key head h / (H / Hkv)
  at::Tensor value;   ///< [B, Hkv, Sk, Dv]
  at::Tensor mask;    ///< bool or float, [B or 1, H or 1, Sq or 1, Sk or 1]
  at::Tensor sinks;   ///< float32 [H] (float64 beside float64 inputs), contiguous
  at::Tensor tables;  ///< one axis, in the type of `sinks`; see Expressions

  HEDDLE_FIELDS(query, key, value, mask, sinks, tables)
};

/// The rest of a call. A score is `scale * q.k`, then `softcap * tanh(score / softcap)`, then the caller's
/// `score` of that, then minus
/// `slope * |i + shift - j|`, then masked.
struct AttentionSettings {
  std::string backend;  ///< the caller's list of names, until one of them is chosen

  std::optional<double> given_scale;  ///< The default is left open, so that a traced graph serves every head size.
  double softcap = 0.0;               ///< 0 is off
  at::Tensor alibi_slopes;            ///< like `sinks`
  Band band;
  Origin origin;
  Expressions expressions;
  at::Tensor key_lengths;   ///< int32 [B], contiguous; backends clamp the values to [0, Sk]
  at::Tensor mask_summary;  ///< what the prepass of `flash` found in the mask; other backends ignore it

  double dropout_p = 0.0;
  at::Tensor dropout_seed;  ///< int64 [1] on the inputs' device; defined exactly when `dropout_p > 0`

  /// Bool [B or 1, H or 1, query blocks, key blocks] marks the blocks that are not hidden. It excludes packing.
  at::Tensor layout;
  at::Tensor block_lists;  ///< what the prepass of `flash` made of `layout`
  int64_t block_size = 0;

  /// With packed (varlen) sequences, B is 1 and sequence n owns rows [starts[n], starts[n + 1]) of the token axis.
  /// Rows, columns and the batch index of the dropout bits are each sequence's own. Tokens past the last sequence get
  /// zero outputs and gradients. Starts that do not fit the tokens or the maxima give an output of NaN on a GPU.
  at::Tensor query_starts;   ///< int32 [sequences + 1], contiguous
  at::Tensor key_starts;     ///< int32 [sequences + 1], contiguous
  at::Tensor query_lengths;  ///< int64 [B], only in the padded form of a packed call
  c10::SymInt max_query_length = 0;
  c10::SymInt max_key_length = 0;

  bool returns_lse = false;
  bool returns_channels_first = false;  ///< how the output is allocated; backends go by its strides

  HEDDLE_FIELDS(backend, given_scale, softcap, alibi_slopes, band, origin, expressions, key_lengths, mask_summary,
                dropout_p, dropout_seed, layout, block_lists, block_size, query_starts, key_starts, query_lengths,
                max_query_length, max_key_length, returns_lse, returns_channels_first)
};

struct AttentionCall : AttentionInputs, AttentionSettings {
  /// A call that has a `keep` gets its `keep_summary` from this, once it is planned.
  std::function<at::Tensor(const AttentionCall&)> find_keep_summary;

  [[nodiscard]] bool is_packed() const { return query_starts.defined(); }

  [[nodiscard]] bool has_no_scores() const {
    const bool no_sequences =
        is_packed() && (query_starts.numel() == 1 || max_query_length == 0 || max_key_length == 0);
    return no_sequences || query.size(0) == 0 || query.size(1) == 0 || query.size(2) == 0 || key.size(2) == 0;
  }

  /// The multiplier of q.k.
  [[nodiscard]] double scale() const {
    if (given_scale) return *given_scale;
    return 1 / std::sqrt(std::max(static_cast<double>(query.sym_size(3).guard_int(__FILE__, __LINE__)), 1.0));
  }
};

/// What a call may ask for beyond plain attention on 16-bit tensors. A backend or a kernel family lists the features
/// that it implements, and is refused every call that uses another.
enum class Feature : uint8_t {
  kFloat32,
  kFloat64,
  kGroupedHeads,
  kBand,
  kKeyLengths,
  kBoolMask,
  kFloatMask,
  kMaskGradient,
  kSoftcap,
  kAlibi,
  kSinks,
  kDropout,
  kLse,
  kPacking,
  kLayout,
  kOrigin,
  kExpressions,
};

using Features = EnumSet<Feature>;

struct FeatureUse {
  Feature feature;
  const char* name;  ///< as refusals and the manual's table of backends have it
  bool is_used;
};

/// Every feature, with whether the call uses it.
inline auto feature_uses(const AttentionCall& call) {
  using enum Feature;
  const bool is_masked = call.mask.defined();
  return std::to_array<FeatureUse>({
      {kFloat32, "float32", call.query.scalar_type() == at::kFloat},
      {kFloat64, "float64", call.query.scalar_type() == at::kDouble},
      {kGroupedHeads, "grouped heads", call.query.sym_size(1) != call.key.sym_size(1)},
      {kBand, "causal mask or window", !call.band.is_unbounded()},
      {kKeyLengths, "key lengths", call.key_lengths.defined()},
      {kBoolMask, "bool mask", is_masked && !call.mask.is_floating_point()},
      {kFloatMask, "float mask", is_masked && call.mask.is_floating_point()},
      {kMaskGradient, "mask gradient", is_masked && call.mask.requires_grad()},
      {kSoftcap, "soft cap", call.softcap != 0},
      {kAlibi, "ALiBi", call.alibi_slopes.defined()},
      {kSinks, "sinks", call.sinks.defined()},
      {kDropout, "dropout", call.dropout_p > 0},
      {kLse, "log-sum-exp", call.returns_lse},
      {kPacking, "packed sequences", call.is_packed()},
      {kLayout, "block layout", call.layout.defined()},
      {kOrigin, "place in a ring", call.origin.is_block},
      {kExpressions, "expressions", call.expressions.are_given()},
  });
}

inline Features features_of(const AttentionCall& call) {
  Features used;
  for (const FeatureUse& use : feature_uses(call)) used = use.is_used ? used | Features{use.feature} : used;
  return used;
}

}  // namespace heddle
