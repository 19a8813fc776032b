#pragma once

// The interface of the code that a caller's expressions become. The built-in kernels get this file, which has no
// expressions, and NVRTC gets a generated one in its place.

#include <heddle/cuda/attention/expressions/operations.cuh>

namespace heddle::cuda::attention {

struct Generated {
  static constexpr bool kHasScore = false;
  static constexpr bool kHasKeep = false;
  static constexpr bool kHasSlope = false;      ///< The derivative of `score` by s is not simply 1.
  static constexpr bool kHasOtherRules = true;  ///< The call may have a soft cap, ALiBi or a bias.
  static constexpr bool kSumsTables = false;    ///< The tables' gradients are wanted.
  static constexpr bool kSumsExactly = false;   ///< The tables' gradients have kExactSums accumulators per entry.

  HEDDLE_DEVICE static float score(const Point& /*at*/, float s) { return s; }
  HEDDLE_DEVICE static bool keep(const Point& /*at*/) { return true; }

  /// Takes `g` from the gradient of `score` to that of s.
  HEDDLE_DEVICE static float gradient(const Point& /*at*/, float /*s*/, float g) { return g; }

  /// Calls `visit(Along<axis>(), n, term)` for each costly term that depends on one axis. `term(at)` is its value,
  /// which the functions above take from `at.terms[n]` where they can.
  template <typename Visit>
  HEDDLE_DEVICE static void for_each_shared_term(Visit /*visit*/) {}

  /// Calls `visit(Along<axis>(), entry, gradient)` for each read of a float table. `entry(at, s)` is its index in
  /// `reals`, and `gradient(at, s, g)` is what it gets.
  template <typename Visit>
  HEDDLE_DEVICE static void for_each_table_read(Visit /*visit*/) {}
};

}  // namespace heddle::cuda::attention
