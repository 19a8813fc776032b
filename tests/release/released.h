#pragma once

// The programs in tests/release follow the released manual, and link the shared library as users do. A change that
// makes one fail breaks users' programs too. What the manual never shows does not belong here.

#include <gtest/gtest.h>
#include <heddle/heddle.h>
#include <heddle/tests/support/files.h>
#include <torch/torch.h>

namespace released {

using heddle::testing::TemporaryFolder;
using torch::Tensor;

inline bool is_close(const Tensor& actual, const Tensor& expected) {
  return actual.sizes() == expected.sizes() && actual.allclose(expected, 1e-4, 1e-5);
}

/// Varied values that depend on no generator.
inline Tensor wave(at::IntArrayRef sizes, double frequency = 1) {
  return torch::arange(c10::multiply_integers(sizes), torch::kDouble)
      .mul(frequency)
      .sin()
      .view(sizes)
      .to(torch::kFloat);
}

}  // namespace released
