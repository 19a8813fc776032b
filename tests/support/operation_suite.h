#pragma once

// What every fused operation must pass. A case is a struct with three static functions:
//
//   Tensors inputs(const Target&);   // small, and all requiring a gradient
//   Tensors ours(const Tensors&);    // through the public function
//   Tensors formula(const Tensors&); // in plain LibTorch
//
//   INSTANTIATE_TYPED_TEST_SUITE_P(Cpu_Example, FusedOperationTest, OnCpu<ExampleCase>);
//   INSTANTIATE_TYPED_TEST_SUITE_P(Cuda_Example, FusedOperationTest, OnCuda<ExampleCase>);

#include <heddle/tests/support/targets.h>

namespace heddle::testing {

template <typename Case>
struct OnCpu : Case {
  static constexpr torch::DeviceType kDevice = torch::kCPU;
};

template <typename Case>
struct OnCuda : Case {
  static constexpr torch::DeviceType kDevice = torch::kCUDA;
};

/// The checks themselves, which do not depend on the case's type.
struct OperationChecks {
  Tensors (*inputs)(const Target&);
  TensorFunction ours;
  TensorFunction formula;
  torch::DeviceType device;

  void accuracy() const;
  void gradients_alone() const;
  void strides() const;
  void finite_differences() const;
  void create_graph() const;
  void repetition() const;
  void without_autograd() const;

  /// Returns inputs in the type that reaches the kernels on a GPU, and the fast path on the CPU.
  [[nodiscard]] Tensors usual_inputs() const;
};

template <typename Case>
class FusedOperationTest : public ::testing::Test {
 protected:
  void SetUp() override {
    torch::manual_seed(0);
    if (Case::kDevice == torch::kCUDA && !torch::cuda::is_available()) GTEST_SKIP() << "no GPU";
  }

  OperationChecks check_{Case::inputs, Case::ours, Case::formula, Case::kDevice};
};

TYPED_TEST_SUITE_P(FusedOperationTest);

TYPED_TEST_P(FusedOperationTest, MatchesItsFormulaInEveryType) { this->check_.accuracy(); }
TYPED_TEST_P(FusedOperationTest, GivesAnyOneGradientAlone) { this->check_.gradients_alone(); }
TYPED_TEST_P(FusedOperationTest, TakesInputsAndGradientsOfAnyStrides) { this->check_.strides(); }
TYPED_TEST_P(FusedOperationTest, HasFirstAndSecondDerivatives) { this->check_.finite_differences(); }
TYPED_TEST_P(FusedOperationTest, GivesTheSameGradientsWithCreateGraph) { this->check_.create_graph(); }
TYPED_TEST_P(FusedOperationTest, RepeatsItsBackwardPassBitForBit) { this->check_.repetition(); }
TYPED_TEST_P(FusedOperationTest, RunsInInferenceModeAndOnMetaTensors) { this->check_.without_autograd(); }

REGISTER_TYPED_TEST_SUITE_P(FusedOperationTest, MatchesItsFormulaInEveryType, GivesAnyOneGradientAlone,
                            TakesInputsAndGradientsOfAnyStrides, HasFirstAndSecondDerivatives,
                            GivesTheSameGradientsWithCreateGraph, RepeatsItsBackwardPassBitForBit,
                            RunsInInferenceModeAndOnMetaTensors);

}  // namespace heddle::testing
