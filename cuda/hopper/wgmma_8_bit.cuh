#pragma once

// A warpgroup's matrix products of INT8 and FP8 (E4M3) operands. The left one is in registers, four terms to a word.
// The right one is a Tile with a row of 128 bytes for each result: 8-bit operands cannot be read along the other axis.

#include <heddle/cuda/hopper/wgmma.cuh>

namespace heddle::cuda::hopper {

template <int kRows>
using ByteTile = Tile<kRows, kPanelColumns>;

/// Word (group, half) has terms `16 * group + 4 * (lane % 4)` to 3 more, of the fragment's row `half`.
template <int kTerms>
using ByteFragment = PackedFragment<kTerms / 2>;

/// int32 values, laid out as a Fragment<128>.
struct IntegerFragment {
  int values[64];

  /// Each call converts anew, so that no register holds the float beside the integer.
  [[nodiscard]] HEDDLE_DEVICE float as_float(int group, int half, int odd) const {
    float value = 0;
    asm volatile("cvt.rn.f32.s32 %0, %1;" : "=f"(value) : "r"(values[(4 * group) + (2 * half) + odd]));
    return value;
  }

  [[nodiscard]] HEDDLE_DEVICE Fragment<128> as_floats() const {
    Fragment<128> floats;
    floats.for_each([&](float& value, int group, int half, int odd) { value = as_float(group, half, odd); });
    return floats;
  }
};

HEDDLE_DEVICE uint32_t pack_int8(float a, float b, float c, float d) {
  uint32_t word = 0;
  asm("{.reg .b32 high; cvt.pack.sat.s8.s32.b32 high, %4, %3, 0; cvt.pack.sat.s8.s32.b32 %0, %2, %1, high;}"
      : "=r"(word)
      : "r"(__float2int_rn(a)), "r"(__float2int_rn(b)), "r"(__float2int_rn(c)), "r"(__float2int_rn(d)));
  return word;
}

HEDDLE_DEVICE uint32_t pack_fp8(float a, float b, float c, float d) {
  uint32_t word = 0;
  asm("{.reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;"
      "mov.b32 %0, {low, high};}"
      : "=r"(word)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return word;
}

// clang-format off
/// Starts `result = a b`.
template <int kTerms>
HEDDLE_DEVICE void start_int8_product(IntegerFragment& result, ByteFragment<kTerms>& a, const ByteTile<128>& b) {
  detail::pin(a);
  detail::begin_product();
#pragma unroll
  for (int step = 0; step < kTerms / 32; ++step) {
    const uint32_t* words = &a.pairs[4 * step];
    asm volatile("{.reg .pred adds; setp.ne.b32 adds, %69, 0; wgmma.mma_async.sync.aligned.m64n128k32.s32.s8.s8 "
                 "{" HEDDLE_FIRST_32 "," HEDDLE_NEXT_32 "}, {%64,%65,%66,%67}, %68, adds;}"
                 : HEDDLE_32("+r", result.values, 0), HEDDLE_32("+r", result.values, 32)
                 : "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]),
                   "l"(rows_of(b).descriptor(16 * step, 0)), "r"(step));
  }
  detail::end_product();
}

/// Starts `sum = a b`, or `sum += a b` if it `adds`. The tensor cores keep only about 14 bits of `sum`.
template <int kColumns>
HEDDLE_DEVICE void start_fp8_product(Fragment<kColumns>& sum, ByteFragment<128>& a, const ByteTile<kColumns>& b,
                                     bool adds) {
  detail::pin(sum);
  detail::pin(a);
  detail::begin_product();
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    const uint32_t* words = &a.pairs[4 * step];
    const uint64_t descriptor = rows_of(b).descriptor(16 * step, 0);
    const int keeps = adds || step > 0 ? 1 : 0;
    if constexpr (kColumns == 64) {
      asm volatile("{.reg .pred adds; setp.ne.b32 adds, %37, 0; wgmma.mma_async.sync.aligned.m64n64k32.f32.e4m3.e4m3 "
                   "{" HEDDLE_FIRST_32 "}, {%32,%33,%34,%35}, %36, adds, 1, 1;}"
                   : HEDDLE_32("+f", sum.values, 0)
                   : "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]), "l"(descriptor), "r"(keeps));
    } else {
      asm volatile("{.reg .pred adds; setp.ne.b32 adds, %69, 0; wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3 "
                   "{" HEDDLE_FIRST_32 "," HEDDLE_NEXT_32 "}, {%64,%65,%66,%67}, %68, adds, 1, 1;}"
                   : HEDDLE_32("+f", sum.values, 0), HEDDLE_32("+f", sum.values, 32)
                   : "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]), "l"(descriptor), "r"(keeps));
    }
  }
  detail::end_product();
}
// clang-format on

/// Waits for all products but the `kPending` latest. `result` is what the caller goes on to read.
template <int kPending>
HEDDLE_DEVICE void finish_int8_product(IntegerFragment& result) {
  finish_products<kPending>();
#pragma unroll
  for (int& value : result.values) asm volatile("" : "+r"(value)::"memory");
}

}  // namespace heddle::cuda::hopper
