// Expressions inside the fused kernels, against autograd on their evaluation in float64. Each case compiles its
// kernels, so each is a test of its own.

#include <heddle/tests/support/random_expressions.h>
#include <heddle/tests/support/targets.h>

namespace heddle::testing {
namespace {

struct ExpressionCase {
  AttentionOptions options;
  int64_t head_dim = 64;
  int64_t queries = 150;
  int64_t keys = 330;
  bool is_packed = false;
  bool has_bias = false;
  bool learns_tables_alone = false;
  int64_t block_size = 0;  ///< of a layout, unless it is 0

  /// Query, key, value, three tables and a bias.
  [[nodiscard]] Tensors inputs(const Target& target) const {
    const Target tables{target.device, torch::kFloat};
    Tensors all{target.randn({2, 4, queries, head_dim}),
                target.randn({2, 2, keys, head_dim}),
                target.randn({2, 2, keys, head_dim}),
                tables.randn({4, 41}),
                tables.randn({2, keys}),
                tables.randn({}),
                has_bias ? target.randn({queries, keys}) : Tensor()};
    for (size_t n = learns_tables_alone ? 3 : 0; n < all.size(); ++n) {
      if (all[n].defined()) all[n].requires_grad_();
    }
    return all;
  }

  /// Keeps three blocks in five, and others in each head.
  [[nodiscard]] Tensor layout() const {
    const int64_t rows = (queries + block_size - 1) / block_size;
    const int64_t columns = (keys + block_size - 1) / block_size;
    return (torch::arange(4 * rows * columns).square() % 101 % 5 < 3).view({4, rows, columns});
  }

  [[nodiscard]] TensorFunction on(const std::string& backend) const {
    return [this, backend](const Tensors& x) {
      const torch::Device device = x[0].device();
      auto own = AttentionOptions(options).backend(backend).enable_gqa(true);
      own.tensor("table", x[3]).tensor("rows", x[4]).tensor("gain", x[5]);
      own.tensor("counts", torch::tensor({70, -7}).to(device)).tensor("flags", torch::arange(200, device) % 3 > 0);
      if (block_size > 0) {
        const auto sparse = BlockSparseAttentionFuncOptions().shared(own.shared());
        return Tensors{block_sparse_attention(x[0], x[1], x[2], layout().to(device), block_size, x[6], sparse)};
      }
      if (!is_packed) return Tensors{attention(x[0], x[1], x[2], x[6], own)};
      const auto tokens = [&](size_t n) { return x[n].transpose(1, 2).flatten(0, 1); };
      const auto starts = [&](int64_t length) {
        return torch::tensor({0L, 3L, 3L, length - 9, 2 * length}).to(device);
      };
      return Tensors{
          packed_attention(tokens(0), tokens(1), tokens(2), starts(queries), starts(keys), queries + 9, keys + 9, own)};
    };
  }

