#include <heddle/tests/support/attention_case.h>

namespace heddle::testing {
namespace {

using Starts = std::vector<int64_t>;

class Packed : public OnTarget {
 protected:
  static Tensors inputs(int64_t queries, int64_t keys, int64_t head_dim) {
    const auto leaf = [](at::IntArrayRef sizes) { return GetParam().randn(sizes).requires_grad_(); };
    return {leaf({queries, 4, head_dim}), leaf({keys, 2, head_dim}), leaf({keys, 2, head_dim}), leaf({4})};
  }

  static TensorFunction packed(const Starts& queries, const Starts& keys, int64_t longest,
                               const AttentionOptions& options) {
    return [=](const Tensors& in) -> Tensors {
      const auto on_device = [](const Starts& starts) { return torch::tensor(starts).to(GetParam().device); };
      return {packed_attention(in[0], in[1], in[2], on_device(queries), on_device(keys), longest, longest,
                               AttentionOptions(options).enable_gqa(true).sinks(in[3]).backend(GetParam().backend))};
    };
  }

  static TensorFunction one_by_one(const Starts& queries, const Starts& keys, int64_t longest,
                                   const AttentionOptions& options) {
    return [=](const Tensors& in) -> Tensors {
      const int64_t count = std::ssize(queries) - 1;
      const Tensor dropout_mask =
          next_dropout_mask({count, 4, longest, longest}, options.dropout_p(), GetParam().device);
      const Tensor output = in[0] * 0;
      for (int64_t n = 0; n < count; ++n) {
        const auto rows = [&](const Tensor& tokens, const Starts& starts) {
          return tokens.slice(0, starts[n], starts[n + 1]).transpose(0, 1).unsqueeze(0);
        };
        const Tensor key = rows(in[1], keys);
        const Tensor own_dropout_mask =
            dropout_mask.narrow(0, n, 1).slice(2, 0, rows(in[0], queries).size(2)).slice(3, 0, key.size(2));
        rows(output, queries)
            .copy_(attention_formula(rows(in[0], queries), key, rows(in[2], keys), {},
                                     AttentionOptions(options).sinks(in[3]), own_dropout_mask)[0]);
      }
      return {output};
    };
  }

