#pragma once

// This folder is a program written against the released interface, and it links the shared library as users do. A
// change that makes it fail breaks their programs too, so mend the library, and leave these tests as they are.

#include <gtest/gtest.h>
#include <heddle/heddle.h>
#include <heddle/tests/support/files.h>
#include <torch/torch.h>

namespace released {

using heddle::testing::TemporaryFolder;
using torch::Tensor;
using MaybeNumber = std::optional<double>;
using MaybeInteger = std::optional<int64_t>;

inline bool is_same(const Tensor& first, const Tensor& second) { return first.is_same(second); }
template <typename T>
bool is_same(const T& first, const T& second) {
  return first == second;
}

/// The references are not const, so they bind only to a getter of exactly the released type.
template <typename T>
void expect_option(const char* name, T& unset, const T& initial, T& set, const T& other) {
  EXPECT_TRUE(is_same(unset, initial)) << name << " has another default";
  EXPECT_TRUE(is_same(set, other)) << name << " does not keep its value";
}

/// Holds an option's name, type, default, setter and getter.
#define EXPECT_OPTION(Options, Type, name, initial, other) \
  expect_option<Type>(#name, Options().name(), initial, Options().name(other).name(), other)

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
