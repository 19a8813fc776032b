#pragma once

#include <heddle/tests/support/attention_case.h>

namespace heddle::testing {

/// The behaviour that every backend keeps. The cases are in the files suite*_test.cpp.
class Attention : public OnTarget {
 protected:
  static AttentionCase make(Shape shape = {}) { return {GetParam(), shape}; }
  static Tensor randn(at::IntArrayRef sizes) { return GetParam().randn(sizes); }
  static Tensor random_bools(at::IntArrayRef sizes, double rate) {
    return torch::rand(sizes, GetParam().device) < rate;
  }
  static Tensor integers(const std::vector<int64_t>& values) { return torch::tensor(values).to(GetParam().device); }
  static bool draws_our_dropout() { return GetParam().backend != "sdpa"; }
};

}  // namespace heddle::testing
