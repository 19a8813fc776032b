// The behaviour that every backend keeps.

#include <heddle/tests/support/attention_case.h>

#include <random>

namespace heddle::testing {
namespace {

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

INSTANTIATE_TEST_SUITE_P(Every, Attention, ::testing::ValuesIn(every_backend()), target_name);

bool is_zero(const Tensor& tensor) { return (tensor == 0).all().item<bool>(); }

TEST_P(Attention, MatchesTheFormulaAtEachTileWidth) {
  for (const int64_t head_dim : {64, 128, 256, 512}) {
    for (const bool causal : {false, true}) {
      SCOPED_TRACE(c10::str("head size ", head_dim, ", causal ", causal));
      AttentionCase call = make({.batch = 1, .queries = 330, .head_dim = head_dim});
      call.options.is_causal(causal);
      call.check();
    }
  }
}

TEST_P(Attention, TakesAnyHeadSizeAndScalesByTheTrueOne) {
  const int64_t step = GetParam().is_flash() ? 1 : 29;
  for (int64_t head_dim = 1; head_dim <= GetParam().widest_head(); head_dim += head_dim < 256 ? step : 5 * step) {
    SCOPED_TRACE(head_dim);
    for (const int64_t queries : {40, 70, 140}) make({.batch = 1, .queries = queries, .head_dim = head_dim}).check();
  }
}

TEST_P(Attention, TakesAnotherValueHeadSize) {
  make({.head_dim = 192, .value_dim = 128}).check();
  make({.head_dim = 400, .value_dim = 8}).check();
  make({.head_dim = 8, .value_dim = 400}).check();
  make({.queries = 300, .head_dim = 24, .value_dim = 100}).check();
}

TEST_P(Attention, TakesAnyLengths) {
  for (const auto& [queries, keys] :
       {std::pair{1, 1}, {1, 1025}, {1025, 1}, {113, 113}, {1025, 1025}, {1500, 77}, {1500, 100}, {197, 197}}) {
    SCOPED_TRACE(c10::str(queries, " x ", keys));
    make({.batch = 1, .queries = queries, .keys = keys, .head_dim = 59}).check();
  }
}

TEST_P(Attention, TakesSizesOfZero) {
  for (const Shape shape : {Shape{.batch = 0},
                            {.heads = 0},
                            {.queries = 0, .keys = 5},
                            {.keys = 0},
                            {.head_dim = 0, .value_dim = 8},
                            {.value_dim = 0}}) {
    AttentionCase call = make(shape);
    SCOPED_TRACE(c10::str(call.query.sizes(), call.value.sizes()));
    call.check();
    call.mask = randn({call.query.size(2), call.key.size(2)}).requires_grad_();
    call.check();
    call.options.sinks(randn({shape.heads}).requires_grad_());
    call.with_lse = true;
    call.check();
  }
}

TEST_P(Attention, TakesManyBatchesOrHeads) {
  make({.batch = 65536, .heads = 1, .queries = 2, .head_dim = 8}).check();
  make({.batch = 1, .heads = 65536, .queries = 2, .head_dim = 8}).check();
}

TEST_P(Attention, SharesKeyHeads) {
  for (const auto& [key_heads, length] : {std::pair{1, 300}, {2, 150}, {3, 60}}) {
    AttentionCase call = make({.heads = 6, .queries = length, .key_heads = key_heads});
    call.options.is_causal(key_heads == 2);
    call.check();
  }
}

TEST_P(Attention, GivesZerosForRowsThatSeeNothing) {
  const Tensor keep = (torch::arange(8, GetParam().device) < 4).unsqueeze(1).repeat({1, 8});
  const Tensor infinite = torch::where(keep, 0, -INFINITY);
  for (const Tensor& mask : {keep, infinite, infinite.nan_to_num(), infinite.to(GetParam().type).nan_to_num(),
                             infinite.to(torch::kHalf).nan_to_num()}) {
    AttentionCase call = make({.queries = 8});
    call.mask = mask;
    const Evaluation result = call.check();
    EXPECT_TRUE(is_zero(result.outputs[0].slice(2, 4)));
    EXPECT_TRUE(is_zero(result.gradients[0].slice(2, 4)));
  }
}

TEST_P(Attention, GivesZerosForEmptyBlockRowsAndColumns) {
  AttentionCase call = make({.batch = 1, .queries = 600});
  call.mask = random_bools({600, 600}, 0.9);
  call.mask.slice(0, 128, 400).zero_();
  call.mask.slice(1, 0, 300).zero_();
  const Evaluation result = call.check();
  EXPECT_TRUE(is_zero(result.outputs[0].slice(2, 128, 400)));
  EXPECT_TRUE(is_zero(result.gradients[1].slice(2, 0, 300)));
  EXPECT_TRUE(is_zero(result.gradients[2].slice(2, 0, 300)));
}

TEST_P(Attention, AlignsCausalityToTheBottomRight) {
  AttentionCase call = make({.queries = 5, .keys = 2});
  call.options.is_causal(true).bottom_right(true);
  const Tensor output = call.check().outputs[0];
  EXPECT_TRUE(is_zero(output.slice(2, 0, 3)));
  EXPECT_TRUE(output.select(2, 3).to(torch::kDouble).allclose(call.value.select(2, 0).to(torch::kDouble)));
}

TEST_P(Attention, IsASoftmaxWhenAllLogitsAreHugeOrVeryNegative) {
  for (const double offset : {2048.0, -2048.0, 256.0}) {
    for (const int64_t head_dim : {64, 300}) {
      if (head_dim > 64 && !GetParam().is_flash()) continue;  // only there do wide heads take another path
      AttentionCase call = make({.queries = 301, .head_dim = head_dim});
      call.logit_offset = offset;
      call.check();
    }
  }
}

TEST_P(Attention, FollowsScoresThatLeapAlongARow) {
  // A leap too small to raise a row's base, one that must, and one that would overflow float32.
  for (const double leap : {3.0, 12.0, 120.0}) {
    SCOPED_TRACE(leap);
    AttentionCase call = make({.batch = 1, .queries = 100, .keys = 900});
    call.query.detach().select(3, 0).fill_(8 * leap);
    call.key.detach().select(3, 0).zero_().slice(2, 300, 600).fill_(1);
    call.check();
  }
}

TEST_P(Attention, IsASoftmaxUnderLargeFiniteMasks) {
  for (const double level : {-1e4, -1e9}) {
    // With queries of zero, no score is lost beside the mask, and the rule stays tight.
    AttentionCase call = make({.queries = 301});
    call.query.detach().zero_();
    call.mask = torch::zeros({301, 301}, GetParam().device);
    call.mask.slice(0, 100).fill_(level);
    const Tensor output = call.check().outputs[0].to(torch::kDouble);
    EXPECT_TRUE(output.select(2, 200).allclose(call.value.to(torch::kDouble).mean(2), 0, 2e-3));
  }
}

TEST_P(Attention, StaysFiniteWhenScoresPassTheRangeOfFloat16) {
  AttentionCase call = make();
  call.query.detach().fill_(40);
  call.key.detach().fill_(40);
  const Evaluation result = call.run();
  EXPECT_TRUE(
      result.outputs[0].select(2, 0).to(torch::kDouble).allclose(call.value.to(torch::kDouble).mean(2), 0, 4e-3));
  for (const Tensor& gradient : result.gradients) EXPECT_TRUE(gradient.isfinite().all().item<bool>());
}

TEST_P(Attention, TakesAScaleOfZeroOrBelow) {
  for (const double scale : {0.0, -0.2}) {
    AttentionCase call = make({.queries = 150});
    call.options.scale(scale).is_causal(true);
    call.check();
  }
}

TEST_P(Attention, KeepsItsGradientsUnderASmallScale) {
  Target target = GetParam();
  // The scores' gradients are stored in the inputs' type, and float16 has the least range.
  if (target.backend == "materialized") target.type = torch::kHalf;
  AttentionCase call(target, {.batch = 1, .queries = 150, .head_dim = 64});
  for (Tensor* input : {&call.query, &call.key}) *input = (input->detach() * 64).requires_grad_();
  call.options.scale(0x1p-15);
  call.check();
}

TEST_P(Attention, TakesMasksOfAnyTypeAndStride) {
  for (const torch::ScalarType type : {torch::kBool, torch::kHalf, torch::kBFloat16, torch::kFloat, torch::kDouble}) {
    SCOPED_TRACE(type);
    AttentionCase call = make({.queries = 43, .keys = 40});
    const Tensor square = randn({43, 43}).clamp_min(0).to(type);
    for (const Tensor& mask :
         {square.slice(1, 3), square.t().slice(1, 0, 40), square[0].slice(0, 0, 40).expand({2, 2, 43, 40})}) {
      call.mask = mask.detach().requires_grad_(type == torch::kFloat || type == torch::kDouble);
      call.check();
    }
  }
}

TEST_P(Attention, SumsABiasGradientOverItsBroadcastAxes) {
  for (const auto& [queries, keys] : {std::pair{140, 270}, {50, 60}, {75, 141}}) {
    AttentionCase call = make({.heads = 3, .queries = queries, .keys = keys, .head_dim = 32});
    for (unsigned axes = 0; axes < 16; ++axes) {
      const auto size = [&](unsigned axis, int64_t full) { return ((axes >> axis) & 1U) != 0 ? full : 1; };
      call.mask = randn({size(0, 2), size(1, 3), size(2, queries), size(3, keys)}).requires_grad_();
      SCOPED_TRACE(call.mask.sizes());
      call.options.is_causal(axes % 3 == 0);
      call.check();
    }
  }
}

TEST_P(Attention, SharesABiasAmongManyTinyWindows) {
  for (const int64_t head_dim : {32, 64}) {
    AttentionCase call = make({.batch = 300, .heads = 4, .queries = 49, .head_dim = head_dim});
    call.mask = randn({4, 49, 49}).requires_grad_();
    call.check();
  }
}

TEST_P(Attention, SumsASharedBiasGradientWithAndWithoutTheDeterministicFlag) {
  for (const auto& [keys, head_dim] : {std::pair{144, 32}, {77, 64}, {203, 64}, {203, 128}}) {
    SCOPED_TRACE(c10::str(keys, " keys, head size ", head_dim));
    AttentionCase call =
        make({.batch = 4, .heads = 4, .queries = 145, .keys = keys, .head_dim = head_dim, .key_heads = 2});
    call.mask = randn({4, 145, keys}).requires_grad_();
    call.check();
    call.options.dropout_p(draws_our_dropout() ? 0.2 : 0).key_lengths(integers({keys, 0, 70, 131}));
    call.check();
    const Deterministic deterministic;
    call.check();
  }
}

TEST_P(Attention, TakesFewKeysOfWhichOnlyTheLastAreVisible) {
  AttentionCase call = make({.queries = 70, .keys = 140, .head_dim = 32});
  call.mask = torch::arange(140, GetParam().device) >= 128;
  call.check();
}

TEST_P(Attention, TakesFewKeysOnEitherSideOfEachLimit) {
  for (const auto& [keys, head_dim] : {std::pair{64, 32},
                                       {65, 32},
                                       {128, 32},
                                       {129, 32},
                                       {144, 32},
                                       {145, 32},
                                       {64, 33},
                                       {65, 64},
                                       {80, 64},
                                       {81, 64},
                                       {64, 65}}) {
    SCOPED_TRACE(c10::str(keys, " keys, head size ", head_dim));
    AttentionCase call = make({.heads = 4, .queries = 150, .keys = keys, .head_dim = head_dim, .key_heads = 2});
    call.check();
    call.mask = random_bools({2, 1, 150, keys}, 0.8);
    call.options.dropout_p(draws_our_dropout() ? 0.3 : 0);
    call.with_lse = true;
    call.check();
  }
}

TEST_P(Attention, TakesFewKeysOfWhichOnlySomeQueriesSeeTheSecondHalf) {
  AttentionCase call = make({.batch = 3, .queries = 192, .keys = 120, .head_dim = 32});
  call.mask = random_bools({3, 1, 192, 120}, 0.8);
  for (int64_t i = 0; i < 3; ++i) call.mask[i].slice(1, 64 * i, 64 * (i + 1)).slice(2, 64).zero_();
  call.options.dropout_p(draws_our_dropout() ? 0.3 : 0);
  call.check();
  call.mask = randn({3, 1, 192, 120}).masked_fill(~call.mask, -INFINITY).requires_grad_();
  call.options.key_lengths(integers({64, 65, 120}));
  call.check();
}

TEST_P(Attention, TakesFewKeysForVeryManyQueries) {
  if (!GetParam().is_flash()) GTEST_SKIP() << kDoesNotApply << "only the fused kernels plan their steps in batches";
  for (const Shape shape : {Shape{.batch = 700, .heads = 20, .queries = 20, .head_dim = 16},
                            {.batch = 450, .heads = 2, .queries = 700, .keys = 70, .head_dim = 40, .key_heads = 1}}) {
    AttentionCase call = make(shape);
    call.options.dropout_p(0.1).key_lengths(torch::randint(call.key.size(2), {shape.batch}).to(GetParam().device));
    call.check();
  }
}

TEST_P(Attention, GivesAnyOneGradientAlone) {
  for (const int64_t length : {280, 40}) {
    for (size_t wanted = 0; wanted < 5; ++wanted) {
      SCOPED_TRACE(c10::str("length ", length, ", input ", wanted));
      // Enough heads that the formula is not next to exact in all the sinks' gradients by chance.
      AttentionCase call = make({.batch = 1, .heads = 8, .queries = length});
      call.mask = randn({8, length, length});
      if (wanted == 4) call.options.sinks(randn({8}));
      for (size_t i = 0; i < std::max<size_t>(wanted + 1, 4); ++i) call.inputs()[i].requires_grad_(i == wanted);
      call.check();
    }
  }
}

TEST_P(Attention, TakesIncomingGradientsOfAnyStride) {
  AttentionCase call = make({.queries = 64});
  for (const Tensor& incoming :
       {randn({2, 2, 64, 64}).mT(), torch::ones({}, GetParam().options()).expand({2, 2, 64, 64})}) {
    call.incoming = {incoming};
    const Tensor before = incoming.clone();
    call.check();
    EXPECT_TRUE(incoming.equal(before));
  }
}

TEST_P(Attention, TakesViewsAtOddOffsetsAndBroadcastInputs) {
  AttentionCase call = make();
  call.query = randn({1 + (2 * 2 * 70 * 64)}).slice(0, 1).view({2, 2, 70, 64}).requires_grad_();
  call.key = randn({1, 2, 70, 64}).expand({2, 2, 70, 64}).requires_grad_();
  call.value = randn({2, 2, 64, 71}).mT().slice(2, 1).requires_grad_();
  const Tensors before{call.query.clone(), call.key.clone(), call.value.clone()};
  call.check();
  for (size_t i = 0; i < before.size(); ++i) EXPECT_TRUE(call.inputs()[i].equal(before[i]));
}

TEST_P(Attention, ReadsNothingBesideItsViews) {
  for (const int64_t length : {70, 150}) {
    AttentionCase call = make();
    for (Tensor* input : {&call.query, &call.key, &call.value}) {
      *input = torch::full({2, 3, length + 20, 64}, NAN, GetParam().options())
                   .slice(1, 0, 2)
                   .slice(2, 8, 8 + length)
                   .slice(3, 8, 48)
                   .normal_()
                   .requires_grad_();
    }
    call.check();
  }
}

TEST_P(Attention, SlidesAWindow) {
  for (const auto& [left, right] : {std::pair{0, 0}, {100, -1}, {-1, 30}, {140, 140}}) {
    // With one key dQ is 0. The formula gets that exactly, and LibTorch's own kernels miss it by more than the rule
    // allows.
    if (left == 0 && GetParam().backend == "sdpa") continue;
    AttentionCase call = make({.batch = 1, .queries = 350, .keys = 420});
    call.options.window_left(left).window_right(right).bottom_right(left > 100);
    call.check();
  }
}

TEST_P(Attention, ClampsKeyLengths) {
  AttentionCase call = make({.batch = 5, .heads = 1, .queries = 100, .keys = 300});
  call.options.key_lengths(integers({0, -7, 129, 300, 1LL << 40}));
  call.check();
  call.options.is_causal(true).bottom_right(true);
  call.check();
}

TEST_P(Attention, CapsScoresAndAddsAlibi) {
  AttentionCase call = make({.queries = 200, .keys = 290});
  call.options.alibi_slopes(torch::tensor({0.25, 0.0078125}).to(GetParam().device)).bottom_right(true);
  call.check();
  call.options.softcap(1.5);
  call.mask = randn({200, 290}).requires_grad_();
  call.check();
}

TEST_P(Attention, DifferentiatesSinksAndTheLogSumExp) {
  AttentionCase call = make({.queries = 290, .keys = 270});
  call.options.is_causal(true).bottom_right(true);
  call.with_lse = true;
  call.check();
  call.options.sinks(randn({2}).add(2).requires_grad_());
  call.check();
}

TEST_P(Attention, MasksEverySliceOfQueries) {
  // 2048 keys make `chunked` on a CPU cut 576 queries after 512.
  AttentionCase call = make({.batch = 1, .heads = 1, .queries = 576, .keys = 2048, .head_dim = 16});
  call.mask = random_bools({576, 2048}, 0.1);
  call.check();
}

TEST_P(Attention, GivesEqualGradientsWhenBackwardRunsTwice) {
  const Deterministic deterministic;
  AttentionCase call = make({.queries = 300});
  call.options.dropout_p(0.25);
  const Tensor loss = call.on(GetParam().backend)(call.inputs())[0].square().sum();
  const auto backward = [&] {
    return Evaluation{{}, torch::autograd::grad({loss}, {call.query, call.key, call.value}, {}, /*retain_graph=*/true)};
  };
  expect_identical(backward(), backward());
}

TEST_P(Attention, DropsExactlyTheWeightsOfTheSharedMask) {
  if (!draws_our_dropout()) GTEST_SKIP() << kDoesNotApply << "LibTorch draws its own mask";
  // With identity matrices for V and dO, the output is the dropped weights, and dV their transpose.
  for (const double rate : {0.1, 0.75}) {
    AttentionCase call = make({.queries = 256, .value_dim = 256});
    call.value = torch::eye(256, GetParam().options()).repeat({2, 2, 1, 1}).requires_grad_();
    call.query.detach().mul_(0.25);
    call.incoming = {call.value.detach()};
    call.options.dropout_p(rate);
    const Evaluation result = call.check();
    torch::manual_seed(1);
    const Tensor dropout_mask = next_dropout_mask({2, 2, 256, 256}, rate, GetParam().device);
    EXPECT_TRUE((result.outputs[0] != 0).equal(dropout_mask));
    EXPECT_TRUE((result.gradients[2].mT() != 0).equal(dropout_mask));
  }
}

TEST_P(Attention, DifferentiatesThroughDropoutAtEachTileWidth) {
  if (!draws_our_dropout()) GTEST_SKIP() << kDoesNotApply << "LibTorch draws its own mask";
  for (const auto& [head_dim, rate] : {std::pair{64, 0.1}, {128, 0.5}, {256, 0.6}, {512, 0.2}, {32, 1.0}}) {
    AttentionCase call = make({.batch = 1, .queries = 300, .head_dim = head_dim});
    call.options.dropout_p(rate);
    call.check();
    call.mask = randn({300, 300}).requires_grad_();
    call.check();
    const Deterministic deterministic;
    call.check();
  }
}

TEST_P(Attention, DrawsAnotherMaskForEachCallAndHead) {
  const Tensor zeros = torch::zeros({1, 2, 64, 64}, GetParam().options());
  const Tensor identity = torch::eye(64, GetParam().options()).repeat({1, 2, 1, 1});
  const auto draw = [&] {
    return attention(zeros, zeros, identity, {}, AttentionOptions().dropout_p(0.5).backend(GetParam().backend)) != 0;
  };
  const auto agreement = [](const Tensor& a, const Tensor& b) {
    return (a == b).to(torch::kDouble).mean().item<double>();
  };
  torch::manual_seed(5);
  const Tensor first = draw();
  EXPECT_NEAR(agreement(first, draw()), 0.5, 0.03);
  EXPECT_NEAR(agreement(first[0][0], first[0][1]), 0.5, 0.04);
  torch::manual_seed(5);
  EXPECT_TRUE(draw().equal(first));
}

class Sweep {
 public:
  Sweep(Target target, unsigned seed, int64_t longest) : target_(std::move(target)), random_(seed), longest_(longest) {}

