#include <heddle/tests/support/operation_suite.h>

namespace heddle::testing {
namespace {

struct MaskedSoftmaxCase {
  static Tensors inputs(const Target& target) {
    return {target.randn({2, 2, 3, 9}).requires_grad_(), target.randn({3, 9}).requires_grad_()};
  }
  static Tensors ours(const Tensors& x) { return {heddle::softmax(x[0], x[1], SoftmaxOptions().scale(0.5))}; }
  static Tensors formula(const Tensors& x) { return {((x[0] * 0.5) + x[1]).softmax(-1)}; }
};

INSTANTIATE_TYPED_TEST_SUITE_P(Cpu_Softmax, FusedOperationTest, OnCpu<MaskedSoftmaxCase>);
INSTANTIATE_TYPED_TEST_SUITE_P(Cuda_Softmax, FusedOperationTest, OnCuda<MaskedSoftmaxCase>);

}  // namespace
}  // namespace heddle::testing