  static void check(const Tensors& in, const Starts& queries, const Starts& keys, int64_t longest,
                    const AttentionOptions& options) {
    expect_accurate(packed(queries, keys, longest, options), one_by_one(queries, keys, longest, options), in);
  }
};

std::vector<Target> packing_backends() {
  std::vector<Target> targets = every_backend();
  std::erase_if(targets,
                [](const Target& target) { return target.backend == "sdpa" || target.backend == "materialized"; });
  return targets;
}

INSTANTIATE_TEST_SUITE_P(Every, Packed, ::testing::ValuesIn(packing_backends()), target_name);

TEST_P(Packed, AttendsWithinEachSequence) {
  const Starts starts{0, 1, 130, 430, 500};
  for (const int64_t head_dim : {40L, 128L, 256L, GetParam().widest_head()}) {
    Tensors in = inputs(500, 500, head_dim);
    in[3].reset();
    check(in, starts, starts, 300, AttentionOptions().is_causal(head_dim != 128));
  }
}

TEST_P(Packed, TakesManySequences) {
  for (const int64_t longest : {50, 270}) {
    // Some are empty, and most are far shorter than the longest.
    Starts starts{0};
    for (int64_t n = 0; n < (GetParam().device == torch::kCUDA ? 160 : 10); ++n) {
      starts.push_back(starts.back() + (n % 9 == 0 ? longest : n % 4 * 15));
    }
    Tensors in = inputs(starts.back(), starts.back(), 32);
    in[3].reset();
    check(in, starts, starts, longest, AttentionOptions().is_causal(longest > 50));
  }
}

TEST_P(Packed, TakesSoManyShortSequencesThatEachBlockOwnsTheirQueryGradient) {
  if (GetParam().backend != "flash") GTEST_SKIP() << kDoesNotApply << "only Hopper's kernels have that path";
  Starts queries{0};
  Starts keys{0};
  for (int64_t n = 0; n < 400; ++n) {
    queries.push_back(queries.back() + (n % 9 == 0 ? 300 : n % 4 * 45));
    keys.push_back(keys.back() + (n % 6 == 0 ? 300 : n % 5 * 45));
  }
  check(inputs(queries.back(), keys.back(), 64), queries, keys, 300,
        AttentionOptions().is_causal(true).bottom_right(true).window_left(150));
}

TEST_P(Packed, TakesEveryOption) {
  const Tensor slopes = torch::rand({4}, GetParam().device) / 8;
  const auto options =
      AttentionOptions().dropout_p(0.2).is_causal(true).bottom_right(true).window_left(150).softcap(4).alibi_slopes(
          slopes);
  check(inputs(400, 450, 64), {0, 100, 110, 400}, {0, 290, 440, 450}, 300, options);
  check(inputs(400, 450, GetParam().widest_head() - 56), {0, 100, 110, 400}, {0, 290, 440, 450}, 300, options);
  check(inputs(200, 260, 64), {0, 170, 200}, {0, 60, 260}, 200, options);
  const Deterministic deterministic;
  check(inputs(400, 450, 64), {0, 100, 110, 400}, {0, 290, 440, 450}, 300, options);
}

TEST_P(Packed, GivesZerosForEmptySequencesAndTokensThatNoneOwns) {
  for (const int64_t longest : {290, 300}) {
    const Starts queries{0, 3, 50, 60, 60, 200};
    const Starts keys{0, 10, 40, 40, 40, 330};
    const Tensors in = inputs(230, 340, 64);
    check(in, queries, keys, longest, {});
    const Evaluation result = evaluate(packed(queries, keys, longest, {}), in);
    for (const Tensor& rows : {result.outputs[0].slice(0, 200), result.outputs[0].slice(0, 50, 60),
                               result.gradients[0].slice(0, 200), result.gradients[1].slice(0, 330)}) {
      EXPECT_EQ(rows.count_nonzero().item<int64_t>(), 0);
    }
  }
  EXPECT_EQ(evaluate(packed({0}, {0}, 8, {}), inputs(5, 5, 8)).outputs[0].count_nonzero().item<int64_t>(), 0);
}

TEST_P(Packed, RefusesBadStartsOnTheCpuAndGivesNanOnAGpu) {
  const Tensors in = inputs(100, 100, 64);
  const auto expect_bad = [&](const char* message, const Starts& queries, const Starts& keys, int64_t longest) {
    const TensorFunction call = packed(queries, keys, longest, {});
    if (GetParam().device == torch::kCPU) {
      EXPECT_FAILS(message, call(in));
    } else {
      EXPECT_TRUE(evaluate(call, in).outputs[0].isnan().all().item<bool>()) << message;
    }
  };
  const Starts good{0, 50, 100};
  expect_bad("cu_seqlens_q must start with 0, before the running sums of the lengths, but starts with 30", {30, 70},
             {0, 70}, 100);
  expect_bad("cu_seqlens_k must start with 0", good, {-(1LL << 40), 30, 100}, 100);
  expect_bad("cu_seqlens_k must not decrease, but goes from 70 to 30", good, {0, 70, 30}, 100);
  expect_bad("cu_seqlens_q ends with 101, but there are only 100 tokens", {0, 30, 101}, good, 100);
  expect_bad("cu_seqlens_q gives sequence 1 a length of 70, but max_seqlen_q is 69", {0, 30, 100}, good, 69);
  expect_bad("cu_seqlens_k gives sequence 0 a length of 70, but max_seqlen_k is 50", good, {0, 70, 100}, 50);
  expect_bad("cu_seqlens_q gives sequence 0 a length of 50, but max_seqlen_q is 0", good, good, 0);
}

}  // namespace
}  // namespace heddle::testing
