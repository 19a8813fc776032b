#pragma once

// A warpgroup runs these GEMMs asynchronously with wgmma. Each has 16-bit operands and a float32 accumulator of 64
// rows. K is the axis that a GEMM sums over, and M and N are the accumulator's rows and columns.

#include <heddle/cuda/ptx/hopper/register_lists.h>
#include <heddle/cuda/ptx/hopper/tile.cuh>
#include <heddle/cuda/ptx/warp/blocked_tile.cuh>

namespace heddle::cuda::hopper {

inline constexpr int kWarpgroupRows = kWarpgroupWarps * kFragmentRows;

/// A GEMM operand in a Tile. With `kMnMajor`, K runs along the tile's rows, and otherwise along its columns.
template <int kTileRows, bool kMnMajor>
class Operand {
 public:
  static constexpr bool kIsMnMajor = kMnMajor;

  template <int kColumns>
  HEDDLE_DEVICE Operand(const Tile<kTileRows, kColumns>& tile, int row, int column)
      : start_((shared_address(&tile) + (column / kPanelColumns * kPanelBytes) + (row * kRowBytes)) / 16) {}

  /// Returns the matrix descriptor of the 16 elements of K from `k`, and of M or N from `mn`.
  [[nodiscard]] HEDDLE_DEVICE uint64_t descriptor(int k, int mn) const {
    constexpr uint64_t kEightRows = 8 * kRowBytes / 16;
    constexpr uint64_t kSwizzle128 = 1;
    constexpr uint32_t kNextPanel = kPanelBytes / 16;
    const int row = kMnMajor ? k : mn;
    const int column = kMnMajor ? mn : k;
    const uint32_t offset = (column / kPanelColumns * kPanelBytes) + (row * kRowBytes) + (column % kPanelColumns * 2);
    return (kSwizzle128 << 62U) | (kEightRows << 32U) | (start_ + ((offset / 16) + (kNextPanel << 16U)));
  }

 private:
  static constexpr int kRowBytes = 2 * kPanelColumns;
  static constexpr int kPanelBytes = kTileRows * kRowBytes;

  uint32_t start_;
};

/// Returns the K-major operand whose vectors are the tile's rows from `row`, each starting at `column`.
template <int kRows, int kColumns>
HEDDLE_DEVICE Operand<kRows, false> rows_of(const Tile<kRows, kColumns>& tile, int row = 0, int column = 0) {
  return {tile, row, column};
}

/// Returns the MN-major operand whose vectors are the tile's columns from `column`, each starting at `row`.
template <int kRows, int kColumns>
HEDDLE_DEVICE Operand<kRows, true> columns_of(const Tile<kRows, kColumns>& tile, int column = 0, int row = 0) {
  return {tile, row, column};
}

/// An MN-major operand: a BlockedTile's columns from `column`, each starting at `row`.
template <int kTileColumns>
class BlockedColumns {
 public:
  static constexpr bool kIsMnMajor = true;

  template <typename T, int kRows>
  HEDDLE_DEVICE BlockedColumns(const BlockedTile<T, kRows, kTileColumns>& tile, int column, int row)
      : start_(shared_address(tile.at(row, column)) / 16) {}

  [[nodiscard]] HEDDLE_DEVICE uint64_t descriptor(int k, int mn) const {
    // Offsets count 16 bytes, so a block takes 8, and a row of blocks as many as it has columns.
    constexpr uint64_t kNextInMn = 8;
    constexpr uint32_t kNextInK = kTileColumns;
    return (kNextInMn << 32U) | (start_ + ((k / 8 * kNextInK) + mn + (kNextInK << 16U)));
  }

