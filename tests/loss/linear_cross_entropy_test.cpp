#include <heddle/backends/runtime/kernels.h>
#include <heddle/tests/support/layer_formulas.h>
#include <heddle/tests/support/operation_suite.h>

namespace heddle::testing {
namespace {

using LossOptions = LinearCrossEntropyFuncOptions;

/// Every `period`-th row is ignored.
Tensor targets_for(const Tensors& x, int64_t period, int64_t ignore_index = -100) {
  const auto tokens = x[0].sizes().slice(0, x[0].dim() - 1);
  const Tensor row = torch::arange(c10::multiply_integers(tokens), x[0].device());
  return (x[1].size(0) - 1 - ((row * 7919) % x[1].size(0)))
      .masked_fill(row % period == period - 1, ignore_index)
      .view(tokens);
}

Tensor loss_formula(const Tensors& x, const Tensor& target, const LossOptions& options) {
  Tensor logits = torch::linear(x[0], x[1]).to(torch::promote_types(x[0].scalar_type(), torch::kFloat));
  if (options.softcap() != 0) logits = (logits / options.softcap()).tanh() * options.softcap();
  const Tensor counts = target != options.ignore_index();
  Tensor losses = -logits.log_softmax(-1).gather(-1, (target * counts).unsqueeze(-1)).squeeze(-1) * counts;
  if (options.reduction() == Reduction::kNone) return losses;
  return losses.sum() / (options.reduction() == Reduction::kSum ? counts.new_ones({}) : counts.sum().clamp_min(1));
}

template <Reduction kReduction>
struct LossCase {
  static LossOptions options() {
    return LossOptions().reduction(kReduction).softcap(kReduction == Reduction::kNone ? 2 : 0);
  }
  static Tensors inputs(const Target& target) { return leaves_of(target, {{2, 5, 8}, {13, 8}}); }
  static Tensors ours(const Tensors& x) { return {linear_cross_entropy(x[0], x[1], targets_for(x, 3), options())}; }
  static Tensors formula(const Tensors& x) { return {loss_formula(x, targets_for(x, 3), options())}; }
};

INSTANTIATE_TYPED_TEST_SUITE_P(Cpu_MeanLoss, FusedOperationTest, OnCpu<LossCase<Reduction::kMean>>);
INSTANTIATE_TYPED_TEST_SUITE_P(Cuda_MeanLoss, FusedOperationTest, OnCuda<LossCase<Reduction::kMean>>);
INSTANTIATE_TYPED_TEST_SUITE_P(Cpu_CappedLosses, FusedOperationTest, OnCpu<LossCase<Reduction::kNone>>);
INSTANTIATE_TYPED_TEST_SUITE_P(Cuda_CappedLosses, FusedOperationTest, OnCuda<LossCase<Reduction::kNone>>);

class Loss : public OnTarget {
 protected:
  static void check(const Tensors& x, int64_t period, const LossOptions& options) {
    SCOPED_TRACE(c10::str(x[0].sizes(), " by ", x[1].sizes(), ", ignoring one row in ", period));
    const Tensor target = targets_for(x, period, options.ignore_index());
    expect_accurate([&](const Tensors& in) { return Tensors{linear_cross_entropy(in[0], in[1], target, options)}; },
                    [&](const Tensors& in) { return Tensors{loss_formula(in, target, options)}; }, x);
  }
};

INSTANTIATE_TEST_SUITE_P(Every, Loss, ::testing::ValuesIn(every_type()), target_name);

TEST_P(Loss, TakesSeveralChunksAndAnyShareOfIgnoredRows) {
  for (const Reduction reduction : {Reduction::kMean, Reduction::kSum, Reduction::kNone}) {
    for (const int64_t period : {1, 2, 50, 5000}) {
      check(leaves_of(GetParam(), {{1300, 24}, {203, 24}}), period,
            LossOptions().reduction(reduction).ignore_index(period == 2 ? 5 : -100));
    }
  }
}

TEST_P(Loss, TakesAnyNumberOfClassesAndOfRows) {
  for (const int64_t classes : {1, 64, 2047, 50257, 300001}) {
    const Tensors x = leaves_of(GetParam(), {{9, 16}, {classes, 16}});
    check(x, 9, LossOptions().softcap(classes % 2 == 1 ? 3 : 0));
    const backends::WithoutHopper without_clusters;
    if (GetParam().device == torch::kCUDA) check(x, 9, {});
  }
  check(leaves_of(GetParam(), {{0, 16}, {5, 16}}), 2, {});
  check(leaves_of(GetParam(), {{16}, {5, 16}}), 2, {});
}

TEST_P(Loss, NamesATargetThatIsNoClass) {
  const Tensors x = leaves_of(GetParam(), {{2, 4}, {3, 4}});
  for (const int wrong : {-1, 3}) {
    EXPECT_FAILS(c10::str("a target is ", wrong, ", but the weight has 3 classes"),
                 linear_cross_entropy(x[0], x[1], torch::tensor({0, wrong}).to(GetParam().device)));
  }
}

class MixedLoss : public OnTarget {};

INSTANTIATE_TEST_SUITE_P(Every, MixedLoss,
                         ::testing::Values(Target{torch::kCPU, torch::kBFloat16},
                                           Target{torch::kCUDA, torch::kBFloat16}, Target{torch::kCUDA, torch::kHalf}),
                         target_name);

TEST_P(MixedLoss, FollowsAutocastAndKeepsSmallGradientsUnderALossScale) {
  const Tensors x = leaves_of({GetParam().device, torch::kFloat}, {{600, 32}, {20000, 32}});
  const Tensor target = targets_for(x, 50);
  const auto run = [&](const auto& loss) {
    return evaluate(
        [&](const Tensors& in) {
          const AutocastGuard autocast(GetParam().device, GetParam().type);
          return Tensors{loss(in) * 1024};
        },
        x);
  };
  const auto formula = [&](const Tensors& in) { return loss_formula(in, target, {}); };
  expect_accurate(run([&](const Tensors& in) { return linear_cross_entropy(in[0], in[1], target); }), run(formula),
                  evaluate([&](const Tensors& in) { return Tensors{formula(in) * 1024}; }, in_float64(x)),
                  GetParam().type);
}

TEST(LossModule, ComesFromYamlAndAgreesWithItsLogits) {
  torch::nn::AnyModule made =
      make_module(yaml::parse("{type: LinearCrossEntropy, embed_dim: 8, classes: 5, softcap: 0.5, reduction: sum}"));
  const Tensor input = torch::randn({4, 8});
  const Tensor target = torch::tensor({0, 4, -100, 2});
  const Tensor logits = made.get<LinearCrossEntropy>()->logits(input);
  EXPECT_TRUE(made.forward(input, target).allclose(torch::cross_entropy_loss(logits, target, {}, at::Reduction::Sum)));
}

TEST(LossErrors, NameTheArgument) {
  const Tensor rows = torch::ones({2, 4});
  const Tensor target = torch::zeros({2}, torch::kLong);
  EXPECT_FAILS("weight must be [V, E] with E = 4", linear_cross_entropy(rows, rows.t(), target));
  EXPECT_FAILS("target must be [2], as input is, but is [1]", linear_cross_entropy(rows, rows, target.slice(0, 1)));
  EXPECT_FAILS("target must hold integers", linear_cross_entropy(rows, rows, target.to(torch::kFloat)));
  EXPECT_FAILS("softcap must be finite and not negative",
               linear_cross_entropy(rows, rows, target, LossOptions().softcap(-1)));
}

}  // namespace
}  // namespace heddle::testing