  AttentionCase draw() {
    const int64_t key_heads = between(1, 2);
    const auto length = [&] { return between(1, one_in(3) ? std::min<int64_t>(130, longest_) : longest_); };
    const auto width = [&] {
      return one_in(3) ? between(1, target_.widest_head()) : int64_t{32U << static_cast<unsigned>(between(0, 2))};
    };
    const int64_t head_dim = width();
    return draw({between(1, 3), key_heads * between(1, 3), length(), length(), head_dim, key_heads,
                 one_in(5) ? width() : head_dim});
  }

  /// With so many heads, each block takes several work tiles, and may own the dQ of several key tiles.
  AttentionCase draw_many_heads() {
    const int64_t group = one_in(4) ? 2 : 1;
    const int64_t head_dim = std::array{40, 64, 72, 128, 256}.at(between(0, 4));
    return draw({132, 3 * group, between(1, 260 / group), between(129, longest_), head_dim, 3, head_dim});
  }

  /// Enough sequences share a learned bias that its gradient may be summed atomically.
  AttentionCase draw_windows() {
    const int64_t head_dim = std::array{24, 32, 64, 128}.at(between(0, 3));
    AttentionCase call = draw({5, 2, between(2, longest_), between(longest_ - 40, longest_), head_dim, between(1, 2)});
    const Tensor bias = target_.randn({between(1, 2), call.query.size(2), call.key.size(2)});
    call.mask = relaid(bias.to(one_in(3) ? torch::kFloat : target_.type)).requires_grad_();
    return call;
  }

