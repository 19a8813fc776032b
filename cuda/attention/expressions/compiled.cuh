#pragma once

#include <heddle/cuda/attention/expressions/kernels.h>
#include <heddle/cuda/attention/params.h>
#include <heddle/cuda/runtime/launch.cuh>

namespace heddle::cuda::attention {

/// Returns `built_in`, which is `function<Argument>` of `header`, or the same kernel with the call's expressions
/// compiled into it. CUDA's runtime takes a cudaKernel_t wherever it takes a kernel's address.
template <typename Argument, typename First, typename... Others>
auto with_expressions(const ForwardParams& params, void (*built_in)(First, Others...), const char* header,
                      const char* function) {
  CompiledKernels* const kernels = params.scores.expressions.kernels;
  if (kernels == nullptr) return built_in;
  return reinterpret_cast<decltype(built_in)>(kernels->find({header, function, &typeid(Argument), sizeof(First)}));
}

}  // namespace heddle::cuda::attention
