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

/// A program may pick an overload by its type and deduce the struct from it, as language bindings do.
template <typename T, typename Options>
void expect_overloads(const char* name, Options options, const T& other, Options& (Options::*copy)(const T&),
                      Options& (Options::*move)(T&&), const T& (Options::*get)() const noexcept) {
  Options second = options;
  EXPECT_TRUE(is_same(((options.*copy)(other).*get)(), other)) << name << " does not keep a copied value";
  EXPECT_TRUE(is_same(((second.*move)(T(other)).*get)(), other)) << name << " does not keep a moved value";
}

/// Holds an option's name, type, default, setters and getters.
// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types and a name
#define EXPECT_OPTION(Options, Type, name, initial, other)                                                \
  expect_option<Type>(#name, Options().name(), initial, Options().name(other).name(), other);             \
  expect_overloads<Type>(#name, Options(), other, &decltype(Options())::name, &decltype(Options())::name, \
                         &decltype(Options())::name)
// NOLINTEND(bugprone-macro-parentheses)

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
