#pragma once

#include <cstddef>
#include <typeinfo>

namespace heddle::cuda::attention {

/// The name of the kernel `function<argument>`. The strings are literals.
struct KernelName {
  const char* header;    ///< its path in cuda/attention/
  const char* function;  ///< its name in this namespace
  const std::type_info* argument;
  size_t first_parameter_bytes;  ///< The compiled kernel must agree with the host about this.
};

/// The kernels with one call's expressions in them.
class CompiledKernels {
 public:
  virtual ~CompiledKernels() = default;

  /// Returns the kernel's cudaKernel_t. The first call may take seconds.
  virtual void* find(const KernelName& name) = 0;
};

}  // namespace heddle::cuda::attention
