// Ring attention against the unsplit call.

#include <heddle/backends/attention/ring/blocks.h>
#include <heddle/tests/support/ranks.h>

#include <random>

namespace heddle::testing {
namespace {

struct RingCase {
  Tensors inputs;  ///< the query, the key, the value and any sinks
  AttentionOptions options;
  std::vector<int64_t> lengths;
  Tensor incoming;
  Evaluation expected;

  RingCase(const Target& target, int ranks, unsigned seed) {
    std::mt19937 random(seed);
    const auto below = [&](int64_t bound) { return static_cast<int64_t>(random() % bound); };
    const int64_t run = seed % 3 == 0 ? 16 * (1 + below(4)) : 1 + below(target.device == torch::kCUDA ? 300 : 40);
    const int64_t length = 2 * run * ranks;
    for (int64_t left = seed % 2 == 0 ? 0 : length - below(3); left > 0; left -= lengths.back()) {
      lengths.push_back(std::min(left, below(below(2) == 0 ? length + 1 : 9)));
    }
    const int64_t batch = lengths.empty() ? 2 : 1;
    const int64_t key_heads = below(2) == 0 ? 1 : 3;
    const int64_t head_dim = std::array{16, 20, 64, 128}.at(below(target.device == torch::kCUDA ? 4 : 2));
    inputs = {target.randn({batch, 3, length, head_dim}), target.randn({batch, key_heads, length, head_dim}),
              target.randn({batch, key_heads, length, 24})};
    if (below(4) == 0) inputs.push_back(target.randn({3}));
    for (const Tensor& input : inputs) input.requires_grad_();
    options.enable_gqa(true).backend(target.backend).is_causal(below(4) > 0).dropout_p(below(2) == 0 ? 0.3 : 0);
    if (below(3) == 0) options.window_left(below(length));
    if (below(5) == 0) options.window_right(below(length));
    if (below(5) == 0) options.softcap(2);
    if (below(5) == 0) options.alibi_slopes(torch::rand({3}, target.device) / 16);
    if (below(3) == 0 && lengths.empty()) options.key_lengths(torch::tensor({below(length), length}).to(target.device));
    incoming = target.randn({batch, 3, length, 24});
    expected = evaluate(std::bind_front(&RingCase::unsplit, this), inputs, {incoming});
  }

  [[nodiscard]] AttentionOptions options_with(const Tensors& in) const {
    return AttentionOptions(options).sinks(in.size() > 3 ? in[3] : Tensor());
  }

  [[nodiscard]] Tensors unsplit(const Tensors& in) const {
    if (lengths.empty()) return {attention(in[0], in[1], in[2], {}, options_with(in))};
    const BatchLayout batch = BatchLayout::packed(lengths, in[0].device());
    const auto tokens = [&](size_t i) { return in[i][0].transpose(0, 1); };
    return {packed_attention(tokens(0), tokens(1), tokens(2), batch.cu_seqlens, batch.cu_seqlens, batch.max_seqlen,
                             batch.max_seqlen, options_with(in))
                .transpose(0, 1)
                .unsqueeze(0)};
  }
};

class RingRanks : public OnTarget {
 protected:
  static void check(const Ranks& ranks, const RingCase& call) {
    const SequenceSplit split = ring_over(ranks);
    Tensors leaves;
    for (const Tensor& input : call.inputs)
      leaves.push_back((input.dim() == 4 ? split.own(input, 2) : input).detach().requires_grad_());
    if (ranks.rank() == 0) torch::manual_seed(1);  // as `evaluate` does
    const Tensor output =
        ring_attention(ranks, leaves[0], leaves[1], leaves[2], call.options_with(leaves), call.lengths);
    output.backward(split.own(call.incoming, 2));

    const double tolerance = GetParam().type == torch::kDouble ? 1e-11 : GetParam().type == torch::kFloat ? 1e-4 : 0.03;
    const auto expect_close = [&](const Tensor& actual, const Tensor& whole, size_t which) {
      const Tensor wanted = whole.dim() == 4 ? split.own(whole, 2) : whole;
      EXPECT_LE((actual - wanted).abs().max().item<double>(), tolerance * (whole.abs().max().item<double>() + 1))
          << which;
    };
    expect_close(output, call.expected.outputs[0], leaves.size());
    for (size_t i = 0; i < leaves.size(); ++i)
      expect_close(i < 3 ? leaves[i].grad() : ranks.sum(leaves[i].grad()), call.expected.gradients[i], i);
  }
};

INSTANTIATE_TEST_SUITE_P(Every, RingRanks,
                         ::testing::Values(Target{torch::kCPU, torch::kDouble, "chunked"},
                                           Target{torch::kCPU, torch::kFloat, "tiled"},
                                           Target{torch::kCUDA, torch::kBFloat16, "flash"},
                                           Target{torch::kCUDA, torch::kFloat, "flash"}),
                         target_name);

TEST_P(RingRanks, EqualTheUnsplitCallWithItsDropout) {
  for (const int size : GetParam().device == torch::kCPU ? std::vector{1, 2, 3, 4} : std::vector{2}) {
    std::vector<RingCase> calls;
    calls.reserve(40);
    for (unsigned seed = 0; seed < 40; ++seed) calls.emplace_back(GetParam(), size, seed + (100 * size));
    on_ranks(GetParam(), size, [&](const Ranks& ranks) {
      for (size_t number = 0; number < calls.size(); ++number) {
        SCOPED_TRACE(c10::str("case ", number, " on rank ", ranks.rank(), " of ", size));
        check(ranks, calls[number]);
      }
    });
  }
}

TEST(RingBlocks, GiveEachRankTheSameCausalWorkInOneCallATurn) {
  const AttentionSettings causal{.band = {.right = 0}};
  for (int pair = 0; pair < 25; ++pair) {
    const auto blocks = backends::ring::blocks_of({5, 100}, causal, pair / 5, pair % 5);
    if (pair / 5 == pair % 5) continue;
    ASSERT_EQ(blocks.size(), 1);
    EXPECT_EQ(blocks[0].queries.size() * blocks[0].keys.size(), 2 * 100 * 100);
  }
}

TEST(RingErrors, NameTheCause) {
  const Tensor even = torch::zeros({1, 2, 4, 8});
  const Tensor odd = even.slice(2, 1);
  EXPECT_FAILS("the same even number of rows", ring_attention({}, odd, odd, odd));
  EXPECT_FAILS("more than the ranks' 4 tokens", ring_attention({}, even, even, even, {}, {3, 2}));
  EXPECT_FAILS("a backward pass of its own",
               ring_attention({}, even, even, even, AttentionOptions().backend("reference")));
}

}  // namespace
}  // namespace heddle::testing
