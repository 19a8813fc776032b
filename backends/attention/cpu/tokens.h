#pragma once

// Views of tensors that cost nothing to make or to cut, and the copies between them and float32 matrices.

#include <c10/core/ScalarType.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

namespace heddle::backends::tiled {

/// Some consecutive tokens of one head. Strides count elements.
struct Tokens {
  std::byte* data;
  c10::ScalarType type;
  int64_t count;
  int64_t channels;
  int64_t token_stride;
  int64_t channel_stride;

  /// Returns up to `most` tokens from `first` on.
  [[nodiscard]] Tokens slice(int64_t first, int64_t most) const {
    first = std::min(first, count);
    Tokens part = *this;
    part.data += first * token_stride * static_cast<int64_t>(c10::elementSize(type));
    part.count = std::min(most, count - first);
    return part;
  }
};

/// A [B, H, S, D] tensor, or none. An axis of size 1 has the stride 0, so it broadcasts.
struct Heads {
  std::byte* data = nullptr;
  c10::ScalarType type = c10::kFloat;
  int64_t channels = 0;
  std::array<int64_t, 4> strides{};

  [[nodiscard]] bool defined() const { return data != nullptr; }

  [[nodiscard]] std::byte* at(int64_t batch, int64_t head, int64_t token, int64_t channel = 0) const {
    const int64_t index = (batch * strides[0]) + (head * strides[1]) + (token * strides[2]) + (channel * strides[3]);
    return data + (index * static_cast<int64_t>(c10::elementSize(type)));
  }

  [[nodiscard]] Tokens tokens(int64_t batch, int64_t head, int64_t first, int64_t count) const {
    return {at(batch, head, first), type, count, channels, strides[2], strides[3]};
  }
};

/// Copies the tokens and channels that both have, times `factor`. One is float32, and the other may have 16 bits.
void copy(const Tokens& from, const Tokens& to, float factor = 1);

void set_to_zero(const Tokens& tokens);

/// Starts to bring tokens into the cache. A head's rows are too short, and too far apart, for the processor to fetch
/// them ahead by itself.
void prefetch(const Tokens& tokens);

}  // namespace heddle::backends::tiled