 private:
  uint32_t start_;
};

template <typename T, int kRows, int kColumns>
HEDDLE_DEVICE BlockedColumns<kColumns> columns_of(const BlockedTile<T, kRows, kColumns>& tile, int column = 0,
                                                  int row = 0) {
  return {tile, column, row};
}

namespace detail {

// clang-format off
#define HEDDLE_WGMMA(shape, ...) \
  if constexpr (std::is_same_v<T, __half>) { \
    asm volatile("wgmma.mma_async.sync.aligned." shape ".f32.f16.f16 " __VA_ARGS__); \
  } else { \
    asm volatile("wgmma.mma_async.sync.aligned." shape ".f32.bf16.bf16 " __VA_ARGS__); \
  }

/// Computes d = a b, or d += a b with `kAdd`, for K = 16. Both operands are in shared memory.
template <typename T, int kColumns, int kAdd, int kTransposeA, int kTransposeB>
HEDDLE_DEVICE void wgmma(float* d, uint64_t a, uint64_t b) {
  if constexpr (kColumns == 32) {
    HEDDLE_WGMMA("m64n32k16", "{" HEDDLE_FIRST_16 "}, %16, %17, %18, 1, 1, %19, %20;"
                 : HEDDLE_16("+f", d, 0) : "l"(a), "l"(b), "n"(kAdd), "n"(kTransposeA), "n"(kTransposeB))
  } else if constexpr (kColumns == 64) {
    HEDDLE_WGMMA("m64n64k16", "{" HEDDLE_FIRST_32 "}, %32, %33, %34, 1, 1, %35, %36;"
                 : HEDDLE_32("+f", d, 0) : "l"(a), "l"(b), "n"(kAdd), "n"(kTransposeA), "n"(kTransposeB))
  } else if constexpr (kColumns == 128) {
    HEDDLE_WGMMA("m64n128k16", "{" HEDDLE_FIRST_64 "}, %64, %65, %66, 1, 1, %67, %68;"
                 : HEDDLE_32("+f", d, 0), HEDDLE_32("+f", d, 32) : "l"(a), "l"(b), "n"(kAdd), "n"(kTransposeA), "n"(kTransposeB))
  } else {
    static_assert(kColumns == 256);
    HEDDLE_WGMMA("m64n256k16", "{" HEDDLE_FIRST_64 "," HEDDLE_LAST_64 "}, %128, %129, %130, 1, 1, %131, %132;"
                 : HEDDLE_32("+f", d, 0), HEDDLE_32("+f", d, 32), HEDDLE_32("+f", d, 64), HEDDLE_32("+f", d, 96)
                 : "l"(a), "l"(b), "n"(kAdd), "n"(kTransposeA), "n"(kTransposeB))
  }
}

/// Issues one wgmma with `a` in registers.
template <typename T, int kColumns, int kAdd, int kTransposeB>
HEDDLE_DEVICE void wgmma(float* d, const uint32_t* a, uint64_t b) {
  if constexpr (kColumns == 48) {
    HEDDLE_WGMMA("m64n48k16", "{" HEDDLE_FIRST_24 "}, {%24,%25,%26,%27}, %28, %29, 1, 1, %30;"
                 : HEDDLE_16("+f", d, 0), HEDDLE_8("+f", d, 16) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(kAdd), "n"(kTransposeB))
  } else if constexpr (kColumns == 96) {
    HEDDLE_WGMMA("m64n96k16", "{" HEDDLE_FIRST_48 "}, {%48,%49,%50,%51}, %52, %53, 1, 1, %54;"
                 : HEDDLE_32("+f", d, 0), HEDDLE_16("+f", d, 32) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(kAdd), "n"(kTransposeB))
  } else if constexpr (kColumns == 64) {
    HEDDLE_WGMMA("m64n64k16", "{" HEDDLE_FIRST_32 "}, {%32,%33,%34,%35}, %36, %37, 1, 1, %38;"
                 : HEDDLE_32("+f", d, 0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(kAdd), "n"(kTransposeB))
  } else {
    static_assert(kColumns == 128);
    HEDDLE_WGMMA("m64n128k16", "{" HEDDLE_FIRST_64 "}, {%64,%65,%66,%67}, %68, %69, 1, 1, %70;"
                 : HEDDLE_32("+f", d, 0), HEDDLE_32("+f", d, 32) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(kAdd), "n"(kTransposeB))
  }
}
// clang-format on

#undef HEDDLE_WGMMA

/// Keeps the compiler from moving reads and writes of these registers across this point.
template <int kColumns>
HEDDLE_DEVICE void pin(Fragment<kColumns>& fragment) {
  fragment.for_each([](float& value, int, int, int) { asm volatile("" : "+f"(value)::"memory"); });
}

template <int kColumns>
HEDDLE_DEVICE void pin(PackedFragment<kColumns>& fragment) {
  for_each_pair<kColumns>([&](int group, int half) { asm volatile("" : "+r"(fragment.at(group, half))::"memory"); });
}

HEDDLE_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
HEDDLE_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

}  // namespace detail

/// Starts `accumulator = a b`.
template <typename T, int kGemmK, int kColumns, typename A, typename B>
HEDDLE_DEVICE void start_gemm(Fragment<kColumns>& accumulator, A a, B b) {
  detail::wgmma_fence();
  detail::wgmma<T, kColumns, 0, A::kIsMnMajor, B::kIsMnMajor>(accumulator.values, a.descriptor(0, 0),
                                                              b.descriptor(0, 0));
#pragma unroll
  for (int k = 16; k < kGemmK; k += 16) {
    detail::wgmma<T, kColumns, 1, A::kIsMnMajor, B::kIsMnMajor>(accumulator.values, a.descriptor(k, 0),
                                                                b.descriptor(k, 0));
  }
  detail::wgmma_commit();
}

/// Starts `accumulator = a b` with `a` in registers, which must not change until the GEMM has finished.
template <typename T, int kColumns, int kGemmK, int kRowsB, bool kMnMajorB>
HEDDLE_DEVICE void start_gemm(Fragment<kColumns>& accumulator, PackedFragment<kGemmK>& a,
                              Operand<kRowsB, kMnMajorB> b) {
  detail::pin(a);
  detail::wgmma_fence();
  detail::wgmma<T, kColumns, 0, kMnMajorB>(accumulator.values, a.pairs, b.descriptor(0, 0));
#pragma unroll
  for (int k = 16; k < kGemmK; k += 16) {
    detail::wgmma<T, kColumns, 1, kMnMajorB>(accumulator.values, &a.pairs[k / 4], b.descriptor(k, 0));
  }
  detail::wgmma_commit();
}

/// Starts `accumulator += a b`. The accumulator must not change until the GEMM has finished.
template <typename T, int kGemmK, int kColumns, typename A, typename B>
HEDDLE_DEVICE void start_accumulating_gemm(Fragment<kColumns>& accumulator, A a, B b) {
  detail::pin(accumulator);
  detail::wgmma_fence();
#pragma unroll
  for (int k = 0; k < kGemmK; k += 16) {
    detail::wgmma<T, kColumns, 1, A::kIsMnMajor, B::kIsMnMajor>(accumulator.values, a.descriptor(k, 0),
                                                                b.descriptor(k, 0));
  }
  detail::wgmma_commit();
}

/// Starts `accumulator += a b` with `a` in registers. Neither may change until the GEMM has finished.
template <typename T, int kColumns, int kGemmK, int kRowsB, bool kMnMajorB>
HEDDLE_DEVICE void start_accumulating_gemm(Fragment<kColumns>& accumulator, PackedFragment<kGemmK>& a,
                                           Operand<kRowsB, kMnMajorB> b) {
  constexpr int kWidth = kColumns < 128 ? kColumns : (kColumns % 128 == 0 ? 128 : 64);
  detail::pin(accumulator);
  detail::pin(a);
  detail::wgmma_fence();
#pragma unroll
  for (int k = 0; k < kGemmK; k += 16) {
#pragma unroll
    for (int column = 0; column < kColumns; column += kWidth) {
      detail::wgmma<T, kWidth, 1, kMnMajorB>(&accumulator.values[column / 2], &a.pairs[k / 4], b.descriptor(k, column));
    }
  }
  detail::wgmma_commit();
}

/// Waits for all GEMMs but the `kPending` latest. `results` are the accumulators that the caller goes on to read.
template <int kPending, typename... Fragments>
HEDDLE_DEVICE void wait_for_gemms(Fragments&... results) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  (detail::pin(results), ...);
}

}  // namespace heddle::cuda::hopper
