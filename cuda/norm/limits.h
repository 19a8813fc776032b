#pragma once

namespace heddle::cuda::norm {

/// A block's registers hold a whole row.
inline constexpr int kMaxWidth = 8192;

}  // namespace heddle::cuda::norm
