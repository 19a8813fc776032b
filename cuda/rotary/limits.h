#pragma once

namespace heddle::cuda::rotary {

/// A warp's registers hold a whole row.
inline constexpr int kMaxHeadDim = 512;

}  // namespace heddle::cuda::rotary
