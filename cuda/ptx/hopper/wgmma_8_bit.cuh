#pragma once

// A warpgroup's GEMMs of INT8 and FP8 (E4M3) operands. An operand in shared memory is a Tile with a row of 128 bytes
// for each vector, because 8-bit operands must be K-major.

#include <heddle/cuda/ptx/hopper/wgmma.cuh>

namespace heddle::cuda::hopper {

template <int kRows>
using ByteTile = Tile<kRows, kPanelColumns>;

/// Word (group, half) has the four elements of K from `16 * group + 4 * (lane % 4)`, in the fragment's row `half`.
template <int kGemmK>
using ByteFragment = PackedFragment<kGemmK / 2>;

/// An int32 accumulator, laid out as a Fragment<128>.
struct IntegerFragment {
  int values[Fragment<128>::kSize];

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

  /// Returns the lane's largest value in one of its rows. Hopper takes the maximum of three at once, and a tree keeps
  /// it busy.
  [[nodiscard]] HEDDLE_DEVICE int largest(int half) const {
    const auto at = [&](int index) { return values[(index / 2 * 4) + (2 * half) + (index % 2)]; };
    int tops[2] = {at(0), at(1)};
#pragma unroll
    for (int index = 2; index < 32; index += 2)
      tops[index / 2 % 2] = __vimax3_s32(tops[index / 2 % 2], at(index), at(index + 1));
    return max(tops[0], tops[1]);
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
/// Returns `a b`, for the 64 rows of `a` from `row`.
template <int kGemmK, int kRows>
HEDDLE_DEVICE IntegerFragment int8_gemm(const ByteTile<kRows>& a, int row, const ByteTile<128>& b) {
  IntegerFragment accumulator;
  detail::wgmma_fence();
#pragma unroll
  for (int step = 0; step < kGemmK / 32; ++step) {
    asm volatile("{.reg .pred adds; setp.ne.b32 adds, %66, 0; wgmma.mma_async.sync.aligned.m64n128k32.s32.s8.s8 "
                 "{" HEDDLE_FIRST_64 "}, %64, %65, adds;}"
                 : HEDDLE_32("+r", accumulator.values, 0), HEDDLE_32("+r", accumulator.values, 32)
                 : "l"(rows_of(a, row).descriptor(16 * step, 0)), "l"(rows_of(b).descriptor(16 * step, 0)), "r"(step));
  }
  detail::wgmma_commit();
  wait_for_gemms<0>();
#pragma unroll
  for (int& value : accumulator.values) asm volatile("" : "+r"(value)::"memory");
  return accumulator;
}

/// Starts `accumulator = a b`, or `+=` if it `adds`. The tensor cores keep only about 14 bits of the accumulator.
template <int kColumns>
HEDDLE_DEVICE void start_fp8_gemm(Fragment<kColumns>& accumulator, ByteFragment<128>& a, const ByteTile<kColumns>& b,
                                     bool adds) {
  detail::pin(accumulator);
  detail::pin(a);
  detail::wgmma_fence();
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    const uint32_t* words = &a.pairs[4 * step];
    const uint64_t descriptor = rows_of(b).descriptor(16 * step, 0);
    const int accumulates = adds || step > 0 ? 1 : 0;
    if constexpr (kColumns == 64) {
      asm volatile("{.reg .pred adds; setp.ne.b32 adds, %37, 0; wgmma.mma_async.sync.aligned.m64n64k32.f32.e4m3.e4m3 "
                   "{" HEDDLE_FIRST_32 "}, {%32,%33,%34,%35}, %36, adds, 1, 1;}"
                   : HEDDLE_32("+f", accumulator.values, 0)
                   : "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]), "l"(descriptor), "r"(accumulates));
    } else {
      asm volatile("{.reg .pred adds; setp.ne.b32 adds, %69, 0; wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3 "
                   "{" HEDDLE_FIRST_64 "}, {%64,%65,%66,%67}, %68, adds, 1, 1;}"
                   : HEDDLE_32("+f", accumulator.values, 0), HEDDLE_32("+f", accumulator.values, 32)
                   : "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]), "l"(descriptor), "r"(accumulates));
    }
  }
  detail::wgmma_commit();
}
// clang-format on

}  // namespace heddle::cuda::hopper
