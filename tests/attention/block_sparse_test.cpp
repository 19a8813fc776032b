// Block-sparse attention on every backend, against `reference` under the expanded mask.

#include <heddle/backends/attention/aten/chunked.h>
#include <heddle/tests/support/attention_case.h>

#include <random>

namespace heddle::testing {
namespace {

int64_t blocks_of(int64_t length, int64_t block_size) { return (length + block_size - 1) / block_size; }

class BlockSparse : public OnTarget {
 protected:
  /// With a random layout of these leading sizes.
  static AttentionCase make(Shape shape, int64_t block_size, std::vector<int64_t> sizes = {}, double density = 0.4) {
    AttentionCase call(GetParam(), shape);
    sizes.insert(sizes.end(), {blocks_of(call.query.size(2), block_size), blocks_of(call.key.size(2), block_size)});
    call.layout = torch::rand(sizes, GetParam().device) < density;
    call.block_size = block_size;
    return call;
  }
  static double dropout_p() { return GetParam().backend == "sdpa" ? 0 : 0.2; }
  static bool is_flash() { return GetParam().is_flash(); }
};

INSTANTIATE_TEST_SUITE_P(Every, BlockSparse, ::testing::ValuesIn(every_backend()), target_name);

TEST_P(BlockSparse, MatchesTheMaskAtEachBlockSizeAndTileWidth) {
  for (const int64_t block_size : {16, 32, 64, 128}) {
    for (const int64_t head_dim : is_flash() ? std::vector<int64_t>{64, 128, 256} : std::vector<int64_t>{8}) {
      SCOPED_TRACE(c10::str("blocks of ", block_size, ", head size ", head_dim));
      AttentionCase call = make({.batch = 1, .queries = 300, .keys = 405, .head_dim = head_dim}, block_size, {2}, 0.6);
      call.check();
      call.options.is_causal(true).dropout_p(dropout_p());
      call.check();
    }
  }
}

TEST_P(BlockSparse, TakesEveryPattern) {
  const std::vector<patterns::Rule> rules{
      patterns::Dense{},
      patterns::SlidingWindow{},
      patterns::Strided{.num_sliding_window_blocks = 1, .stride = 2},
      patterns::Fixed{.num_local_blocks = 2, .num_different_global_patterns = 2},
      patterns::Variable{.local_window_blocks = {1, 2}, .num_random_blocks = 1},
      patterns::BigBird{},
      patterns::Longformer{},
      patterns::Neighborhood{.width = 40, .radius = 1},
      patterns::Union{{{patterns::SlidingWindow{1}}, {patterns::Strided{1, 3}}}},
  };
  for (const int64_t block_size : {16, 32, 64, 128}) {
    const int64_t length = (block_size * (is_flash() ? 9 : 3)) + 5;
    for (size_t i = 0; i < rules.size(); ++i) {
      SCOPED_TRACE(c10::str("blocks of ", block_size, ", rule ", i));
      AttentionCase call = make({.batch = 1, .queries = length, .head_dim = 8}, block_size);
      const BlockPattern pattern{rules[i], /*unidirectional=*/i % 2 == 0, /*different_layout_per_head=*/true};
      call.layout = pattern.layout(2, length, length, block_size).to(GetParam().device);
      call.check();
    }
  }
}

TEST_P(BlockSparse, TakesLayoutsOfEveryShapeAndType) {
  for (const std::vector<int64_t>& leading : {std::vector<int64_t>{}, {4}, {1, 1}, {3, 1}, {3, 4}}) {
    SCOPED_TRACE(c10::str(at::IntArrayRef(leading)));
    AttentionCase call =
        make({.batch = 3, .heads = 4, .queries = 70, .keys = 150, .head_dim = 8, .key_heads = 2}, 16, leading);
    call.options.dropout_p(dropout_p());
    const Evaluation of_bools = call.check();
    call.layout = (call.layout * -3).to(torch::kInt).mT().contiguous().mT();
    EXPECT_TRUE(call.run().outputs[0].equal(of_bools.outputs[0]));
  }
  AttentionCase repeated = make({.queries = 70, .head_dim = 8}, 16);
  repeated.layout = (torch::arange(5, GetParam().device) % 2).to(torch::kBool).expand({5, 5});
  repeated.check();
}

TEST_P(BlockSparse, GivesZerosForEmptyRowsAndColumns) {
  AttentionCase call = make({.batch = 1, .queries = 400, .head_dim = 8}, 16);
  call.layout.slice(0, 7, 17).zero_();
  call.layout.slice(1, 7, 17).zero_();
  const Evaluation result = call.check();
  for (const Tensor& tensor : {result.outputs[0], result.gradients[0], result.gradients[1], result.gradients[2]}) {
    EXPECT_EQ(tensor.slice(2, 112, 272).count_nonzero().item<int64_t>(), 0);
  }
  call.layout.zero_();
  EXPECT_EQ(call.check().outputs[0].count_nonzero().item<int64_t>(), 0);
  make({.queries = 0, .keys = 20}, 16).check();
  make({.queries = 20, .keys = 0}, 16).check();
}

TEST_P(BlockSparse, TakesAMaskOrABiasOnTop) {
  for (const int64_t block_size : {16, 64}) {
    AttentionCase call = make({.queries = 200, .keys = 270, .head_dim = 8}, block_size, {2}, 0.6);
    call.mask = padding_mask(torch::arange(270) < torch::tensor({{270}, {37}})).to(GetParam().device);
    call.check();
    for (const std::vector<int64_t>& sizes : {std::vector<int64_t>{200, 270}, {2, 1, 1, 270}, {2, 2, 200, 270}}) {
      SCOPED_TRACE(c10::str("blocks of ", block_size, ", bias ", at::IntArrayRef(sizes)));
      call.mask = GetParam().randn(sizes).requires_grad_();
      call.check();
    }
  }
}

TEST_P(BlockSparse, IsASoftmaxAtAnyScale) {
  AttentionCase call = make({.batch = 1, .queries = 150, .head_dim = 8}, 16);
  call.logit_offset = -16384;
  call.check();
  call.logit_offset = 0;
  call.options.scale(-0.3).is_causal(true);
  call.check();
}

TEST_P(BlockSparse, PassesARandomSweep) {
  for (unsigned seed = 0; seed < (is_flash() ? 200U : 12U); ++seed) {
    torch::manual_seed(seed);
    std::mt19937 random(seed);
    const auto pick = [&](std::initializer_list<int64_t> values) { return values.begin()[random() % values.size()]; };
    const auto length = [&] { return static_cast<int64_t>(1 + (random() % (is_flash() ? 1200 : 200))); };
    const Shape shape{pick({1, 2}), 4, length(), length(), pick({24, 64, 128, 200}), pick({1, 2, 4})};
    const int64_t block_size = pick({16, 32, 64, 128});
    const std::vector leading{pick({1, shape.batch}), pick({1, 4})};
    AttentionCase call = make(shape, block_size, leading, 0.1 * static_cast<double>(pick({1, 3, 9})));
    SCOPED_TRACE(c10::str("seed ", seed, ": query ", call.query.sizes(), ", layout ", call.layout.sizes()));
    call.options.is_causal(pick({0, 1}) == 1).dropout_p(pick({0, 1}) == 1 ? dropout_p() : 0);
    const int64_t mask_kind = pick({0, 0, 1, 2});
    if (mask_kind == 1) call.mask = torch::rand({shape.queries, shape.keys}, GetParam().device) < 0.7;
    if (mask_kind == 2) call.mask = GetParam().randn({4, pick({1, shape.queries}), shape.keys}).requires_grad_();
    std::optional<Deterministic> deterministic;
    if (pick({0, 0, 1}) == 1) deterministic.emplace();
    call.check();
  }
}

class BlockSparseCuda : public OnTarget {};

INSTANTIATE_TEST_SUITE_P(Every, BlockSparseCuda, ::testing::ValuesIn(every_mainloop()), target_name);

TEST_P(BlockSparseCuda, WalksListsOfMoreTilesThanAWarpHasLanes) {
  AttentionCase call(GetParam(), {.batch = 1, .queries = 4500, .key_heads = 1});
  call.block_size = 16;
  call.layout = BlockPattern{patterns::BigBird{}, false, true}.layout(2, 4500, 4500, 16).cuda();
  call.check();
}

TEST_P(BlockSparseCuda, TakesManyTilesOfWhichOnlyOneHalfSeesAnything) {
  for (const int64_t head_dim : {64, 128, 256}) {
    SCOPED_TRACE(c10::str("head size ", head_dim));
    AttentionCase call(GetParam(), {.batch = 16, .heads = 4, .queries = 1024, .head_dim = head_dim});
    call.block_size = 64;
    call.layout = torch::rand({4, 16, 16}, torch::kCUDA) < 0.05;
    call.check();
  }
}

TEST_P(BlockSparseCuda, RepeatsBitForBitWhenDeterministic) {
  const Deterministic deterministic;
  AttentionCase call(GetParam(), {.batch = 5, .heads = 8, .queries = 1100, .key_heads = 4});
  call.block_size = 32;
  call.layout = torch::rand({8, 35, 35}, torch::kCUDA) < 0.2;
  call.options.dropout_p(0.1);
  const Evaluation first = call.check();
  for (int repeat = 0; repeat < 100; ++repeat) expect_identical(call.run(), first);
}

TEST(BlockSparseOnTheCpu, VisitsTheKeptBlocksAlone) {
  torch::manual_seed(0);
  const AttentionCall call{{torch::empty({3, 4, 160, 1}), torch::empty({3, 2, 320, 1})},
                           {.layout = torch::rand({1, 4, 10, 20}) < 0.3, .block_size = 16}};
  call.layout.select(3, 5).fill_(true);
  Tensor visits = torch::zeros({3, 4, 160, 320});
  backends::chunked::for_each_region(call, 1000, [&](const backends::Region& region) {
    region.add_to_scores(visits, torch::ones_like(region.scores(visits)));
  });
  EXPECT_TRUE((visits == call.layout.repeat_interleave(16, 2).repeat_interleave(16, 3)).all().item<bool>());
}

TEST(BlockSparseErrors, NameTheArgumentAndWhatWasExpected) {
  const Tensor x = torch::zeros({2, 3, 40, 8});
  const auto call = [&](const Tensor& layout, int64_t size) { block_sparse_attention(x, x, x, layout, size); };
  const auto ones = [](at::IntArrayRef sizes) { return torch::ones(sizes, torch::kBool); };
  EXPECT_FAILS("block_sparse_attention: block_size must be 16, 32, 64 or 128, but is 20", call(ones({2, 2}), 20));
  EXPECT_FAILS("= [2, 3, 3, 3], where B and H may be 1 or left out, but is [2, 2]", call(ones({2, 2}), 16));
  EXPECT_FAILS("but is [1, 3]", call(ones({1, 3}), 16));
  EXPECT_FAILS("but is [2, 3, 3]", call(ones({2, 3, 3}), 16));
  EXPECT_FAILS("layout must be bool or integer, but is Float", call(torch::ones({3, 3}), 16));
  EXPECT_FAILS("layout", call(Tensor(), 16));
}

}  // namespace
}  // namespace heddle::testing
