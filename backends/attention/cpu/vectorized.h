#pragma once

// What the hot loops of `tiled` need in order to be vectorized on any processor.

// Compiles a function's loops for each width of vector. The loader picks one.
#if defined(__x86_64__) && !defined(__clang__)
#define HEDDLE_VECTORIZED [[gnu::target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default"), gnu::flatten]]
#else
#define HEDDLE_VECTORIZED
#endif

namespace heddle::backends::tiled {

/// The sides of a tile are multiples of this, the floats in the widest vector.
inline constexpr int kLanes = 16;

/// Loops that move values across lanes spell their vectors out. Vectors are passed by reference, since the ABI of a
/// vector differs between the clones.
using EightFloats [[gnu::vector_size(32), gnu::aligned(4), gnu::may_alias]] = float;

inline const EightFloats& eight_floats_at(const float* first) { return *reinterpret_cast<const EightFloats*>(first); }
inline EightFloats& eight_floats_at(float* first) { return *reinterpret_cast<EightFloats*>(first); }

/// Within each half of the vectors, moves the even lanes of both to `a` and their odd lanes to `b`.
inline void unzip_lanes(EightFloats& a, EightFloats& b) {
  const EightFloats evens = __builtin_shufflevector(a, b, 0, 2, 8, 10, 4, 6, 12, 14);
  b = __builtin_shufflevector(a, b, 1, 3, 9, 11, 5, 7, 13, 15);
  a = evens;
}

/// Moves the low halves of both vectors to `a` and their high halves to `b`.
inline void unzip_halves(EightFloats& a, EightFloats& b) {
  const EightFloats lows = __builtin_shufflevector(a, b, 0, 1, 2, 3, 8, 9, 10, 11);
  b = __builtin_shufflevector(a, b, 4, 5, 6, 7, 12, 13, 14, 15);
  a = lows;
}

inline void transpose(EightFloats (&rows)[8]) {
  for (int i = 0; i < 8; i += 2) unzip_lanes(rows[i], rows[i + 1]);
  for (int i = 0; i < 2; ++i) {
    unzip_lanes(rows[i], rows[i + 2]);
    unzip_lanes(rows[i + 4], rows[i + 6]);
  }
  for (int i = 0; i < 4; ++i) unzip_halves(rows[i], rows[i + 4]);
}

/// Leaves the sum of the lanes of `rows[i]` in lane i of `rows[0]`.
inline void sum_lanes(EightFloats (&rows)[8]) {
  for (int i = 0; i < 8; i += 2) {
    unzip_lanes(rows[i], rows[i + 1]);
    rows[i] += rows[i + 1];
  }
  for (int i = 0; i < 8; i += 4) {
    unzip_lanes(rows[i], rows[i + 2]);
    rows[i] += rows[i + 2];
  }
  unzip_halves(rows[0], rows[4]);
  rows[0] += rows[4];
}

}  // namespace heddle::backends::tiled
