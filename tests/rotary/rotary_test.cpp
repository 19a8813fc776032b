#include <heddle/tests/support/layer_formulas.h>
#include <heddle/tests/support/operation_suite.h>

namespace heddle::testing {
namespace {

template <bool kInterleaved, bool kNormalizes>
struct RotaryCase {
  static Tensors inputs(const Target& target) {
    Tensors x{target.randn({2, 3, 5, 16}).requires_grad_()};
    if (kNormalizes) x.push_back(target.randn({16}).requires_grad_());
    return x;
  }
  static Tensors ours(const Tensors& x) {
    return {apply_rotary(x[0], some_tables({2, 5, 8}, x[0], kInterleaved), kNormalizes ? x[1] : Tensor(), 1e-3)};
  }
  static Tensors formula(const Tensors& x) {
    return {
        rotary_formula(kNormalizes ? rms_formula(x[0], x[1], 1e-3) : x[0], some_tables({2, 5, 8}, x[0], kInterleaved))};
  }
};

using Halves = RotaryCase<false, false>;
using NormedNeighbours = RotaryCase<true, true>;
INSTANTIATE_TYPED_TEST_SUITE_P(Cpu_Halves, FusedOperationTest, OnCpu<Halves>);
INSTANTIATE_TYPED_TEST_SUITE_P(Cuda_Halves, FusedOperationTest, OnCuda<Halves>);
INSTANTIATE_TYPED_TEST_SUITE_P(Cpu_NormedNeighbours, FusedOperationTest, OnCpu<NormedNeighbours>);
INSTANTIATE_TYPED_TEST_SUITE_P(Cuda_NormedNeighbours, FusedOperationTest, OnCuda<NormedNeighbours>);

class Rotary : public OnTarget {};

INSTANTIATE_TEST_SUITE_P(Every, Rotary, ::testing::ValuesIn(every_type()), target_name);

TEST_P(Rotary, TakesAnyHeadSizeAndAnyPartOfIt) {
  for (const auto& [size, count] :
       {std::pair{128, 64}, {72, 16}, {59, 13}, {2, 1}, {1024, 256}, {1100, 550}, {64, 0}}) {
    for (const bool interleaved : {false, true}) {
      SCOPED_TRACE(c10::str(size, " channels, ", count, " pairs, interleaved ", interleaved));
      const int64_t tokens = size == 128 ? 700 : 9;
      const Tensor heads = GetParam().randn({2, tokens, 7, size}).transpose(1, 2).slice(1, 1, 6).requires_grad_();
      const RotaryTables tables = count > 0 ? some_tables({tokens, count}, heads, interleaved) : RotaryTables();
      expect_accurate(
          [&](const Tensors& x) { return Tensors{apply_rotary(x[0], tables, x[1], 1e-6, /*zero_centered=*/true)}; },
          [&](const Tensors& x) { return Tensors{rotary_formula(rms_formula(x[0], x[1] + 1, 1e-6), tables)}; },
          {heads, GetParam().randn({size}).requires_grad_()});
    }
  }
}

TEST(RotaryValues, AQuarterTurnSwapsEachPair) {
  const Tensor x = torch::arange(1.0, 7.0).view({1, 1, 1, 6});
  RotaryTables quarter{torch::zeros({1, 2}), torch::ones({1, 2})};
  EXPECT_TRUE(apply_rotary(x, quarter).flatten().equal(torch::tensor({-3.F, -4.F, 1.F, 2.F, 5.F, 6.F})));
  quarter.interleaved = true;
  EXPECT_TRUE(apply_rotary(x, quarter).flatten().equal(torch::tensor({-2.F, 1.F, -4.F, 3.F, 5.F, 6.F})));
}

TEST(RotaryErrors, NameTheArgument) {
  const Tensor x = torch::ones({2, 1, 3, 8});
  const Tensor table = torch::ones({3, 4});
  EXPECT_FAILS(
      "apply_rotary: cos must be [S, pairs] or [B, S, pairs] with B = 2, S = 3 and one column for each of up to 4",
      apply_rotary(x, {torch::ones({3, 8}), torch::ones({3, 8})}));
  EXPECT_FAILS("cos and sin must have one shape", apply_rotary(x, {table, table.slice(1, 0, 2)}));
  EXPECT_FAILS("sin has no gradient", apply_rotary(x, {table, table.clone().requires_grad_()}));
  EXPECT_FAILS("it needs cos and sin, or a norm_weight", apply_rotary(x, {}));
}

}  // namespace
}  // namespace heddle::testing
