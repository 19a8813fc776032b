#pragma once

// The options that all attention functions and modules share. Each options struct holds them as one value, so
// `a.shared(b.shared())` copies them from one such struct to another.

#include <ATen/core/Tensor.h>
#include <heddle/autograd/keep_cache.h>
#include <heddle/core/expression.h>

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace heddle {

/// The options of every attention function and module. They apply to a score q.k in this order: `scale`, `softcap`,
/// `score`, ALiBi, and then the masks.
struct SharedOptions {
  /// The probability of dropping an attention weight, in [0, 1]. A function applies it whenever it is not 0.
  double dropout_p = 0.0;
  /// Whether query i attends only to the keys up to i. A mask may be given as well.
  bool is_causal = false;
  /// The factor that multiplies q.k, used instead of the default 1 / sqrt(D).
  std::optional<double> scale;
  /// "auto", a backend's name, or a comma-separated list of which the first that can run the call is taken.
  std::string backend = "auto";
  /// Aligns the last query with the last key within `key_lengths`, for `is_causal`, windows and ALiBi. By default the
  /// first query is aligned with the first key.
  bool bottom_right = false;
  /// How many keys before and after its own position a query sees. -1 is unbounded.
  int64_t window_left = -1;
  int64_t window_right = -1;
  /// Turns a score s into `softcap * tanh(s / softcap)`. 0 is off.
  double softcap = 0.0;
  /// Integer [B]: each batch entry sees only that many leading keys. The lengths are clamped to [0, Sk].
  at::Tensor key_lengths;
  /// ALiBi's slopes, float [H], which get no gradient. Each score is lowered by `slope * |i - j|`.
  at::Tensor alibi_slopes;
  /// Attention sinks, float [H]: a learnable logit for each head, which joins the softmax's denominator.
  at::Tensor sinks;
  /// The text of an Expression that replaces each score, and of one that says whether it is visible.
  std::optional<std::string> score;
  std::optional<std::string> keep;
  /// Named tensors that `score` and `keep` can index. A float tensor gets a gradient.
  std::vector<std::string> names;
  std::vector<at::Tensor> tensors;
  /// Calls with the same KeepCache share the prepass that finds the tiles that `keep` hides.
  std::optional<KeepCache> keep_cache;
};

/// LibTorch's TORCH_ARG for a base of the options struct `Self`: the setter returns that struct, so calls chain.
// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types and names
#define HEDDLE_ARG(Type, name, member)                 \
  Self& name(const Type& value) {                      \
    member = value;                                    \
    return static_cast<Self&>(*this);                  \
  }                                                    \
  Self& name(Type&& value) {                           \
    member = std::move(value);                         \
    return static_cast<Self&>(*this);                  \
  }                                                    \
  const Type& name() const noexcept { return member; } \
  Type& name() noexcept { return member; }
// NOLINTEND(bugprone-macro-parentheses)

/// The options that have the same names in functions and in modules.
template <typename Self>
class ScoreOptions {  // NOLINT(bugprone-crtp-constructor-accessibility): `Self{}` must stay valid
 public:
  HEDDLE_ARG(SharedOptions, shared, shared_)

  HEDDLE_ARG(std::optional<double>, scale, shared_.scale)
  HEDDLE_ARG(std::string, backend, shared_.backend)
  HEDDLE_ARG(bool, bottom_right, shared_.bottom_right)
  HEDDLE_ARG(int64_t, window_left, shared_.window_left)
  HEDDLE_ARG(int64_t, window_right, shared_.window_right)
  HEDDLE_ARG(double, softcap, shared_.softcap)

  Self& score(const Expression& expression) { return set(shared_.score, expression); }
  Self& keep(const Expression& expression) { return set(shared_.keep, expression); }
  [[nodiscard]] const std::optional<std::string>& score() const noexcept { return shared_.score; }
  [[nodiscard]] const std::optional<std::string>& keep() const noexcept { return shared_.keep; }

 private:
  Self& set(std::optional<std::string>& text, const Expression& expression) {
    text = expression.text();
    return static_cast<Self&>(*this);
  }

  SharedOptions shared_;
};

/// The options of every attention function.
template <typename Self>
class FunctionOptions : public ScoreOptions<Self> {  // NOLINT(bugprone-crtp-constructor-accessibility): likewise
 public:
  HEDDLE_ARG(double, dropout_p, this->shared().dropout_p)
  HEDDLE_ARG(bool, is_causal, this->shared().is_causal)
  HEDDLE_ARG(at::Tensor, key_lengths, this->shared().key_lengths)
  HEDDLE_ARG(at::Tensor, alibi_slopes, this->shared().alibi_slopes)
  HEDDLE_ARG(at::Tensor, sinks, this->shared().sinks)
  HEDDLE_ARG(std::optional<KeepCache>, keep_cache, this->shared().keep_cache)

  /// Adds a tensor for `score` and `keep` to read.
  Self& tensor(std::string name, at::Tensor values) {
    this->shared().names.push_back(std::move(name));
    this->shared().tensors.push_back(std::move(values));
    return static_cast<Self&>(*this);
  }
};

}  // namespace heddle
