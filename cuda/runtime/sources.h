#pragma once

#include <span>

namespace heddle::cuda {

struct SourceFile {
  const char* name;  ///< as an #include has it
  const char* text;
};

/// Returns the headers of the attention kernels. The build copies them into the library, for NVRTC.
std::span<const SourceFile> kernel_sources();

}  // namespace heddle::cuda
