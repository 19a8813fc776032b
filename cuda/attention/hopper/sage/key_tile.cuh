#pragma once

// Quantized keys and values lie in global memory as they will in shared memory, so one bulk TMA copy loads a tile.

#include <heddle/cuda/attention/hopper/sage/launch.h>
#include <heddle/cuda/attention/common/variant.cuh>
#include <heddle/cuda/ptx/hopper/wgmma_8_bit.cuh>

namespace heddle::cuda::attention::sage {

inline constexpr int kKeys = 128;
inline constexpr float kLargestInt8 = 127;
inline constexpr float kLargestFp8 = 448;

template <typename T, int kHeadDim, bool kHasFp8Values>
struct Config : Variant<T, kHeadDim, false, ScoreKind::kPlain, false> {
  static constexpr bool kFp8Values = kHasFp8Values;
  /// A tile of quantized keys, with a row for each key.
  using Keys = hopper::ByteTile<kKeys>;
  /// In FP8, this has a row for each channel. Of each 16 keys, 2t, 2t + 1, 2t + 8 and 2t + 9 are then its t-th word,
  /// since those are the four for which a lane holds P.
  using Values = std::conditional_t<kFp8Values, hopper::ByteTile<kHeadDim>, hopper::Tile<kKeys, kHeadDim>>;
};

/// A tile's integers and floats are multiplied by these scales. A lane scores keys 2t and 2t + 1 of every eight, so
/// those can have a scale of their own for free (SageAttention2's per-thread quantization). Values are floats, whose
/// range covers the differences between channels.
struct alignas(16) Scales {
  float keys[4];
  float values;
};

/// Where the parts of one tile lie in `key_tiles`.
template <typename C>
struct KeyTile {
  static constexpr int64_t kBytes = sizeof(typename C::Keys) + sizeof(typename C::Values) + 128;

  HEDDLE_DEVICE KeyTile(const Params& params, int batch, int key_head, int key) {
    const int64_t batch_head = (int64_t{batch} * params.key.heads) + key_head;
    keys = static_cast<char*>(params.key_tiles) +
           (((batch_head * ceil_div(params.key.rows, kKeys)) + (key / kKeys)) * kBytes);
    values = keys + sizeof(typename C::Keys);
    scales = values + sizeof(typename C::Values);
  }

  char* keys;
  char* values;
  char* scales;
};

/// Tracks the largest magnitude among some values. It is never 0, so it can be divided by, and a NaN stays one.
class Magnitude {
 public:
  HEDDLE_DEVICE void include(float value) { asm("max.NaN.f32 %0, %0, %1;" : "+f"(value_) : "f"(fabsf(value))); }
  HEDDLE_DEVICE void include_lanes(int lanes) {
    for (int distance = 1; distance < lanes; distance *= 2) include(__shfl_xor_sync(kAllLanes, value_, distance));
  }
  [[nodiscard]] HEDDLE_DEVICE float value() const { return value_; }

 private:
  float value_ = 0x1p-40F;
};

/// Calls `body<Config>()`.
template <typename Body>
void with_config(const Params& params, Body body) {
  with_16_bit_type(params.type, [&]<typename T>() {
    with_flag(params.padded_head_dim() == 64, [&]<bool kIsNarrow>() {
      with_flag(params.fp8_values,
                [&]<bool kFp8>() { body.template operator()<Config<T, kIsNarrow ? 64 : kMaxHeadDim, kFp8>>(); });
    });
  });
}

}  // namespace heddle::cuda::attention::sage