  AttentionCase draw(Shape shape) {
    AttentionCase call(target_, shape);
    for (Tensor* input : {&call.query, &call.key, &call.value}) {
      *input = relaid(input->detach()).requires_grad_(input == &call.value || !one_in(5));
    }
    if (one_in(2)) call.mask = draw_mask(call);
    draw_options(call);
    return call;
  }

  bool one_in(int64_t count) { return between(1, count) == 1; }

 private:
  int64_t between(int64_t low, int64_t high) { return low + static_cast<int64_t>(random_() % (high - low + 1)); }

  Tensor relaid(const Tensor& tensor) {
    if (one_in(8)) return tensor.mT().contiguous().mT();
    return one_in(2) ? tensor.contiguous() : tensor;
  }

  Tensor draw_mask(const AttentionCase& call) {
    std::vector<int64_t> sizes{call.query.size(0), call.query.size(1), call.query.size(2), call.key.size(2)};
    for (size_t axis = 0; axis < sizes.size(); ++axis) sizes[axis] = one_in(axis == 3 ? 8 : 2) ? 1 : sizes[axis];
    const Tensor keep = torch::rand(sizes, target_.device) < (one_in(2) ? 0.7 : 1.0);
    keep.slice(3, between(sizes[3] / 2, 2 * sizes[3]) + 1).zero_();
    if (one_in(3)) return relaid(keep);
    const Tensor bias = target_.randn(sizes).mul(one_in(4) ? 0 : 1).to(one_in(3) ? torch::kFloat : target_.type);
    return relaid(bias.masked_fill(~keep, -INFINITY)).requires_grad_(one_in(2));
  }

