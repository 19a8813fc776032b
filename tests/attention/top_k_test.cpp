#include <heddle/tests/support/targets.h>

#include <random>

namespace heddle::testing {
namespace {

/// Returns float64 [B, H, rows, columns] on the CPU, a block at a time.
Tensor block_scores(const Tensor& query, const Tensor& key, int64_t block_size, bool is_causal) {
  const auto means = [&](const Tensor& tokens, int64_t counted) {
    Tensors all;
    for (const Tensor& block : tokens.cpu().to(torch::kDouble).split(block_size, 2)) {
      all.push_back(block.slice(2, 0, counted).mean(2));
    }
    return torch::stack(all, 2).repeat_interleave(query.size(1) / tokens.size(1), 1);
  };
  return means(query, is_causal ? 1 : block_size).matmul(means(key, block_size).mT());
}

/// Expects each row to keep its k best candidates, up to float32's rounding of the scores.
void expect_best_blocks(const Tensor& query, const Tensor& key, int64_t block_size, int64_t k, bool is_causal) {
  const Tensor scores = block_scores(query, key, block_size, is_causal);
  const Tensor layout = top_k_layout(query, key, block_size, k, is_causal).cpu();
  ASSERT_EQ(layout.scalar_type(), torch::kBool);
  ASSERT_EQ(layout.sizes(), scores.sizes());
  const Tensor all = torch::ones({scores.size(2), scores.size(3)}, torch::kBool);
  const Tensor allowed = is_causal ? all.tril() : all;
  const Tensor own = is_causal ? all.tril().triu() : ~all;
  EXPECT_TRUE((layout.sum(-1) == allowed.sum(-1).clamp_max(k)).all().item<bool>());
  EXPECT_FALSE(((layout & ~allowed) | (own & ~layout)).any().item<bool>());
  const Tensor worst_kept = scores.masked_fill(~layout | own, INFINITY).amin(-1);
  const Tensor best_left = scores.masked_fill(layout | ~allowed, -INFINITY).amax(-1);
  EXPECT_TRUE((worst_kept >= best_left - 1e-5).all().item<bool>());
}

class TopKLayout : public OnTarget {};

INSTANTIATE_TEST_SUITE_P(Every, TopKLayout, ::testing::ValuesIn(every_type()), target_name);

TEST_P(TopKLayout, PassesARandomSweep) {
  std::mt19937 random(1);
  const auto up_to = [&](int64_t most) { return 1 + static_cast<int64_t>(random() % most); };
  for (int round = 0; round < (GetParam().device == torch::kCUDA ? 100 : 12); ++round) {
    const int64_t batch = up_to(2);
    const int64_t key_heads = up_to(2);
    const int64_t width = round % 2 == 0 ? 8 * up_to(8) : up_to(40);
    const auto tokens = [&](int64_t heads) {
      const int64_t length = up_to(round % 4 < 2 ? 1500 : 200);
      return round % 3 == 0 ? GetParam().randn({batch, heads, width, length}).mT()
                            : GetParam().randn({batch, length, heads, width}).transpose(1, 2).contiguous();
    };
    const Tensor query = tokens(key_heads * up_to(3));
    const Tensor key = tokens(key_heads);
    const int64_t block_size = std::array{16, 32, 64, 128}.at(up_to(4) - 1);
    const int64_t k = up_to(up_to(40));
    SCOPED_TRACE(c10::str(query.sizes(), key.sizes(), " in blocks of ", block_size, ", k = ", k));
    for (const bool is_causal : {false, true}) expect_best_blocks(query, key, block_size, k, is_causal);
  }
}

TEST_P(TopKLayout, KeepsTheFirstOfEqualScoresAndNanLast) {
  const Tensor query = torch::ones({1, 1, 16, 4}, GetParam().options());
  const Tensor key = torch::zeros({1, 1, 1600, 4}, GetParam().options());
  key.select(2, 16).fill_(NAN);
  key.select(2, 1599).fill_(1);
  Tensor expected = torch::arange(100) < 40;
  expected[1] = false;
  expected[99] = true;
  EXPECT_TRUE(top_k_layout(query, key, 16, 40).cpu().flatten().equal(expected));
}

TEST_P(TopKLayout, ReadsNothingAfterARowsFirstTokenWhenCausal) {
  const Tensor query = GetParam().randn({2, 2, 300, 16});
  const Tensor key = GetParam().randn({2, 1, 300, 16});
  const Tensor layout = top_k_layout(query, key, 16, 3, /*is_causal=*/true);
  for (const int64_t row : {18, 11, 5}) {
    for (const Tensor& tokens : {query, key}) tokens.slice(2, (16 * row) + 1).fill_(NAN);
    EXPECT_TRUE(top_k_layout(query, key, 16, 3, true).slice(2, 0, row + 1).equal(layout.slice(2, 0, row + 1)));
  }
}

TEST_P(TopKLayout, TakesAnyRankAndSizesOfZero) {
  const Tensor tokens = GetParam().randn({2, 3, 2, 40, 8});
  EXPECT_TRUE(top_k_layout(tokens, tokens, 16, 2)[1][2].equal(top_k_layout(tokens[1][2], tokens[1][2], 16, 2)));
  EXPECT_TRUE(top_k_layout(tokens, tokens, 16, INT64_MAX).all().item<bool>());
  EXPECT_EQ(top_k_layout(tokens[0], tokens[0].slice(2, 0, 0), 16, 2).sizes(), at::IntArrayRef({3, 2, 3, 0}));
  const Tensor no_channels = tokens[0].slice(3, 0, 0);
  EXPECT_EQ(top_k_layout(no_channels, no_channels, 16, 2).sum().item<int64_t>(), 3 * 2 * 3 * 2);
}

TEST(TopKLayoutErrors, NameTheArgument) {
  const Tensor tokens = torch::ones({1, 3, 20, 8});
  EXPECT_FAILS("top_k_layout: k must be at least 1, but is 0", top_k_layout(tokens, tokens, 16, 0));
  EXPECT_FAILS("block_size must be", top_k_layout(tokens, tokens, 20, 1));
  EXPECT_FAILS("the same head size", top_k_layout(tokens, tokens.slice(3, 1), 16, 1));
  EXPECT_FAILS("no multiple of key's 2", top_k_layout(tokens, tokens.slice(1, 1), 16, 1));
}

}  // namespace
}  // namespace heddle::testing
