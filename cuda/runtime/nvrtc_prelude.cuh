#pragma once

// NVRTC has neither the standard library nor the toolkit's headers, and running Heddle needs no toolkit. So it gets
// this file in place of each of them. What only host code calls is declared, and never defined.

using int8_t = signed char;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using int32_t = int;
using uint32_t = unsigned;
using int64_t = long;
using uint64_t = unsigned long;
using uintptr_t = unsigned long;

#define INFINITY __builtin_bit_cast(float, 0x7F800000)

namespace std {

template <typename, typename>
inline constexpr bool is_same_v = false;
template <typename T>
inline constexpr bool is_same_v<T, T> = true;

template <bool kValue>
struct bool_constant {
  static constexpr bool value = kValue;
  template <typename IfTrue, typename IfFalse>
  using Choice = IfTrue;
};
template <>
struct bool_constant<false> {
  static constexpr bool value = false;
  template <typename IfTrue, typename IfFalse>
  using Choice = IfFalse;
};
using true_type = bool_constant<true>;
using false_type = bool_constant<false>;

template <bool kCondition, typename IfTrue, typename IfFalse>
using conditional_t = typename bool_constant<kCondition>::template Choice<IfTrue, IfFalse>;

template <typename Function, typename... Arguments>
concept invocable = requires(Function function, Arguments... arguments) { function(arguments...); };

template <typename T>
T min(T, T);
template <typename T>
T max(T, T);
template <typename T>
T clamp(T, T, T);
unsigned bit_ceil(unsigned);
int countr_zero(unsigned);

}  // namespace std

struct __half {
  uint16_t bits;

  __half() = default;
  explicit __half(float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
  explicit operator float() const {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
};

struct __nv_bfloat16 {
  uint16_t bits;

  __nv_bfloat16() = default;
  explicit __nv_bfloat16(float value) { asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
  explicit operator float() const { return __uint_as_float(uint32_t{bits} << 16U); }
};

struct alignas(4) __half2 {
  __half x, y;
};

inline float2 __half22float2(__half2 pair) { return {static_cast<float>(pair.x), static_cast<float>(pair.y)}; }

template <typename T>
  requires(std::is_same_v<T, __half> || std::is_same_v<T, __nv_bfloat16>)
T __ldg(const T* source) {
  T value;
  value.bits = __ldg(&source->bits);
  return value;
}

struct alignas(__CUDACC_VER_MAJOR__ >= 13 ? 128 : 64) CUtensorMap {
  uint64_t opaque[16];
};
