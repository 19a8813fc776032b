// What only a GPU shows: races, streams, graphs, memory and 64-bit offsets.

#include <ATen/cuda/CUDAGraph.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <heddle/tests/support/attention_case.h>

namespace heddle::testing {
namespace {

// Returns the output and the gradients, without touching the generator's seed.
Evaluation step(const AttentionCase& call) {
  const Tensor output = call.on(call.target.backend)(call.inputs())[0];
  Tensors leaves = call.inputs();
  std::erase_if(leaves, [](const Tensor& input) { return !input.defined() || !input.requires_grad(); });
  return {{output.detach()},
          torch::autograd::grad({output}, leaves, {call.incoming.empty() ? output.detach() : call.incoming[0]})};
}

int64_t peak_bytes(const AttentionCase& call) {
  // The blocks that are handed out may be larger than was asked, by what earlier tests have left in the cache.
  const auto allocated = [] { return c10::cuda::CUDACachingAllocator::getDeviceStats(0).requested_bytes[0]; };
  // Autograd's thread may still hold the last step's tensors. It has dropped them once it has run another graph.
  torch::ones({}, torch::kCUDA).requires_grad_().square().backward();
  const int64_t before = allocated().current;
  c10::cuda::CUDACachingAllocator::resetPeakStats(0);
  step(call);
  return allocated().peak - before;
}

class Runtime : public OnTarget {};

INSTANTIATE_TEST_SUITE_P(Every, Runtime,
                         ::testing::Values(Target{torch::kCUDA, torch::kBFloat16, "flash"},
                                           Target{torch::kCUDA, torch::kHalf, "flash_sm80"},
                                           Target{torch::kCUDA, torch::kFloat, "chunked"},
                                           Target{torch::kCUDA, torch::kHalf, "materialized"}),
                         target_name);

TEST_P(Runtime, RunsInOrderOnASideStream) {
  const Deterministic deterministic;
  const AttentionCase call(GetParam(), {.queries = 300});
  const Evaluation expected = step(call);
  const Tensor query = call.query.detach().clone();
  call.query.detach().fill_(NAN);
  torch::cuda::synchronize();

  const c10::cuda::CUDAStreamGuard guard(c10::cuda::getStreamFromPool());
  // The query arrives late, so a kernel on another stream would read NaN.
  const Tensor ballast = torch::ones({8192, 8192}, torch::kCUDA);
  const Tensor delay = ballast.mm(ballast);
  call.query.detach().copy_(query);
  expect_identical(step(call), expected);
}

TEST_P(Runtime, ReplaysInAGraphWithANewLayout) {
  const Deterministic deterministic;
  const c10::cuda::CUDAStreamGuard guard(c10::cuda::getStreamFromPool());
  AttentionCase call(GetParam(), {.queries = 320});
  call.layout = torch::ones({2, 20, 20}, torch::dtype(torch::kInt).device(torch::kCUDA));
  step(call);
  torch::cuda::synchronize();

  at::cuda::CUDAGraph graph;
  graph.capture_begin();
  const Evaluation captured = step(call);
  graph.capture_end();
  for (const double density : {0.2, 0.7}) {
    call.layout.bernoulli_(density);
    graph.replay();
    expect_identical(captured, step(call));
  }
}

TEST_P(Runtime, ReplaysInAGraphWithNewDropout) {
  const c10::cuda::CUDAStreamGuard guard(c10::cuda::getStreamFromPool());
  AttentionCase call(GetParam(), {.queries = 128, .value_dim = 128});
  call.value = torch::eye(128, GetParam().options()).repeat({2, 2, 1, 1}).requires_grad_();
  call.incoming = {call.value.detach()};
  call.mask = torch::zeros({128, 128}, GetParam().options()).requires_grad_();
  call.options.dropout_p(0.5).key_lengths(torch::full({2}, 128, torch::dtype(torch::kLong).device(torch::kCUDA)));
  step(call);
  torch::cuda::synchronize();

  at::cuda::CUDAGraph graph;
  graph.capture_begin();
  const Evaluation captured = step(call);
  graph.capture_end();
  const auto replay = [&] {
    graph.replay();
    Tensor dropout_mask = captured.outputs[0] != 0;
    EXPECT_TRUE((captured.gradients[2].mT() != 0).equal(dropout_mask));
    return dropout_mask;
  };
  const Tensor first = replay();
  EXPECT_NEAR((first == replay()).to(torch::kFloat).mean().item<double>(), 0.5, 0.02);
  call.mask.detach().slice(1, 64).fill_(-INFINITY);
  EXPECT_FALSE(replay().slice(3, 64).any().item<bool>());
}

class DecodeGraphCuda : public OnFlash {};

TEST_F(DecodeGraphCuda, ReplaysWithNewLengths) {
  const torch::NoGradGuard no_grad;
  const c10::cuda::CUDAStreamGuard guard(c10::cuda::getStreamFromPool());
  AttentionCase call(target_, {2, 8, 1, 6000, 128, 2});
  call.options.key_lengths(torch::full({2}, 6000, torch::dtype(torch::kInt).device(torch::kCUDA)));
  const auto decode = [&] { return call.on("flash")(call.inputs())[0]; };
  decode();
  torch::cuda::synchronize();
  at::cuda::CUDAGraph graph;
  graph.capture_begin();
  const Tensor captured = decode();
  graph.capture_end();
  for (const int64_t length : {1, 100, 5999}) {
    call.options.key_lengths().fill_(length);
    graph.replay();
    const Tensor expected = attention(call.query, call.key.slice(2, 0, length), call.value.slice(2, 0, length), {},
                                      AttentionOptions().enable_gqa(true).backend("reference"));
    EXPECT_TRUE(captured.allclose(expected, 1.0 / 64, 2e-3)) << length;
  }
}

class CachesCuda : public OnFlash {
 protected:
  // Keeps the current stream busy, so that work on another one would overtake what comes next.
  static void delay() {
    const Tensor ballast = torch::ones({8192, 8192}, torch::kCUDA);
    for (int i = 0; i < 4; ++i) (void)ballast.mm(ballast);
  }
};

TEST_F(CachesCuda, AMaskSummaryIsOrderedBeforeAnotherStreamReadsIt) {
  const Tensor x = target_.randn({2, 2, 700, 64});
  const Tensor mask = torch::rand({700, 700}, torch::kCUDA) < 0.5;
  const Tensor expected = attention(x, x, x, mask);
  (void)PreparedMask(~mask);  // leaves a wrong summary in the memory that the next one gets
  torch::cuda::synchronize();
  delay();
  const PreparedMask prepared(mask);
  const c10::cuda::CUDAStreamGuard guard(c10::cuda::getStreamFromPool());
  EXPECT_TRUE(attention(x, x, x, prepared.tensor()).equal(expected));
}

TEST_F(CachesCuda, ALayoutThatAGraphReadsOutlivesTheModulesCache) {
  const c10::cuda::CUDAStreamGuard guard(c10::cuda::getStreamFromPool());
  BlockSparseAttention module(BlockPattern{patterns::BigBird{}});
  const Tensor x = target_.randn({1, 2, 512, 64});
  const Tensor expected = module(x, x, x);
  torch::cuda::synchronize();
  at::cuda::CUDAGraph graph;
  graph.capture_begin();
  const Tensor captured = module(x, x, x);
  graph.capture_end();
  for (int64_t length = 496; length > 200; length -= 16) {
    const Tensor shorter = x.slice(2, 0, length);
    module(shorter, shorter, shorter);
  }
  graph.replay();
  EXPECT_TRUE(captured.equal(expected));
}

class Mainloops : public OnTarget {};

INSTANTIATE_TEST_SUITE_P(Every, Mainloops, ::testing::ValuesIn(every_mainloop()), target_name);

TEST_P(Mainloops, RepeatsBitForBitWhenDeterministic) {
  const Deterministic deterministic;
  for (const Shape shape : {Shape{4, 8, 1100, -1, 64, 2},
                            {4, 8, 700, -1, 128},
                            {2, 8, 520, -1, 256},
                            {2, 4, 900, -1, GetParam().widest_head(), 2},
                            {40, 8, 197},
                            {100, 12, 128, -1, 32},
                            {50, 4, 144, -1, 32},
                            {1, 2, 3000, 77},
                            {1, 2, 3000, 100}}) {
    AttentionCase call(GetParam(), shape);
    call.options.is_causal(shape.head_dim == 128);
    if (shape.queries == 1100 || shape.queries == 144)
      call.mask = GetParam().randn({shape.queries, shape.queries}).requires_grad_();
    const Evaluation first = step(call);
    for (int repeat = 0; repeat < 200 && !HasFailure(); ++repeat) expect_identical(step(call), first);
  }
}

// With more works than a few waves, Hopper's backward kernel prepares most rows itself.
TEST_P(Mainloops, TakesMoreMatricesThanProcessors) {
  for (const auto& [keys, head_dim] :
       {std::pair{100, 32}, {100, 64}, {200, 64}, {300, 64}, {300, 96}, {300, 128}, {200, 256}}) {
    SCOPED_TRACE(c10::str(keys, " keys of ", head_dim));
    AttentionCase call(GetParam(),
                       {.batch = 150, .heads = 4, .queries = 150, .keys = keys, .head_dim = head_dim, .key_heads = 2});
    call.check();
    call.options.window_left(100).dropout_p(0.1).key_lengths(
        torch::randint(keys + 1, {150}, torch::dtype(torch::kInt).device(torch::kCUDA)));
    call.with_lse = true;
    call.check();
  }
}

TEST_P(Mainloops, GoesHeadByHeadUnderALargeSharedBias) {
  AttentionCase call(GetParam(), {.batch = 5, .heads = 16, .queries = 600, .key_heads = 8});
  call.mask = GetParam().randn({16, 600, 600}).requires_grad_();
  call.options.dropout_p(0.1);
  call.check();
  call.layout = torch::rand({16, 38, 38}, torch::kCUDA) < 0.3;
  call.check();
}

TEST_P(Mainloops, TakesLatentHeadsAndFewKeyHeads) {
  for (const Shape shape : {Shape{2, 4, 700, -1, 192, 4, 128},
                            {40, 8, 150, 300, 160, 2, 96},
                            {1, 8, 1500, -1, 128, 1},
                            {2, 4, 1100, -1, 256, 1}}) {
    AttentionCase call(GetParam(), shape);
    SCOPED_TRACE(call.query.sizes());
    call.check();
    call.options.is_causal(true);
    call.check();
    call.options.window_left(300);
    call.check();
  }
}

TEST_P(Mainloops, VariesOnlyByRoundingOtherwise) {
  for (const int64_t head_dim : {64, 128, 256}) {
    AttentionCase call(GetParam(), {3, 12, 900, -1, head_dim});
    call.options.is_causal(true);
    call.check();
    const Evaluation first = step(call);
    for (int repeat = 0; repeat < 200 && !HasFailure(); ++repeat) {
      const Evaluation again = step(call);
      expect_identical({again.outputs, {again.gradients[1], again.gradients[2]}},
                       {first.outputs, {first.gradients[1], first.gradients[2]}});
      EXPECT_TRUE(again.gradients[0].allclose(first.gradients[0], 1.0 / 128, 1e-5));
    }
  }
}

TEST_P(Mainloops, TakesMemoryInProportionToTheLength) {
  const auto bytes_at = [&](int64_t length) {
    AttentionCase call(GetParam(), {2, 16, length});
    call.options.is_causal(true).dropout_p(0.1).alibi_slopes(torch::rand({16}, torch::kCUDA));
    call.mask = GetParam().randn({2, 1, 1, length}).requires_grad_();
    return static_cast<double>(peak_bytes(call));
  };
  const double short_bytes = bytes_at(2048);
  EXPECT_NEAR(bytes_at(20480) / short_bytes, 10, 0.5);
}

TEST_P(Mainloops, CopiesNeitherStridedInputsNorSharedKeyHeads) {
  const torch::NoGradGuard no_grad;
  const Tensor packed = GetParam().randn({4, 2048, 12, 64}).transpose(1, 2);
  const auto allocated = [] { return c10::cuda::CUDACachingAllocator::getDeviceStats(0).allocated_bytes[0].allocated; };
  const int64_t before = allocated();
  const Tensor output = attention(packed.slice(1, 0, 8), packed.slice(1, 8, 10), packed.slice(1, 10), {},
                                  AttentionOptions().enable_gqa(true));
  EXPECT_LT(static_cast<double>(allocated() - before), 1.2 * static_cast<double>(output.nbytes()));
}

class HopperCuda : public OnFlash {
 protected:
  void SetUp() override {
    OnFlash::SetUp();
    if (!IsSkipped() && target_.widest_head() < 512) GTEST_SKIP() << "no Hopper GPU";
  }
};

TEST_F(HopperCuda, CopiesNoFeatureMapInEitherMemoryFormat) {
  // Under the deterministic flag, dQ needs no float32 sums.
  const Deterministic deterministic;
  for (const auto& [heads, head_dim] : {std::pair{1, 512}, {2, 256}, {4, 128}, {8, 64}}) {
    AttentionCase call(target_, {.batch = 64, .heads = heads, .queries = 512, .head_dim = head_dim});
    const auto map_bytes = static_cast<double>(call.query.nbytes());
    const double stored_scores = head_dim > 128 ? 4.0 * 64 * heads * 512 * 512 : 0;
    call.is_spatial = true;
    // The output and three gradients.
    EXPECT_LT(static_cast<double>(peak_bytes(call)), (4.3 * map_bytes) + stored_scores) << head_dim;
    call.put_channels_first();
    EXPECT_LT(static_cast<double>(peak_bytes(call)), (4.3 * map_bytes) + stored_scores) << head_dim;
  }
}

using HugeHopperCuda = HopperCuda;

TEST_F(HugeHopperCuda, CarriesWideGradientsFromRegionToRegion) {
  for (const Shape shape : {Shape{1, 1, 11000, 10000, 264},
                            {2, 4, 3700, 8500, 512, 2, 72},
                            {1, 1, 300, 180000, 256},
                            {1, 1, 180000, 300, 256},
                            {13, 2, 1500, -1, 320}}) {
    AttentionCase call(target_, shape);
    SCOPED_TRACE(call.query.sizes());
    if (shape.key_heads == 2) call.options.is_causal(true).bottom_right(true).window_left(1000).dropout_p(0.1);
    if (shape.head_dim == 264) call.put_channels_first();
    call.check();
  }
}

class HugeCuda : public OnTarget {
 protected:
  void TearDown() override {
    if (!IsSkipped()) c10::cuda::CUDACachingAllocator::emptyCache();
  }

