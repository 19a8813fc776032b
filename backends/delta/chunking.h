#pragma once

#include <heddle/backends/delta/delta_rule.h>

#include <functional>

namespace heddle::backends {

/// Cuts a call's sequences into chunks, and carries a state through them, in differentiable ATen. Packed sequences take
/// the slots of cuda/delta/limits.h, so that no size depends on a value on the GPU.
class Chunking {
 public:
  /// Throws for bad cumulative lengths on the CPU.
  explicit Chunking(const DeltaRule::Call& call);

  /// From [B, H, S, D] to [chunks, B, H, tokens, D], with zeros where a chunk has no token.
  [[nodiscard]] at::Tensor split(const at::Tensor& heads) const;
  /// Reverses `split`. Tokens past the last packed sequence get zeros, and all get NaN if the cumulative lengths are
  /// bad.
  [[nodiscard]] at::Tensor join(const at::Tensor& chunks) const;

  struct States {
    at::Tensor entering;  ///< [chunks, B, H, Dk, Dv], as `step` was given them
    at::Tensor last;      ///< [sequences, H, Dk, Dv]
  };
  using Step = std::function<at::Tensor(int64_t chunk, const at::Tensor& state)>;

  /// Takes each sequence's state from `first` through `step`, for one chunk after another.
  [[nodiscard]] States scan(const at::Tensor& first, bool is_reversed, const Step& step) const;

 private:
  int64_t tokens_;
  int64_t size_;   ///< of a chunk
  int64_t count_;  ///< of chunks

  // Only a packed call has the tensors below.
  at::Tensor first_slots_;  ///< [sequences + 1]
  at::Tensor owners_;       ///< each slot's sequence
  at::Tensor sources_;      ///< the token in each place of each slot, or `tokens_` for none
  at::Tensor is_bad_;       ///< whether the cumulative lengths break their rules
};

}  // namespace heddle::backends
