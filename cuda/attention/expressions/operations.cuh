#pragma once

// Generated code is written in these terms.

#include <heddle/cuda/attention/expressions/params.h>
#include <heddle/cuda/ptx/warp/math.cuh>

namespace heddle::cuda::attention {

/// A Point is one score's coordinates. An expression is inlined for each of a lane's scores, and the compiler then
/// computes once whatever they share: a row, a column or a diagonal.
struct Point {
  const Expressions& tables;
  int b;
  int h;
  int i;
  int j;
  int distance;  ///< j - i, in a form in which the compiler sees that a diagonal's scores share it
  int query_length;
  int key_length;
  bool has_terms = false;  ///< SharedTerms has computed `terms` ahead.
  float terms[Expressions::kMaxSharedTerms] = {};

  HEDDLE_DEVICE static Point of(const Expressions& tables, const Sequence& sequence, int head, int query, int key) {
    const int i = query + sequence.shift;
    return {tables, sequence.index, head, i, key, key - i, sequence.query_length, sequence.key_length};
  }

  [[nodiscard]] HEDDLE_DEVICE Point moved(int queries, int keys) const {
    __builtin_assume(j + keys >= 0);  // The assumption shortens `//` and `%`.
    return {tables, b, h, i + queries, j + keys, distance + (keys - queries), query_length, key_length};
  }
};

/// The positions that a term, or the indices of a table's read, depend on. A term that reads the score s has kBoth.
enum class Axis : uint8_t { kNone, kKey, kQuery, kDiagonal, kBoth };

template <Axis kAxis>
struct Along {};

namespace operations {

// Integers wrap around. If overflow were undefined, the compiler could conclude that an index needs no clamp.
HEDDLE_DEVICE int add(int x, int y) { return static_cast<int>(static_cast<unsigned>(x) + y); }
HEDDLE_DEVICE int subtract(int x, int y) { return static_cast<int>(static_cast<unsigned>(x) - y); }
HEDDLE_DEVICE int multiply(int x, int y) { return static_cast<int>(static_cast<unsigned>(x) * y); }
HEDDLE_DEVICE int absolute(int x) { return x < 0 ? subtract(0, x) : x; }

HEDDLE_DEVICE int modulo(int x, int y) {
  if (y == 0 || y == -1) return 0;
  const int rest = x % y;
  return (y > 0 ? rest < 0 : rest > 0) ? rest + y : rest;
}

HEDDLE_DEVICE int floor_divide(int x, int y) {
  if (y == 0 || y == -1) return multiply(x, y);
  return (x / y) - (modulo(x, y) != x % y ? 1 : 0);
}

/// The exponent is a constant that is not negative.
HEDDLE_DEVICE int power(int x, int y) {
  int result = 1;
#pragma unroll
  for (int bit = 30; bit >= 0; --bit) result = multiply(multiply(result, result), ((y >> bit) & 1) != 0 ? x : 1);
  return result;
}

// The compiler may fuse none of these, so that forward and backward get the same bits.
HEDDLE_DEVICE float add(float x, float y) { return __fadd_rn(x, y); }
HEDDLE_DEVICE float subtract(float x, float y) { return __fsub_rn(x, y); }
HEDDLE_DEVICE float multiply(float x, float y) { return __fmul_rn(x, y); }
HEDDLE_DEVICE float absolute(float x) { return fabsf(x); }

/// Returns x ** y from `size`, which is |x| ** y.
HEDDLE_DEVICE float signed_power(float x, float y, float size) {
  const float parity = y - (2 * floorf(y / 2));
  const float sign = parity == 0 ? 1 : (parity == 1 ? -1 : __int_as_float(-1));
  return size * (x < 0 ? sign : 1);
}

/// Approximate math functions of an instruction or two, for 16-bit attention, like the built-in soft cap's tanh.
struct Fast {
  HEDDLE_DEVICE static float divide(float x, float y) { return __fdividef(x, y); }
  HEDDLE_DEVICE static float exp(float x) { return fast_exp(x); }
  HEDDLE_DEVICE static float exp2(float x) { return fast_exp2(x); }
  HEDDLE_DEVICE static float log(float x) { return __logf(x); }
  HEDDLE_DEVICE static float log1p(float x) {
    return fabsf(x) < 0x1p-6F ? x * fmaf(x, fmaf(x, 1 / 3.0F, -0.5F), 1) : log(1 + x);
  }
  HEDDLE_DEVICE static float sqrt(float x) {
    asm("sqrt.approx.f32 %0, %0;" : "+f"(x));
    return x;
  }
  HEDDLE_DEVICE static float tanh(float x) { return fast_tanh(x); }
  HEDDLE_DEVICE static float power(float x, float y) {
    return signed_power(x, y, exp2(y * __log2f(y == 0 ? 1 : fabsf(x))));
  }
  HEDDLE_DEVICE static float sigmoid(float x) { return divide(1, 1 + exp(-x)); }
};

/// Math functions accurate to about the last place. Float32 attention takes them, and so does whatever a comparison or
/// an index reads. Most of CUDA's own functions have branches, and hundreds of those beside a wgmma take ptxas minutes
/// to compile.
struct Exact {
  HEDDLE_DEVICE static float divide(float x, float y) {
    float rough = 0;
    asm("div.full.f32 %0, %1, %2;" : "=f"(rough) : "f"(x), "f"(y));
    return corrected(rough, Fast::divide(fmaf(-rough, y, x), y));
  }
  HEDDLE_DEVICE static float exp(float x) { return expf(x); }
  HEDDLE_DEVICE static float exp2(float x) { return exp2f(x); }
  HEDDLE_DEVICE static float log(float x) { return logf(x); }
  HEDDLE_DEVICE static float log1p(float x) {
    return corrected(log(1 + x), Fast::divide(subtract(x, subtract(add(1.0F, x), 1.0F)), 1 + x));
  }
  HEDDLE_DEVICE static float sqrt(float x) {
    const float rough = Fast::sqrt(x);
    return corrected(rough, Fast::divide(fmaf(-rough, rough, x), 2 * rough));
  }
  HEDDLE_DEVICE static float tanh(float x) {
    const float decay = exp(-2 * fabsf(x));
    const float y = x * x;
    const float series = fmaf(y, fmaf(y, fmaf(y, fmaf(y, 62 / 2835.0F, -17 / 315.0F), 2 / 15.0F), -1 / 3.0F), 1);
    const bool is_small = fabsf(x) < 0.25F;
    return copysignf(divide(is_small ? x * series : 1 - decay, is_small ? 1 : 1 + decay), x);
  }
  HEDDLE_DEVICE static float sigmoid(float x) { return divide(1, 1 + exp(-x)); }
  HEDDLE_DEVICE static float power(float x, float y) {
    const float base = y == 0 ? 1 : fabsf(x);
    const float rough = exp2f(y * log2f(base));
    const auto error = static_cast<float>((y * wide_log(base)) - wide_log(rough));
    return signed_power(x, y, rough > 0x1p-126F && base > 0x1p-126F ? corrected(rough, rough * error) : rough);
  }