  // The last batch entry lies past 2^31 elements, and must come out as it does alone.
  static void expect_last_entry_right(const AttentionCase& call) {
    const Evaluation all = step(call);
    AttentionCase last = call;
    for (Tensor* input : {&last.query, &last.key, &last.value, &last.mask}) {
      if (input->defined()) *input = input->detach().slice(0, -1).clone().requires_grad_(input->requires_grad());
    }
    const Evaluation alone = step(last);
    EXPECT_TRUE(all.outputs[0].slice(0, -1).allclose(alone.outputs[0], 0.02, 0.01));
    for (size_t i = 0; i < alone.gradients.size(); ++i) {
      EXPECT_TRUE(all.gradients[i].slice(0, -1).allclose(alone.gradients[i], 0.02, 0.01)) << i;
    }
  }
};

INSTANTIATE_TEST_SUITE_P(Every, HugeCuda,
                         ::testing::Values(Target{torch::kCUDA, torch::kBFloat16, "flash"},
                                           Target{torch::kCUDA, torch::kBFloat16, "flash_sm80"}),
                         target_name);

TEST_P(HugeCuda, TakesTensorsOfMoreThanTwoToThe31Elements) {
  expect_last_entry_right(AttentionCase(GetParam(), {.batch = 2740, .heads = 16, .queries = 384, .head_dim = 128}));
}

TEST_P(HugeCuda, TakesMasksOfMoreThanTwoToThe31Elements) {
  AttentionCase call(GetParam(), {.batch = 130, .heads = 1, .queries = 4096});
  call.mask = GetParam().randn({130, 1, 4096, 4096}).requires_grad_();
  expect_last_entry_right(call);
  call.mask = call.mask > 0;
  expect_last_entry_right(call);
}

TEST_F(HopperCuda, TakesOneHeadOf512Over384By384PositionsInLinearMemory) {
  AttentionCase call(target_, {.batch = 1, .heads = 1, .queries = int64_t{384} * 384, .head_dim = 512});
  call.put_channels_first();
  call.query.detach().mul_(4);
  // Only the last queries pass a gradient on, so `reference` can check all three gradients from those alone.
  call.incoming = {torch::zeros_like(call.query)};
  call.incoming[0].slice(2, -64).normal_();
  EXPECT_LT(peak_bytes(call), 8 * call.query.nbytes());

  AttentionCase last = call;
  last.query = call.query.detach().slice(2, -64).requires_grad_();
  last.incoming = {call.incoming[0].slice(2, -64)};
  Evaluation all = step(call);
  all.outputs[0] = all.outputs[0].slice(2, -64);
  all.gradients[0] = all.gradients[0].slice(2, -64);
  expect_accurate(all, last.check(), evaluate(last.on("reference"), in_float64(last.inputs()), last.incoming),
                  target_.type);
}

TEST_P(HugeCuda, DropsIndependentlyPastTwoToThe32Scores) {
  // Each head has 2^32 scores, so an index that wrapped would give both the same mask.
  constexpr int64_t kLength = 65536;
  AttentionCase call(GetParam(), {.batch = 1, .heads = 2, .queries = kLength});
  call.query.detach().zero_();
  call.value.detach().zero_().slice(2, -64).copy_(torch::eye(64));
  call.incoming = {call.value.detach()};
  call.options.dropout_p(0.5);
  const Evaluation result = step(call);
  const Tensor dropout_mask = result.outputs[0][0] != 0;
  EXPECT_NEAR((dropout_mask[0] == dropout_mask[1]).to(torch::kFloat).mean().item<double>(), 0.5, 0.002);
  EXPECT_TRUE((result.gradients[2][0].slice(1, -64).mT() != 0).equal(dropout_mask.slice(1, -64)));
}

}  // namespace
}  // namespace heddle::testing
