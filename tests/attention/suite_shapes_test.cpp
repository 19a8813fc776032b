// The behaviour that every backend keeps at any size, and with inputs and gradients of any stride.

#include <heddle/tests/attention/suite.h>

namespace heddle::testing {
namespace {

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

TEST_P(Attention, SharesAWideKeyHeadWhoseScoresFillSeveralRegions) {
  if (!GetParam().is_flash() || GetParam().widest_head() <= 256) GTEST_SKIP() << kDoesNotApply << "it has no regions";
  AttentionCase call = make({.batch = 1, .heads = 5, .queries = 4100, .head_dim = 264, .key_heads = 1});
  call.options.is_causal(true);
  call.check();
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

}  // namespace
}  // namespace heddle::testing