  void draw_options(AttentionCase& call) {
    AttentionOptions& options = call.options;
    options.is_causal(one_in(3)).bottom_right(one_in(2));
    if (one_in(4)) options.window_left(between(0, 200));
    if (one_in(6)) options.window_right(between(0, 200));
    if (one_in(6)) options.scale(0.05);
    if (one_in(3) && target_.backend != "sdpa") options.dropout_p(0.2);
    if (one_in(4)) {
      options.key_lengths(
          torch::randint(call.key.size(2) + 1, {call.query.size(0)}, torch::dtype(torch::kInt).device(target_.device)));
    }
    if (one_in(5)) options.alibi_slopes(torch::rand({call.query.size(1)}, target_.device) / 16);
    if (one_in(6)) options.softcap(3);
    // A lone sink's gradient is one number, in which the formula's own error can be next to nothing by chance.
    if (one_in(6)) options.sinks(target_.randn({call.query.size(1)}).requires_grad_(call.query.size(1) > 1));
    call.with_lse = one_in(6);
  }

  Target target_;
  std::mt19937 random_;
  int64_t longest_;
};

void check_random_cases(const Target& target, unsigned cases, int64_t longest,
                        void (*adapt)(AttentionCase&) = nullptr) {
  for (unsigned seed = 0; seed < cases; ++seed) {
    torch::manual_seed(seed);
    Sweep sweep(target, seed, longest);
    AttentionCase call = sweep.draw();
    if (adapt != nullptr) adapt(call);
    SCOPED_TRACE(c10::str("seed ", seed, ": query ", call.query.sizes(), ", value ", call.value.sizes()));
    std::optional<Deterministic> deterministic;
    if (sweep.one_in(4)) deterministic.emplace();
    call.check();
  }
}

TEST_P(Attention, PassesARandomSweep) {
  const unsigned cases = GetParam().is_flash() ? 400 : GetParam().backend == "tiled" ? 150 : 40;
  check_random_cases(GetParam(), cases, GetParam().device == torch::kCUDA ? 700 : 150);
}

TEST_P(Attention, PassesARandomSweepOfTinyMatrices) {
  check_random_cases(GetParam(), GetParam().is_flash() ? 100 : 10, 64);
}

TEST_P(Attention, PassesARandomSweepOfManyHeads) {
  if (!GetParam().is_flash()) GTEST_SKIP() << kDoesNotApply << "only the fused kernels plan by the number of heads";
  for (unsigned seed = 0; seed < 24; ++seed) {
    torch::manual_seed(seed);
    const AttentionCase call = Sweep(GetParam(), seed, 520).draw_many_heads();
    SCOPED_TRACE(c10::str("seed ", seed, ": query ", call.query.sizes(), ", value ", call.value.sizes()));
    call.check();
  }
}

TEST_P(Attention, PassesARandomSweepOfWindowsWithASharedBias) {
  for (unsigned seed = 0; seed < (GetParam().is_flash() ? 60U : 3U); ++seed) {
    torch::manual_seed(seed);
    const AttentionCase call = Sweep(GetParam(), seed, 160).draw_windows();
    SCOPED_TRACE(c10::str("seed ", seed, ": query ", call.query.sizes(), ", mask ", call.mask.sizes()));
    call.check();
  }
}

TEST_P(Attention, TakesEveryOptionBesideALayout) {
  check_random_cases(
      GetParam(), GetParam().is_flash() ? 100 : 12, GetParam().is_flash() ? 700 : 100, [](AttentionCase& call) {
        call.with_lse = false;
        // The sinks' gradient is a few numbers, and in float32 the formula's error on those is a matter of chance.
        if (const Tensor& sinks = call.options.sinks(); sinks.defined() && call.target.type == torch::kFloat)
          sinks.requires_grad_(false);
        // The soft cap and ALiBi compile kernels for each head size, so the wider ones are left to the expressions'
        // sweep.
        if (call.target.is_flash() && std::max(call.query.size(3), call.value.size(3)) > 64)
          call.options.softcap(0).alibi_slopes({});
        call.block_size = call.query.size(2) % 2 == 0 ? 16 : 64;
        const auto blocks = [&](const Tensor& input) {
          return (input.size(2) + call.block_size - 1) / call.block_size;
        };
        call.layout = torch::rand({blocks(call.query), blocks(call.key)}, call.query.device()) < 0.7;
      });
}

TEST_P(Attention, PassesARandomSweepOfFewQueriesAndOfLatentHeads) {
  const bool is_flash = GetParam().is_flash();
  if (!is_flash && GetParam().backend != "tiled")
    GTEST_SKIP() << kDoesNotApply << "it has no path of its own for these";
  check_random_cases(GetParam(), is_flash ? 100 : 20, is_flash ? 2000 : 100, [](AttentionCase& call) {
    const auto cut = [](Tensor& input, int64_t axis, int64_t size) {
      input = input.detach().slice(axis, 0, size).requires_grad_();
    };
    call.mask.reset();
    call.options.dropout_p(0).alibi_slopes({});
    if (call.key.size(2) % 3 != 0) return cut(call.query, 2, 1 + (call.query.size(2) % 16));
    for (Tensor* input : {&call.query, &call.key, &call.value}) {
      const int64_t width = input == &call.value ? 128 : 192;
      *input = call.target.randn({input->size(0), input->size(1), input->size(2), width}).requires_grad_();
    }
  });
}

TEST(Tiled, SharesOneHeadAmongThreads) {
  const int threads = at::get_num_threads();
  at::set_num_threads(3);
  AttentionCase call({torch::kCPU, torch::kFloat, "tiled"}, {.batch = 1, .heads = 2, .queries = 500, .key_heads = 1});
  call.options.is_causal(true).dropout_p(0.2);
  expect_identical(call.check(), call.run());
  at::set_num_threads(threads);
}

TEST(Tiled, KeepsTheDigitsOfSumsOverManyTiles) {
  torch::manual_seed(0);
  for (const auto& [queries, keys] : {std::pair{32, 32768}, {32768, 32}}) {
    AttentionCase({torch::kCPU, torch::kFloat, "tiled"}, {.batch = 1, .queries = queries, .keys = keys}).check();
  }
}

}  // namespace
}  // namespace heddle::testing
