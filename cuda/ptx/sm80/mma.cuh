#pragma once

// A warp runs these GEMMs with mma.sync, into float32 accumulators. It may hold several strips of 16 rows, which share
// the loads of operand B. K is the axis that a GEMM sums over.
//
// Float32 uses 3xTF32: each operand is split in two TF32 numbers, and three MMAs keep its accuracy (Ootomo and Yokota,
// 2022).

#include <heddle/cuda/ptx/sm80/operand.cuh>

namespace heddle::cuda::sm80 {

/// Operand A of a GEMM, in registers.
template <typename T, int kColumns>
using OperandA = std::conditional_t<sizeof(T) == 4, Fragment<kColumns>, PackedFragment<kColumns>>;

template <typename T, int kColumns>
HEDDLE_DEVICE OperandA<T, kColumns> as_operand_a(const Fragment<kColumns>& fragment) {
  if constexpr (sizeof(T) == 4) {
    return fragment;
  } else {
    return pack<T>(fragment);
  }
}

namespace detail {

/// `high` has the nearest TF32 numbers, and `low` has what they miss. Tensor cores ignore a word's low 13 bits.
struct Tf32Split {
  Operand high;
  Operand low;

  HEDDLE_DEVICE explicit Tf32Split(const Operand& exact) {
    constexpr uint32_t kHalfUnit = 0x1000;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      high.words[i] = (exact.words[i] + kHalfUnit) & ~((2 * kHalfUnit) - 1);
      // Rounding may turn a NaN into zero. The low part is then one too, and the maximum keeps it so.
      const uint32_t rest = __float_as_uint(__uint_as_float(exact.words[i]) - __uint_as_float(high.words[i]));
      low.words[i] = max(static_cast<int>(rest + kHalfUnit), static_cast<int>(rest));
    }
  }
};

HEDDLE_DEVICE Operand rounded(Operand operand) {
#pragma unroll
  for (uint32_t& word : operand.words) asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(__uint_as_float(word)));
  return operand;
}

template <typename T, bool kUses3xTf32>
HEDDLE_DEVICE void mma_accumulate(float* d, const Operand& a, const Operand& b) {
  if constexpr (kUses3xTf32) {
    const Tf32Split left(a);
    const Tf32Split right(b);
    // Tensor cores truncate as they accumulate, and that error would grow along K. So the running sum is kept outside
    // them.
    float part[8] = {};
    mma<T>(part, left.low, right.high);
    mma<T>(part, left.high, right.low);
    mma<T>(part, left.high, right.high);
#pragma unroll
    for (int i = 0; i < 8; ++i) d[i] += part[i];
  } else if constexpr (sizeof(T) == 4) {
    mma<T>(d, rounded(a), rounded(b));
  } else {
    mma<T>(d, a, b);
  }
}

}  // namespace detail

template <typename T>
class WarpGemm {
 public:
  /// With `rounds_to_tf32`, float32 takes one TF32 MMA in place of the three of 3xTF32.
  HEDDLE_DEVICE explicit WarpGemm(bool rounds_to_tf32 = false) : rounds_to_tf32_(rounds_to_tf32) {}

  /// Adds A B^T, where A is `a`'s rows from `row`. Each bit n of `skipped` leaves out the n-th 16 rows of `b`.
  template <int kStrips, int kColumns, int kRows, int kWidth, bool kSwizzledA, bool kSwizzledB>
  HEDDLE_DEVICE void accumulate_nt(Fragment<kColumns> (&accumulators)[kStrips],
                                   const Tile<T, kRows, kWidth, kSwizzledA>& a, int row,
                                   const Tile<T, kColumns, kWidth, kSwizzledB>& b, uint32_t skipped = 0) const {
    const int lane = Lane().index;
    // Two wide strips have too few registers for more than one swizzled line at a time.
    run<kWidth, (kStrips > 1 && kWidth > 64 ? 4 : kLoopedUnroll)>(
        accumulators, [&](int strip, int k) { return load_rows<kLeft>(a, row + (strip * kFragmentRows), k, lane); },
        [&](int column, int k) { return load_rows<kRight>(b, column, k, lane); }, skipped, 0);
  }

