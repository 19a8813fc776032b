#pragma once

// Kernels that are compiled at run time, by the NVRTC that LibTorch ships, and kept on disk. Only a build with
// HEDDLE_WITH_NVRTC has the compiler.

#include <functional>
#include <string>

namespace heddle::backends::nvrtc {

struct Request {
  std::string code;             ///< The code may include the headers of cuda::kernel_sources().
  std::string kernel;           ///< the C++ name of one kernel in it
  std::string replaced_header;  ///< the name of the one such header that gets the text `replacement`
  std::string replacement;
  int capability;  ///< such as 90
};

struct Binary {
  std::string symbol;
  std::string cubin;
  std::string log;  ///< the compiler's, with its count of registers and spills
};

/// Why this process cannot compile and load kernels; empty if it can. It needs no GPU, nor do the next two.
std::string lack();

/// Returns a hash of all that the binary depends on.
std::string fingerprint(const Request& request);

/// Throws c10::Error with the compiler's log.
Binary compile(const Request& request);

/// Returns the kernel's cudaKernel_t, which serves every device until the process ends.
void* load(const Binary& binary);

/// Returns the binary that the disk has under `fingerprint`, or else that of `make()`, which it stores there. A cache
/// that is damaged or cannot be written only costs time.
Binary cached(const std::string& fingerprint, const std::function<Binary()>& make);

}  // namespace heddle::backends::nvrtc
