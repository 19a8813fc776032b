#include <heddle/backends/runtime/kernels.h>
#include <heddle/tests/support/attention_case.h>

#include <future>

namespace heddle::testing {
namespace {

struct SoftmaxCase {
  Tensor input;
  Tensor mask;
  SoftmaxOptions options;
  bool log = false;
  double dropout_p = 0;

  [[nodiscard]] Tensors ours(const Tensors& x) const {
    if (log) return {heddle::log_softmax(x[0], x[1], options)};
    if (dropout_p == 0) return {heddle::softmax(x[0], x[1], options)};
    const auto [output, probabilities, dropout_mask] = softmax_dropout(x[0], x[1], dropout_p, options);
    return {output, probabilities};
  }

  [[nodiscard]] Tensors formula(const Tensors& x, const Tensor& dropout_mask) const {
    Tensor scores = x[0] * options.scale();
    if (x[1].defined()) {
      scores = x[1].is_floating_point() ? (scores + x[1]).to(x[0].scalar_type()) : scores.masked_fill(~x[1], -INFINITY);
    }
    if (options.is_causal()) scores = scores.masked_fill(torch::ones_like(scores, torch::kBool).triu(1), -INFINITY);
    const Tensor hidden = scores == -INFINITY;
    scores = scores.masked_fill(hidden.all(-1, /*keepdim=*/true), 0);
    if (log) return {scores.log_softmax(-1).masked_fill(hidden, -INFINITY)};
    const Tensor probabilities = scores.softmax(-1).masked_fill(hidden, 0);
    return dropout_mask.defined() ? Tensors{probabilities * dropout_mask / (1 - dropout_p), probabilities}
                                  : Tensors{probabilities};
  }

  void check() const {
    torch::manual_seed(1);
    const Tensor dropout_mask =
        dropout_p > 0 ? std::get<2>(softmax_dropout(input, mask, dropout_p, options)) : Tensor();
    expect_accurate([&](const Tensors& x) { return ours(x); },
                    [&](const Tensors& x) { return formula(x, dropout_mask); }, {input, mask});
  }

