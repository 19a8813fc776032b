#pragma once

// The step that a warp's GEMMs are made of: two operands of 16 vectors each, loaded from tiles or taken from a
// fragment, and mma.sync of the two into a 16 x 16 accumulator. K is the axis that a GEMM sums over.

#include <heddle/cuda/ptx/sm80/tile.cuh>

namespace heddle::cuda::sm80 {

/// One MMA instruction covers this much of K.
template <typename T>
inline constexpr int kMmaK = 32 / sizeof(T);

/// An operand of one MMA is 16 vectors of kMmaK elements. A word has eight of the vectors, and half of their K.
struct Operand {
  uint32_t words[4];
};

/// The instruction wants the words of its two operands in different orders.
enum Side : uint8_t { kLeft, kRight };

HEDDLE_DEVICE constexpr int first_vector(Side side, int word) { return 8 * (side == kLeft ? word % 2 : word / 2); }
HEDDLE_DEVICE constexpr int half_of_k(Side side, int word) { return side == kLeft ? word / 2 : word % 2; }

/// Loads the tile's rows from `row` as vectors, with K starting at `column`.
template <Side kSide, typename AnyTile>
HEDDLE_DEVICE Operand load_rows(const AnyTile& tile, int row, int column, int lane) {
  Operand operand;
  uint32_t* words = operand.words;
  const auto* source =
      tile.at(row + first_vector(kSide, lane / 8) + (lane % 8), column + (half_of_k(kSide, lane / 8) * tile.kChunk));
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(shared_address(source)));
  return operand;
}

/// Loads the tile's columns from `column` as vectors, with K starting at `row`. In float32 the halves of K are its even
/// and its odd elements, which is how a fragment holds them.
template <Side kSide, typename AnyTile>
HEDDLE_DEVICE Operand load_columns(const AnyTile& tile, int row, int column, int lane) {
  Operand operand;
  uint32_t* words = operand.words;
  if constexpr (sizeof(*tile.at(0, 0)) == 4) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      words[i] = __float_as_uint(
          *tile.at(row + (lane % 4 * 2) + half_of_k(kSide, i), column + first_vector(kSide, i) + (lane / 4)));
    }
  } else {
    const auto* source =
        tile.at(row + (8 * half_of_k(kSide, lane / 8)) + (lane % 8), column + first_vector(kSide, lane / 8));
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(shared_address(source)));
  }
  return operand;
}

template <int kColumns>
HEDDLE_DEVICE Operand operand_at(const PackedFragment<kColumns>& a, int k) {
  const uint32_t* pairs = &a.pairs[k / 4];
  return {pairs[0], pairs[1], pairs[2], pairs[3]};
}

template <int kColumns>
HEDDLE_DEVICE Operand operand_at(const Fragment<kColumns>& a, int k) {
  const float* values = &a.values[k / 2];
  return {__float_as_uint(values[0]), __float_as_uint(values[2]), __float_as_uint(values[1]),
          __float_as_uint(values[3])};
}

/// Adds the dot products of all of `a`'s vectors with all of `b`'s to the 8 values at `d`.
template <typename T>
HEDDLE_DEVICE void mma(float* d, const Operand& a, const Operand& b) {
#define HEDDLE_MMA(shape, type)                                                                 \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type                                   \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                              \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                          \
      : "r"(a.words[0]), "r"(a.words[1]), "r"(a.words[2]), "r"(a.words[3]), "r"(b.words[word]), \
        "r"(b.words[word + 1]))
#pragma unroll
  for (int word = 0; word < 4; word += 2, d += 4) {
    if constexpr (std::is_same_v<T, float>) {
      HEDDLE_MMA("m16n8k8", "tf32");
    } else if constexpr (std::is_same_v<T, __half>) {
      HEDDLE_MMA("m16n8k16", "f16");
    } else {
      HEDDLE_MMA("m16n8k16", "bf16");
    }
  }
#undef HEDDLE_MMA
}

}  // namespace heddle::cuda::sm80
