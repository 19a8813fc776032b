#pragma once

#include <c10/core/Allocator.h>
#include <heddle/backends/gemm/float8.h>
#include <heddle/backends/gemm/partial_sums.h>
#include <heddle/cuda/float8/launch.h>

namespace heddle::backends::gemm {

/// The arguments and the scratch memory of a kernel that writes a matrix's FP8 copies. It is made in a LaunchScope.
class Float8Launch {
 public:
  /// Reads only the sizes and the device of `matrix`.
  Float8Launch(const Operand& matrix, const Float8Copies& targets, const GradientExtras& extras = {});

  /// Writes the sum of the rows, after the kernel.
  void sum_parts() const { row_sum_.add_up(); }

  cuda::float8::Copies copies;

 private:
  c10::DataPtr maxima_;
  PartialSums row_sum_;
};

}  // namespace heddle::backends::gemm