  /// The plain softmax, its logarithm, and dropout.
  void check_each_kind() const {
    check();
    SoftmaxCase{input, mask, options, /*log=*/true}.check();
    SoftmaxCase{input, mask, options, /*log=*/false, 0.25}.check();
  }
};

class Softmax : public OnTarget {
 protected:
  static Tensor leaf(at::IntArrayRef sizes) { return GetParam().randn(sizes).requires_grad_(); }
};

INSTANTIATE_TEST_SUITE_P(Every, Softmax, ::testing::ValuesIn(every_type()), target_name);

TEST_P(Softmax, TakesRowsOfEveryShortLength) {
  for (int64_t length = 1; length <= 129 && !HasFailure(); ++length) {
    SCOPED_TRACE(length);
    SoftmaxCase{leaf({5, length}), length % 3 == 0 ? leaf({length}) : Tensor()}.check_each_kind();
  }
}

TEST_P(Softmax, TakesLongRows) {
  for (const int64_t length : {512, 1000, 2049, 8192, 50257, 131072}) {
    SCOPED_TRACE(length);
    SoftmaxCase{leaf({3, length}), torch::rand({length}, GetParam().device) < 0.9}.check_each_kind();
  }
}

TEST_P(Softmax, TakesLongRowsWithoutClusters) {
  const backends::WithoutHopper other_gpu;
  for (const int64_t length : {20000, 131075}) SoftmaxCase{leaf({3, length}), leaf({length})}.check_each_kind();
}

TEST_P(Softmax, TakesRowsOfMillions) {
  SoftmaxCase{leaf({1, 2000003}), {}, SoftmaxOptions().scale(3), /*log=*/true}.check();
}

TEST_P(Softmax, TakesAnyRankAndCountOfRows) {
  for (const std::vector<int64_t>& sizes : {std::vector<int64_t>{37}, {70000, 3}, {2, 3, 2, 2, 5, 9}, {0, 4}}) {
    SCOPED_TRACE(at::IntArrayRef(sizes));
    SoftmaxCase{leaf(sizes)}.check_each_kind();
  }
  EXPECT_EQ(heddle::softmax(leaf({4, 0})).sizes(), at::IntArrayRef({4, 0}));
  EXPECT_EQ(heddle::softmax(leaf({})).item<double>(), 1);
}

TEST_P(Softmax, FusesScaleMaskAndCausality) {
  for (const double scale : {0.3, 0.0, -2.0}) {
    for (const Tensor& mask : {leaf({2, 1, 1, 150}), leaf({150, 140}).t(), leaf({3, 140, 1}),
                               torch::randn({2, 3, 140, 150}, GetParam().device).requires_grad_()}) {
      SCOPED_TRACE(c10::str("scale ", scale, ", mask ", mask.sizes()));
      // A mask that is constant along a row has a gradient of exactly 0, which leaves the rule no unit.
      SoftmaxCase{leaf({2, 3, 140, 150}), mask.detach().requires_grad_(mask.size(-1) > 1),
                  SoftmaxOptions().scale(scale).is_causal(scale > 0)}
          .check_each_kind();
    }
  }
}

TEST_P(Softmax, TakesAlignedRowsWithMasksOfEachType) {
  for (const int64_t length : {8, 152, 4104}) {
    const Tensor mask = GetParam().randn({2, 1, 21, length});
    for (const Tensor& typed : {mask, mask.to(torch::kFloat), mask > -1}) {
      SCOPED_TRACE(c10::str(length, " of ", typed.scalar_type()));
      SoftmaxCase{leaf({2, 3, 21, length}), typed, SoftmaxOptions().is_causal(length == 152)}.check_each_kind();
    }
  }
}

TEST_P(Softmax, TakesViewsAndStridedGradients) {
  const SoftmaxCase call{GetParam().randn({41, 40}).t().slice(1, 1).requires_grad_()};
  call.check_each_kind();
  SoftmaxCase{GetParam().randn({1601}).slice(0, 1).view({40, 40}).requires_grad_()}.check_each_kind();
  const Tensor incoming = GetParam().randn({40, 1}).expand({40, 40});
  const auto function = [](const Tensors& x) { return Tensors{heddle::log_softmax(x[0])}; };
  expect_identical(evaluate(function, {call.input}, {incoming}),
                   evaluate(function, {call.input}, {incoming.contiguous()}));
}

TEST_P(Softmax, GivesZerosForRowsWithNothingLeft) {
  const Tensor keep = (torch::arange(8, GetParam().device) < 4).unsqueeze(1).repeat({1, 8});
  const Tensor infinite = torch::where(keep, 0, -INFINITY).to(GetParam().type);
  SoftmaxCase{leaf({8, 8}), keep}.check_each_kind();
  for (const Tensor& mask : {keep, infinite, infinite.nan_to_num(), infinite.to(torch::kHalf).nan_to_num()}) {
    for (const bool log : {false, true}) {
      const SoftmaxCase call{leaf({8, 8}), mask, {}, log};
      const Evaluation result = evaluate([&](const Tensors& x) { return call.ours(x); }, {call.input, mask});
      EXPECT_TRUE((result.outputs[0].slice(0, 4) == (log ? -INFINITY : 0)).all().item<bool>());
      EXPECT_TRUE((result.gradients[0].slice(0, 4) == 0).all().item<bool>());
    }
  }
}

TEST_P(Softmax, IsOrdinaryUnderLargeFiniteMasks) {
  for (const double level : {-1e4, -1e9}) {
    const Tensor output =
        heddle::softmax(torch::zeros({2, 64}, GetParam().options()), torch::full({64}, level, GetParam().device));
    EXPECT_TRUE(output.allclose(torch::full_like(output, 1.0 / 64)));
  }
}

TEST_P(Softmax, DropsByTheMaskThatAttentionDraws) {
  for (const int64_t length : {77, 80, 4099}) {
    torch::manual_seed(4);
    const Tensor dropout_mask =
        std::get<2>(softmax_dropout(torch::zeros({2, 3, 50, length}, GetParam().options()), {}, 0.3));
    torch::manual_seed(4);
    EXPECT_TRUE(dropout_mask.equal(next_dropout_mask(dropout_mask.sizes(), 0.3, GetParam().device)));
    EXPECT_NEAR(dropout_mask.to(torch::kDouble).mean().item<double>(), 0.7, 0.015);
  }
}

TEST_P(Softmax, BackwardDoesNotReadTheInput) {
  const Tensor source = leaf({4, 9});
  const Tensor input = source.clone();
  const Tensor loss = heddle::softmax(input).square().sum();
  input.detach().fill_(NAN);
  EXPECT_TRUE(torch::autograd::grad({loss}, {source})[0].equal(
      torch::autograd::grad({heddle::softmax(source).square().sum()}, {source})[0]));
}

TEST(SoftmaxErrors, NameTheFunctionAndTheArgument) {
  const Tensor x = torch::zeros({2, 5});
  EXPECT_FAILS("softmax: the mask must broadcast", heddle::softmax(x, torch::zeros({3, 2, 5})));
  EXPECT_FAILS("log_softmax: input must be float16", heddle::log_softmax(x.to(torch::kInt)));
  EXPECT_FAILS("is_causal needs an input of [..., rows, columns]",
               heddle::softmax(x[0], {}, SoftmaxOptions().is_causal(true)));
  EXPECT_FAILS("softmax_dropout: dropout_p must be in [0, 1]", softmax_dropout(x, {}, -0.1));
}

class SoftmaxCuda : public OnFlash {};

// Short and long rows launch one kernel with different amounts of shared memory.
TEST_F(SoftmaxCuda, RunsOnSeveralThreadsAtOnce) {
  std::vector<std::future<bool>> threads;
  for (const int64_t columns : {64, 8192, 64, 8192}) {
    const Tensor input = target_.randn({16, columns});
    threads.push_back(std::async(std::launch::async, [input, expected = heddle::softmax(input)] {
      Tensor output;
      for (int repeat = 0; repeat < 3000; ++repeat) output = heddle::softmax(input);
      return output.equal(expected);
    }));
  }
  for (std::future<bool>& thread : threads) EXPECT_TRUE(thread.get());
}

}  // namespace
}  // namespace heddle::testing