  /// Adds A B, where A is in registers and B is `b`'s columns from `column`. Each bit n of `skipped` leaves out the
  /// n-th 16 rows of `b`.
  template <int kStrips, int kColumns, int kRows, int kWidth, bool kSwizzledB>
  HEDDLE_DEVICE void accumulate_nn(Fragment<kColumns> (&accumulators)[kStrips], const OperandA<T, kRows> (&a)[kStrips],
                                   const Tile<T, kRows, kWidth, kSwizzledB>& b, int column,
                                   uint32_t skipped = 0) const {
    const int lane = Lane().index;
    run<kRows, kRows>(
        accumulators, [&](int strip, int k) { return operand_at(a[strip], k); },
        [&](int offset, int k) { return load_columns<kRight>(b, k, column + offset, lane); }, 0, skipped);
  }

  /// Adds A^T B, where A is `a`'s columns from `a_column` and B is `b`'s from `b_column`. Each bit n of `skipped`
  /// leaves out the n-th 16 rows of both.
  template <int kStrips, int kColumns, int kRows, int kWidthA, int kWidthB, bool kSwizzledA, bool kSwizzledB>
  HEDDLE_DEVICE void accumulate_tn(Fragment<kColumns> (&accumulators)[kStrips],
                                   const Tile<T, kRows, kWidthA, kSwizzledA>& a, int a_column,
                                   const Tile<T, kRows, kWidthB, kSwizzledB>& b, int b_column,
                                   uint32_t skipped = 0) const {
    const int lane = Lane().index;
    run<kRows, kLoopedUnroll>(
        accumulators,
        [&](int strip, int k) { return load_columns<kLeft>(a, k, a_column + (strip * kFragmentRows), lane); },
        [&](int offset, int k) { return load_columns<kRight>(b, k, b_column + offset, lane); }, 0, skipped);
  }

 private:
  static constexpr int kMmaK = sm80::kMmaK<T>;
  /// Where both operands are in shared memory, a real loop keeps the code small.
  static constexpr int kLoopedUnroll = sizeof(T) == 4 ? 1 : 8;

  template <int kGemmK, int kUnroll, int kStrips, int kColumns, typename Left, typename Right>
  HEDDLE_DEVICE void run(Fragment<kColumns> (&accumulators)[kStrips], Left left, Right right, uint32_t skipped_columns,
                         uint32_t skipped_k) const {
    // A branch for each run of columns also keeps the compiler from starting more float32 MMAs at once than registers
    // have room for.
    constexpr int kRun = kColumns > 64 && kColumns % 32 == 0 ? 32 : kColumns;
#pragma unroll kUnroll
    for (int k = 0; k < kGemmK; k += kMmaK) {
      if (((skipped_k >> (k / 16)) & 1U) != 0) continue;
      Operand a[kStrips];
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) a[strip] = left(strip, k);
      const auto add_run = [&](int first, auto uses_3xtf32) {
#pragma unroll
        for (int column = first; column < first + kRun; column += 16) {
          if (((skipped_columns >> (column / 16)) & 1U) != 0) continue;
          const Operand b = right(column, k);
#pragma unroll
          for (int strip = 0; strip < kStrips; ++strip) {
            detail::mma_accumulate<T, decltype(uses_3xtf32)::value>(&accumulators[strip].values[column / 2], a[strip],
                                                                    b);
          }
        }
      };
#pragma unroll
      for (int first = 0; first < kColumns; first += kRun) {
        if constexpr (sizeof(T) == 4) {
          const bool rounds = kRun < kColumns ? __any_sync(kAllLanes, rounds_to_tf32_) : rounds_to_tf32_;
          rounds ? add_run(first, std::false_type()) : add_run(first, std::true_type());
        } else {
          add_run(first, std::false_type());
        }
      }
    }
  }

  bool rounds_to_tf32_;
};

}  // namespace heddle::cuda::sm80
