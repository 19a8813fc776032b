#pragma once

// Linux grants more memory than it has, and later kills the process without a word. So the programs check first.

#include <c10/util/Exception.h>
#include <sys/sysinfo.h>

#include <algorithm>
#include <fstream>
#include <iomanip>
#include <string>

namespace heddle::programs {

/// The bytes of this machine's memory, or of its container's share.
inline double physical_memory() {
  struct sysinfo machine{};
  sysinfo(&machine);
  double memory = static_cast<double>(machine.totalram) * machine.mem_unit;
  for (const char* file : {"/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"}) {
    if (double share = 0; std::ifstream(file) >> share) memory = std::min(memory, share);
  }
  return memory;
}

/// The bytes of that memory and of the swap space.
inline double memory_limit() {
  struct sysinfo machine{};
  sysinfo(&machine);
  return physical_memory() + (static_cast<double>(machine.totalswap) * machine.mem_unit);
}

/// Throws if `what` needs more `bytes` than there are. The message ends with `advice`.
inline void require_memory(double bytes, const std::string& what, const std::string& advice,
                           double limit = memory_limit()) {
  constexpr double kGigabyte = 1e9;
  TORCH_CHECK(bytes <= limit, std::fixed, std::setprecision(1), what, " needs at least ", bytes / kGigabyte,
              " GB of memory, but the limit on this machine is ", limit / kGigabyte, " GB; ", advice);
}

}  // namespace heddle::programs