 private:
  /// Returns the logarithm of a normal number, to 36 bits. Its mantissa m lies around 1, and log m = 2 atanh((m - 1) /
  /// (m + 1)).
  HEDDLE_DEVICE static double wide_log(float x) {
    const int exponent = (__float_as_int(x) - __float_as_int(0.7071F)) >> 23;
    const double mantissa = __int_as_float(__float_as_int(x) - (exponent * (1 << 23)));
    const double reciprocal = Fast::divide(1, static_cast<float>(mantissa + 1));
    const double ratio = (mantissa - 1) * reciprocal * (2 - ((mantissa + 1) * reciprocal));
    double series = 0;
#pragma unroll
    for (int n = 13; n > 0; n -= 2) series = (series * ratio * ratio) + (2.0 / n);
    return (exponent * 0.6931471805599453) + (ratio * series);
  }

  /// Takes a step of Newton's method. Where an operand is 0 or infinite, the step is NaN and the rough value is right.
  HEDDLE_DEVICE static float corrected(float rough, float step) {
    return fabsf(step) < kInfinity ? add(rough, step) : rough;
  }
};

/// The quotient may have been rounded up to a whole number, which the remainder's sign shows.
HEDDLE_DEVICE float floor_divide(float x, float y) {
  const float quotient = floorf(Exact::divide(x, y));
  const float rest = fmaf(-quotient, y, x);
  return (y > 0 ? rest < 0 : rest > 0) ? quotient - 1 : quotient;
}

HEDDLE_DEVICE float modulo(float x, float y) { return fmaf(-floor_divide(x, y), y, x); }

/// Returns an entry's index among the tables of its type. Its table's `numbers` start at `first`.
template <typename... Indices>
HEDDLE_DEVICE int entry(const Point& at, int first, Indices... indices) {
  const int* const numbers = at.tables.numbers + first;
  int within = 0;
  [[maybe_unused]] int axis = 0;
  ((++axis, within = (within * numbers[axis]) + clamped(indices, 0, numbers[axis] - 1)), ...);
  return numbers[0] + within;
}

// The compiler may merge equal reads, and move them ahead, since every entry exists.
HEDDLE_DEVICE float read_real(const Point& at, int entry) {
  float value = 0;
  asm("ld.global.nc.f32 %0, [%1];" : "=f"(value) : "l"(at.tables.reals + entry));
  return value;
}

HEDDLE_DEVICE int read_integer(const Point& at, int entry) {
  int low_word = 0;
  asm("ld.global.nc.s32 %0, [%1];" : "=r"(low_word) : "l"(at.tables.integers + entry));
  return low_word;
}

}  // namespace operations
}  // namespace heddle::cuda::attention