  /// The error's norm may be one unit in the last place of 16 bits, or 64 of float32. A gradient whose terms cancel is
  /// measured by the largest one.
  void check(const Target& target) const {
    SCOPED_TRACE(options.score().value_or("") + "; " + options.keep().value_or(""));
    const Tensors given = inputs(target);
    const Evaluation actual = evaluate(on(target.backend), given);
    const Evaluation exact = evaluate(on("reference"), in_float64(given));
    const double allowed = std::exp2(target.type == torch::kFloat ? -17 : (target.type == torch::kHalf ? -10 : -7));
    const auto norm = [](const Tensor& values) { return values.norm().item<double>(); };
    EXPECT_LE(norm(actual.outputs[0] - exact.outputs[0]), allowed * norm(exact.outputs[0]));
    double largest = 0;
    for (const Tensor& gradient : exact.gradients) largest = std::max(largest, norm(gradient));
    for (size_t n = 0; n < exact.gradients.size(); ++n) {
      EXPECT_LE(norm(actual.gradients[n] - exact.gradients[n]), allowed * largest) << "gradient " << n;
    }
  }
};

AttentionOptions scoring(const char* text) { return AttentionOptions().score(text); }
AttentionOptions keeping(const char* text) { return AttentionOptions().keep(text); }

class ExpressionKernels : public OnTarget {};

INSTANTIATE_TEST_SUITE_P(Every, ExpressionKernels, ::testing::ValuesIn(every_mainloop()), target_name);

TEST_P(ExpressionKernels, ApplyASlopeBesideTheSoftCap) {
  ExpressionCase{scoring("2 * tanh(s / 2) + sigmoid(s)").softcap(3).is_causal(true), 128}.check(GetParam());
}

TEST_P(ExpressionKernels, SumATableAlongDiagonals) {
  ExpressionCase{scoring("s + table[h, clamp(j - i, -20, 20) + 20] * table[h, (i - j) % 41]").bottom_right(true)}.check(
      GetParam());
}

TEST_P(ExpressionKernels, SumTablesAlongRowsAndColumns) {
  ExpressionCase{scoring("s * rows[b, i] + rows[1 - b, j] * gain").softcap(3), 128}.check(GetParam());
}

TEST_P(ExpressionKernels, SumAGatherOnceWhereWarpsShareScores) {
  ExpressionCase{scoring("s + table[h, i // 8 + j % 7] + rows[b, j]"), 256}.check(GetParam());
}

TEST_P(ExpressionKernels, SumTablesWhenNothingElseNeedsAGradient) {
  ExpressionCase{.options = scoring("s * gain + rows[b, j]"), .learns_tables_alone = true}.check(GetParam());
}

TEST_P(ExpressionKernels, RoundAsATenDoesWhereAnIndexJumps) {
  ExpressionCase{scoring("s + table[h, floor(log(abs(j - i) + 1) * 5) + floor((i + j) / 3) % 3]")}.check(GetParam());
}

TEST_P(ExpressionKernels, TakeExactPowersWhereAnIndexJumps) {
  ExpressionCase{
      scoring("s + table[h, floor(abs(i - j) ** 0.5) + floor((j % 50) ** 1.5) % 7 + floor((-3) ** (i % 15)) % 11]")}
      .check(GetParam());
}

TEST_P(ExpressionKernels, SumATableWhoseIndexReadsTheScore) {
  // The square keeps the slope continuous where the index jumps, so it does not matter which way a score near 0 rounds.
  ExpressionCase{scoring("s * s * table[h, s > 0] / 8")}.check(GetParam());
}

TEST_P(ExpressionKernels, SkipTilesThatNoRowKeeps) {
  for (const int64_t keys : {200, 700}) {  // On Hopper, a block owns dQ in the first.
    ExpressionCase{keeping("abs(i - j) < 40 * h and i < 250 or j < counts[b]"), 64, 384, keys}.check(GetParam());
  }
}

TEST_P(ExpressionKernels, KeepByEachPackedSequencesOwnLengths) {
  ExpressionCase{.options = keeping("j >= key_length - 1 - i % 100").is_causal(true).bottom_right(true),
                 .is_packed = true}
      .check(GetParam());
}

TEST_P(ExpressionKernels, ShareAKeepsPrepassUntilItsTensorsChange) {
  const Target& target = GetParam();
  const Tensor x = target.randn({2, 2, 300, 64});
  const Tensor prefix = torch::tensor({10, 100}).to(target.device);
  const KeepCache cache;
  const auto agrees = [&](const Tensor& tokens) {
    auto options = keeping("j < prefix[b]").tensor("prefix", prefix).backend(target.backend);
    const Tensor alone = attention(tokens, tokens, tokens, {}, options);
    return alone.equal(attention(tokens, tokens, tokens, {}, options.keep_cache(cache)));
  };
  EXPECT_TRUE(agrees(x));
  // The change below is not recorded, so the cached summary still hides what it did.
  prefix.variable_data().fill_(300);
  EXPECT_FALSE(agrees(x));
  prefix.fill_(200);
  EXPECT_TRUE(agrees(x));
  EXPECT_EQ(cache.size(), 1);
  EXPECT_TRUE(agrees(x.slice(2, 50)));
  EXPECT_EQ(cache.size(), 2);
  EXPECT_TRUE(agrees(x.slice(2, 0, 0)));
}

TEST_P(ExpressionKernels, GiveABiasItsGradient) {
  ExpressionCase{.options = scoring("s * gain").keep("j < 2 * i").dropout_p(0.2), .has_bias = true}.check(GetParam());
}

TEST_P(ExpressionKernels, LearnAGateForEachBlockOfALayout) {
  ExpressionCase{
      .options = scoring("s + log(sigmoid(table[h, i // 64 * 6 + j // 64]))"), .head_dim = 128, .block_size = 64}
      .check(GetParam());
}

TEST_P(ExpressionKernels, LearnAFactorAndAGateForEachBlockOfALayout) {
  const auto options =
      scoring("s * table[h, j // 16] + rows[b, i // 32] + j / key_length").is_causal(true).dropout_p(0.2);
  ExpressionCase{.options = options, .head_dim = 128, .block_size = 16}.check(GetParam());
}

TEST_P(ExpressionKernels, LearnAGateOfALayoutWhoseQueriesAreShifted) {
  for (const int64_t keys : {330, 342}) {  // Only the second shift is a multiple of 16.
    ExpressionCase{
        .options = scoring("s * table[h, (i // 32 + 3 * (j // 16)) % 41]").bottom_right(true).is_causal(true),
        .keys = keys,
        .block_size = 32}
        .check(GetParam());
  }
}

TEST_P(ExpressionKernels, ApplyTheSoftCapAndAlibiUnderALayout) {
  const auto options = AttentionOptions().softcap(2).alibi_slopes(torch::linspace(0, 0.1, 4).to(GetParam().device));
  ExpressionCase{.options = options, .block_size = 16}.check(GetParam());
}

TEST_P(ExpressionKernels, LeaveNoNanFromWhatIsHiddenOrPastTheEnd) {
  // Autograd has no answer for these, but it has for the same with absolute values.
  const Tensors inputs = ExpressionCase().inputs(GetParam());
  for (const bool learns_gain : {true, false}) {
    for (size_t table = 3; table < 6; ++table) inputs[table].requires_grad_(learns_gain);
    const auto with = [&](const char* score) {
      const Deterministic deterministic;
      return evaluate(ExpressionCase{scoring(score).keep("j <= i")}.on(GetParam().backend), inputs);
    };
    expect_identical(with("s * gain * sqrt(i - j) / sqrt(query_length - i)"),
                     with("s * gain * sqrt(abs(i - j)) / sqrt(abs(query_length - i) + (i == query_length))"));
  }
}

TEST_P(ExpressionKernels, RepeatEveryBitUnderTheDeterministicFlag) {
  const Deterministic deterministic;
  const ExpressionCase call{scoring("s * gain + table[h, j - i] + rows[b, i * j % 300]").keep("flags[j]")};
  call.check(GetParam());
  const Tensors inputs = call.inputs(GetParam());
  expect_identical(evaluate(call.on(GetParam().backend), inputs), evaluate(call.on(GetParam().backend), inputs));
}

TEST_P(ExpressionKernels, ReadNothingOutsideATable) {
  const ExpressionCase call{
      scoring("s + table[i * i * i * i * i * i, abs(j * 1073741824)] + rows[i // (j - j), floor(0 / 0)]")};
  EXPECT_TRUE(
      evaluate(call.on(GetParam().backend), call.inputs(GetParam())).gradients[3].isfinite().all().item<bool>());
}

TEST_P(ExpressionKernels, LearnAModulesTable) {
  const Target& target = GetParam();
  const auto table_gradient = [&](const std::string& backend) {
    torch::manual_seed(0);
    auto options = FusedAttentionOptions(128, 2).causal(true).dropout(0).backend(backend);
    FusedAttention module(options.score("s + table[h, i - j]").tensors({{"table", {2, 32}}}));
    module->to(target.device, target.type);
    module->forward(target.randn({2, 200, 128})).square().sum().backward();
    return module->named_parameters()["tensor_table"].grad().to(torch::kDouble);
  };
  const Tensor expected = table_gradient("chunked");
  EXPECT_LE((table_gradient(target.backend) - expected).norm().item<double>(), expected.norm().item<double>() / 32);
}

TEST_P(ExpressionKernels, LeaveToChunkedWhatTheyCannotTake) {
  const Tensor x = GetParam().randn({1, 1, 4, 64});
  const auto reason = [&](const Tensor& input, AttentionOptions options) {
    return c10::str(explain(input, input, input, {}, options.backend(GetParam().backend + ",chunked")));
  };
  std::string sum = "s";
  for (int n = 0; n < 70; ++n) sum += c10::str(" + ", n);
  EXPECT_NE(reason(x, scoring(sum.c_str())).find("distinct terms"), std::string::npos);
  const Tensor many_axes = x.new_zeros(std::vector<int64_t>(32, 1));
  EXPECT_NE(reason(x, keeping("True").tensor("t", many_axes)).find("tensors and axes"), std::string::npos);
  EXPECT_NE(reason(x.repeat({1, 1, 1, 5}), keeping("True")).find("no layout or expressions"), std::string::npos);
}

class RandomExpressionKernels : public OnTarget {
 protected:
  static void check(unsigned seed, int64_t block_size = 0) {
    const Target& target = GetParam();
    RandomExpressions random(seed + (100 * target.backend.size()) + static_cast<unsigned>(target.type));
    ExpressionCase call{.head_dim = std::array{40, 80, 160}.at(random.below(3)),
                        .is_packed = seed % 3 == 0,
                        .has_bias = seed % 3 == 1,
                        .block_size = block_size};
    call.options.is_causal(random.below(3) == 0).bottom_right(random.below(2) == 0).dropout_p(0.3 * random.below(2));
    call.options.softcap(2 * random.below(2)).window_left((100 * random.below(3)) - 1).score("s + " + random.real(2));
    if (seed % 2 == 0) call.options.keep(random.condition(1));
    if (seed % 3 == 2) call.options.key_lengths(torch::tensor({300, 70}).to(target.device));
    call.check(target);
  }
};

INSTANTIATE_TEST_SUITE_P(Every, RandomExpressionKernels, ::testing::ValuesIn(every_mainloop()), target_name);

TEST_P(RandomExpressionKernels, AgreeWithAutogradOnPackedSequences) {
  for (const unsigned seed : {0, 3}) check(seed);
}
TEST_P(RandomExpressionKernels, AgreeWithAutogradBesideABias) {
  for (const unsigned seed : {1, 4}) check(seed);
}
TEST_P(RandomExpressionKernels, AgreeWithAutogradBesideKeyLengths) {
  for (const unsigned seed : {2, 5}) check(seed);
}
TEST_P(RandomExpressionKernels, AgreeWithAutogradUnderALayoutOfSmallBlocks) {
  check(/*seed=*/7, /*block_size=*/16);
  check(/*seed=*/8, /*block_size=*/32);
}
TEST_P(RandomExpressionKernels, AgreeWithAutogradUnderALayoutOfLargeBlocks) {
  check(/*seed=*/10, /*block_size=*/64);
  check(/*seed=*/11, /*block_size=*/128);
}

}  // namespace
}  // namespace heddle::testing
