#pragma once

// The families of fused kernels, what each of them supports, and which one takes a call.

#include <heddle/backends/attention/backend.h>

namespace heddle::backends::flash {

enum class Mainloop : uint8_t { kHopper, kSm80, kFewKeys, kDecode };

/// Which instructions a backend may use.
enum class Instructions : uint8_t { kBest, kSm80 };

struct Family {
  Mainloop mainloop;
  Features features;
  int64_t widest_head;
};

inline constexpr Features kSharedFeatures = [] {
  using enum Feature;
  return Features{kGroupedHeads, kBand, kKeyLengths, kBoolMask, kFloatMask, kMaskGradient, kSinks, kDropout, kLse};
}();
inline constexpr Features kDenseFeatures =
    kSharedFeatures | Features{Feature::kSoftcap, Feature::kAlibi, Feature::kPacking, Feature::kOrigin};
inline constexpr Features kSparseFeatures = kSharedFeatures | Features{Feature::kLayout};
inline constexpr Features kCompiledFeatures =
    (kDenseFeatures - Features{Feature::kOrigin}) | Features{Feature::kExpressions, Feature::kLayout};

/// Some family has each of these.
inline constexpr Features kFeatures =
    kDenseFeatures | kCompiledFeatures | kSparseFeatures | Features{Feature::kFloat32};

/// Says why no family takes a call on a GPU that the build has kernels for. It reads sizes as symbols.
Refusal refuse_families(Instructions instructions, const AttentionCall& call);

/// Return the fastest family for each pass of a call, which must not have been refused.
const Family& forward_family(Instructions instructions, const AttentionCall& call, const at::Tensor& output);
const Family& backward_family(Instructions instructions, const AttentionCall& call, const at::Tensor& output);

}  // namespace heddle::backends::flash
