#pragma once

// Writes a call's expressions as the struct that cuda/attention/expressions/generated.cuh describes. It reads only
// their tree, so none of the caller's text reaches the compiler.

#include <heddle/core/expression/program.h>

namespace heddle::backends::flash {

/// All that the code depends on.
struct Specialization {
  std::string source;  ///< an expression::Source
  bool is_float32 = false;
  bool has_other_rules = false;  ///< a soft cap, ALiBi or a bias
  /// Whether the kernels take 16 by 16 scores at a time, whose `i` and `j` start at multiples of 16. A read such as
  /// `gate[i // 64, j // 64]` is then one number.
  bool has_aligned_strips = false;
  bool sums_tables = false;
  bool sums_exactly = false;

  auto operator<=>(const Specialization&) const = default;
};

std::string generate_code(const Specialization& specialization);

/// Returns where each tensor's offset stands in Expressions::numbers, and then the count of all numbers.
std::vector<int> first_numbers(const expression::Source& source);

}  // namespace heddle::backends::flash
