#pragma once

// A warpgroup's matrix products: 64 rows of float32 results from 16-bit operands. They run asynchronously.

#include <heddle/cuda/ptx/hopper/register_lists.h>
#include <heddle/cuda/ptx/hopper/tile.cuh>

namespace heddle::cuda::hopper {

inline constexpr int kWarpgroupRows = kWarpgroupWarps * kFragmentRows;

/// An operand in a Tile. With `kSumsRows` the product sums over the tile's rows, and otherwise over its columns.
template <int kTileRows, bool kSumsRows>
class Operand {
 public:
  template <int kColumns>
  HEDDLE_DEVICE Operand(const Tile<kTileRows, kColumns>& tile, int row, int column)
      : start_((shared_address(&tile) + (column / kPanelColumns * kPanelBytes) + (row * kRowBytes)) / 16) {}

  /// The descriptor of 16 terms of the sum, from `term`, for the results from `result`.
  [[nodiscard]] HEDDLE_DEVICE uint64_t descriptor(int term, int result) const {
    constexpr uint64_t kEightRows = 8 * kRowBytes / 16;
    constexpr uint64_t kSwizzle128 = 1;
    constexpr uint32_t kNextPanel = kPanelBytes / 16;
    const int row = kSumsRows ? term : result;
    const int column = kSumsRows ? result : term;
    const uint32_t offset = (column / kPanelColumns * kPanelBytes) + (row * kRowBytes) + (column % kPanelColumns * 2);
    return (kSwizzle128 << 62U) | (kEightRows << 32U) | (start_ + ((offset / 16) + (kNextPanel << 16U)));
  }

 private:
  static constexpr int kRowBytes = 2 * kPanelColumns;
  static constexpr int kPanelBytes = kTileRows * kRowBytes;

  uint32_t start_;
};

/// The tile's rows from `row`, each a vector that starts at `column`.
template <int kRows, int kColumns>
HEDDLE_DEVICE Operand<kRows, false> rows_of(const Tile<kRows, kColumns>& tile, int row = 0, int column = 0) {
  return {tile, row, column};
}

/// The tile's columns from `column`, each a vector that starts at `row`.
template <int kRows, int kColumns>
HEDDLE_DEVICE Operand<kRows, true> columns_of(const Tile<kRows, kColumns>& tile, int column = 0, int row = 0) {
  return {tile, row, column};
}

namespace detail {

// clang-format off
#define HEDDLE_WGMMA(shape, ...) \
  if constexpr (std::is_same_v<T, __half>) { \
    asm volatile("wgmma.mma_async.sync.aligned." shape ".f32.f16.f16 " __VA_ARGS__); \
  } else { \
    asm volatile("wgmma.mma_async.sync.aligned." shape ".f32.bf16.bf16 " __VA_ARGS__); \
  }

/// d (+)= a b over 16 terms, both operands in shared memory.
template <typename T, int kColumns, int kAdd, int kTransposeA, int kTransposeB>
HEDDLE_DEVICE void wgmma(float* d, uint64_t a, uint64_t b) {
  if constexpr (kColumns == 64) {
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

/// d += a b over 16 terms, `a` in registers.
template <typename T, int kColumns, int kTransposeB>
HEDDLE_DEVICE void wgmma(float* d, const uint32_t* a, uint64_t b) {
  if constexpr (kColumns == 48) {
    HEDDLE_WGMMA("m64n48k16", "{" HEDDLE_FIRST_24 "}, {%24,%25,%26,%27}, %28, 1, 1, 1, %29;"
                 : HEDDLE_16("+f", d, 0), HEDDLE_8("+f", d, 16) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(kTransposeB))
  } else if constexpr (kColumns == 96) {
    HEDDLE_WGMMA("m64n96k16", "{" HEDDLE_FIRST_48 "}, {%48,%49,%50,%51}, %52, 1, 1, 1, %53;"
                 : HEDDLE_32("+f", d, 0), HEDDLE_16("+f", d, 32) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(kTransposeB))
  } else if constexpr (kColumns == 64) {
    HEDDLE_WGMMA("m64n64k16", "{" HEDDLE_FIRST_32 "}, {%32,%33,%34,%35}, %36, 1, 1, 1, %37;"
                 : HEDDLE_32("+f", d, 0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(kTransposeB))
  } else {
    static_assert(kColumns == 128);
    HEDDLE_WGMMA("m64n128k16", "{" HEDDLE_FIRST_64 "}, {%64,%65,%66,%67}, %68, 1, 1, 1, %69;"
                 : HEDDLE_32("+f", d, 0), HEDDLE_32("+f", d, 32) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(kTransposeB))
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

HEDDLE_DEVICE void begin_product() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
HEDDLE_DEVICE void end_product() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

}  // namespace detail

/// Starts `result = a b`, a sum of `kTerms` terms.
template <typename T, int kTerms, int kColumns, int kRowsA, bool kSumsRowsA, int kRowsB, bool kSumsRowsB>
HEDDLE_DEVICE void start_product(Fragment<kColumns>& result, Operand<kRowsA, kSumsRowsA> a,
                                 Operand<kRowsB, kSumsRowsB> b) {
  detail::begin_product();
  detail::wgmma<T, kColumns, 0, kSumsRowsA, kSumsRowsB>(result.values, a.descriptor(0, 0), b.descriptor(0, 0));
#pragma unroll
  for (int term = 16; term < kTerms; term += 16) {
    detail::wgmma<T, kColumns, 1, kSumsRowsA, kSumsRowsB>(result.values, a.descriptor(term, 0), b.descriptor(term, 0));
  }
  detail::end_product();
}

/// Starts `sum += a b`. `sum` may not change until the product has finished.
template <typename T, int kTerms, int kColumns, int kRowsA, bool kSumsRowsA, int kRowsB, bool kSumsRowsB>
HEDDLE_DEVICE void start_accumulating(Fragment<kColumns>& sum, Operand<kRowsA, kSumsRowsA> a,
                                      Operand<kRowsB, kSumsRowsB> b) {
  detail::pin(sum);
  detail::begin_product();
#pragma unroll
  for (int term = 0; term < kTerms; term += 16) {
    detail::wgmma<T, kColumns, 1, kSumsRowsA, kSumsRowsB>(sum.values, a.descriptor(term, 0), b.descriptor(term, 0));
  }
  detail::end_product();
}

/// The same with `a` in registers, which may not change either.
template <typename T, int kColumns, int kTerms, int kRowsB, bool kSumsRowsB>
HEDDLE_DEVICE void start_accumulating(Fragment<kColumns>& sum, PackedFragment<kTerms>& a,
                                      Operand<kRowsB, kSumsRowsB> b) {
  constexpr int kWidth = kColumns < 128 ? kColumns : 128;
  detail::pin(sum);
  detail::pin(a);
  detail::begin_product();
#pragma unroll
  for (int term = 0; term < kTerms; term += 16) {
#pragma unroll
    for (int column = 0; column < kColumns; column += kWidth) {
      detail::wgmma<T, kWidth, kSumsRowsB>(&sum.values[column / 2], &a.pairs[term / 4], b.descriptor(term, column));
    }
  }
  detail::end_product();
}

/// Counts as a product, in the place of one that is left out.
HEDDLE_DEVICE void start_nothing() {
  detail::begin_product();
  detail::end_product();
}

/// Waits for all products but the `kPending` latest. `results` are those that the caller goes on to read.
template <int kPending, typename... Fragments>
HEDDLE_DEVICE void finish_products(Fragments&... results) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  (detail::pin(results), ...);
}

}  // namespace heddle::cuda::hopper
