#pragma once

// Decides which tensors the fused kernels use in place, and makes the copies that stand in for the others.

#include <heddle/backends/attention/flash/flash.h>
#include <heddle/cuda/attention/common/geometry.h>
#include <heddle/cuda/runtime/heads_view.h>

namespace heddle::backends::flash {

/// An Arrangement says which axis is dense in all of a launch's [B, H, S, D] tensors: the channels, or the tokens when
/// channels come first.
class Arrangement {
 public:
  /// Takes the output's arrangement, if the kernels support it.
  Arrangement(Mainloop mainloop, const AttentionCall& call, const at::Tensor& output);

  [[nodiscard]] bool is_channels_first() const { return channels_first_; }
  [[nodiscard]] bool holds(const at::Tensor& tensor) const;
  /// Returns a new tensor with the dense axis padded to 8 values. Padding of the channels is part of the result.
  [[nodiscard]] at::Tensor empty(const at::Tensor& like) const;
  /// Returns the tensor itself if the kernels can read it, and otherwise a copy.
  [[nodiscard]] at::Tensor readable(const at::Tensor& tensor) const;

 private:
  bool channels_first_;
};

/// The tokens that a result has a row for.
enum class Tokens : uint8_t { kQueries, kKeys };

/// A Target is where a kernel writes a result: its destination if it can, and otherwise scratch space.
class Target {
 public:
  Target() = default;

  /// An undefined `destination` is a result, shaped as `like`, that nobody wants. With `splits` the kernel writes that
  /// many float32 parts.
  Target(const AttentionCall& call, Tokens tokens, Arrangement arrangement, at::Tensor destination,
         const at::Tensor& like, int splits = 1);

  [[nodiscard]] cuda::HeadsView view() const;

  /// Moves the result from scratch space to its destination. It must follow the launch. In a packed result it zeroes
  /// the tokens past the last sequence, or makes all of them NaN if the cumulative lengths are bad.
  void finish() const;

 private:
  at::Tensor destination_;
  at::Tensor written_;
  cuda::attention::Geometry packing_;  ///< set only for packed sequences
  Tokens tokens_ = Tokens::kQueries;
  int splits_ = 1;
};

}  // namespace heddle::backends::flash
