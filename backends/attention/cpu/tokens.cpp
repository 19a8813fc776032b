#include <heddle/backends/attention/cpu/tokens.h>
#include <heddle/backends/attention/cpu/vectorized.h>

#include <cstring>
#include <utility>

namespace heddle::backends::tiled {
namespace {

/// The tokens or the channels of a copy, with their stride on each side.
struct Axis {
  int64_t size;
  int64_t from;
  int64_t to;
};

template <typename From, typename To>
void copy_line(const From* from, To* to, int64_t size, float factor) {
#pragma omp simd
  for (int64_t i = 0; i < size; ++i) to[i] = static_cast<float>(from[i]) * factor;
}

/// Copies 8 x 8 elements, whose rows lie `from_stride` apart, into columns that lie `to_stride` apart.
template <typename From, typename To>
void copy_transposed(const From* from, int64_t from_stride, To* to, int64_t to_stride, float factor) {
  EightFloats rows[8];
  float line[8];
#pragma GCC unroll 8
  for (int i = 0; i < 8; ++i) {
    copy_line(from + (i * from_stride), line, 8, factor);
    rows[i] = eight_floats_at(line);
  }
  transpose(rows);
#pragma GCC unroll 8
  for (int i = 0; i < 8; ++i) {
    eight_floats_at(line) = rows[i];
    copy_line(line, to + (i * to_stride), 8, 1);
  }
}

template <typename From, typename To>
void copy_as(const Tokens& source, const Tokens& target, float factor) {
  const auto* const from = reinterpret_cast<const From*>(source.data);
  auto* const to = reinterpret_cast<To*>(target.data);
  Axis outer{std::min(source.count, target.count), source.token_stride, target.token_stride};
  Axis inner{std::min(source.channels, target.channels), source.channel_stride, target.channel_stride};
  if (inner.size == 1 || (outer.from == 1 && inner.from != 1)) std::swap(outer, inner);
  if (inner.from == 1 && inner.to == 1) {
    for (int64_t i = 0; i < outer.size; ++i)
      copy_line(from + (i * outer.from), to + (i * outer.to), inner.size, factor);
    return;
  }
  const bool transposes = inner.from == 1 && outer.to == 1;
  const int64_t block_rows = transposes ? outer.size / 8 * 8 : 0;
  const int64_t block_columns = inner.size / 8 * 8;
  for (int64_t i = 0; i < block_rows; i += 8) {
    for (int64_t j = 0; j < block_columns; j += 8) {
      copy_transposed(from + (i * outer.from) + j, outer.from, to + (j * inner.to) + i, inner.to, factor);
    }
  }
  for (int64_t i = 0; i < outer.size; ++i) {
    for (int64_t j = i < block_rows ? block_columns : 0; j < inner.size; ++j) {
      to[(i * outer.to) + (j * inner.to)] = static_cast<float>(from[(i * outer.from) + (j * inner.from)]) * factor;
    }
  }
}

/// Calls `visit(first, bytes)` on runs of memory that together are the tokens.
template <typename Visit>
void for_each_run(const Tokens& tokens, Visit visit) {
  const auto element = static_cast<int64_t>(c10::elementSize(tokens.type));
  Axis outer{tokens.count, tokens.token_stride, 0};
  Axis inner{tokens.channels, tokens.channel_stride, 0};
  if (outer.from == 1 && inner.from != 1) std::swap(outer, inner);
  const int64_t run = inner.from == 1 ? inner.size : 1;
  for (int64_t i = 0; i < outer.size; ++i) {
    for (int64_t j = 0; j < inner.size; j += run) {
      visit(tokens.data + (((i * outer.from) + (j * inner.from)) * element), run * element);
    }
  }
}

}  // namespace

HEDDLE_VECTORIZED void copy(const Tokens& from, const Tokens& to, float factor) {
  if (from.type == c10::kBFloat16) return copy_as<c10::BFloat16, float>(from, to, factor);
  if (from.type == c10::kHalf) return copy_as<c10::Half, float>(from, to, factor);
  if (to.type == c10::kBFloat16) return copy_as<float, c10::BFloat16>(from, to, factor);
  if (to.type == c10::kHalf) return copy_as<float, c10::Half>(from, to, factor);
  copy_as<float, float>(from, to, factor);
}

void set_to_zero(const Tokens& tokens) {
  for_each_run(tokens, [](std::byte* first, int64_t bytes) { std::memset(first, 0, bytes); });
}

[[gnu::flatten]] void prefetch(const Tokens& tokens) {
  constexpr int64_t kCacheLine = 64;
  if (tokens.token_stride != 1 && tokens.channel_stride != 1) return;
  for_each_run(tokens, [](const std::byte* first, int64_t bytes) {
    for (int64_t i = 0; i < bytes; i += kCacheLine) __builtin_prefetch(first + i, /*rw=*/0, /*locality=*/2);
  });
}

}  // namespace heddle::backends::tiled
