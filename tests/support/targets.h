#pragma once

// Where a test runs, and how its results are judged.

#include <gtest/gtest.h>
#include <heddle/heddle.h>
#include <heddle/tests/support/errors.h>
#include <torch/torch.h>

namespace heddle::testing {

using torch::Tensor;
using Tensors = std::vector<Tensor>;

struct Target {
  torch::DeviceType device;
  torch::ScalarType type;
  std::string backend = "auto";

  [[nodiscard]] torch::TensorOptions options() const { return torch::dtype(type).device(device); }
  [[nodiscard]] bool is_flash() const { return backend.starts_with("flash"); }
  /// 512, or 256 where the backend stops there.
  [[nodiscard]] int64_t widest_head() const;
  /// Normal values, cut from a buffer of NaNs.
  [[nodiscard]] Tensor randn(at::IntArrayRef sizes) const;
};

/// Such as "Cuda_flash_Half".
std::string target_name(const ::testing::TestParamInfo<Target>& info);
std::ostream& operator<<(std::ostream& stream, const Target& target);

/// scripts/test-gpu fails a test that skips, unless its reason opens with this, or is "no Hopper GPU" on another card.
inline constexpr const char* kDoesNotApply = "does not apply: ";

/// Skips without a GPU, and for `flash` without one that it runs on. Seeds the generators.
class OnTarget : public ::testing::TestWithParam<Target> {
 protected:
  void SetUp() override;
};

/// What OnTarget does, for a test of `flash` in bfloat16.
class OnFlash : public ::testing::Test {
 protected:
  void SetUp() override;

  Target target_{torch::kCUDA, torch::kBFloat16, "flash"};
};

/// On each of the fused mainloops.
std::vector<Target> every_mainloop();

/// Each float type on the CPU and on the GPU.
std::vector<Target> every_type();

/// Turns LibTorch's deterministic flag on while it lives.
class Deterministic {
 public:
  Deterministic() { at::globalContext().setDeterministicAlgorithms(true, /*warn_only=*/false); }
  Deterministic(const Deterministic&) = delete;
  Deterministic& operator=(const Deterministic&) = delete;
  ~Deterministic() { at::globalContext().setDeterministicAlgorithms(false, /*warn_only=*/false); }
};

/// What a function gives, and the gradients of the inputs that require one.
struct Evaluation {
  Tensors outputs;
  Tensors gradients;
};

/// Runs from a fixed seed, with NaN in the GPU's free memory. Output i gets the gradient `incoming[i]`; by default,
/// fixed random values that every type holds exactly.
Evaluation evaluate(const TensorFunction& function, const Tensors& inputs, Tensors incoming = {});

/// Copies of the float tensors in float64, requiring a gradient where they did.
Tensors in_float64(const Tensors& tensors);

/// The rule for every kernel. Against `exact`, the largest error of an output may be twice that of `plain`, the formula
/// run in the type under test, and that of a gradient three times, plus a few units in the last place. Where `exact` is
/// finite, so must the result be.
void expect_accurate(const Evaluation& actual, const Evaluation& plain, const Evaluation& exact,
                     torch::ScalarType type);

/// `actual` against `formula`, on the inputs and on their float64 copies.
void expect_accurate(const TensorFunction& actual, const TensorFunction& formula, const Tensors& inputs);

void expect_identical(const Evaluation& actual, const Evaluation& expected);

}  // namespace heddle::testing
