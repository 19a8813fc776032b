#include <heddle/tests/support/targets.h>

namespace heddle::testing {
namespace {

class Cache : public OnTarget {
 protected:
  static FusedAttention make(const std::string& keys) {
    FusedAttention module(options_from_yaml<FusedAttentionOptions>(
        yaml::parse("{embed_dim: 64, num_heads: 4, num_kv_heads: 2, output_projection: true, " + keys + "}")));
    module->to(GetParam().device, GetParam().type);
    return module;
  }

  static void expect_near(const Tensor& actual, const Tensor& expected) {
    EXPECT_LT((actual - expected).abs().max().item<double>(), GetParam().type == torch::kFloat ? 1e-5 : 2e-2);
  }

  torch::NoGradGuard no_grad_;
};

INSTANTIATE_TEST_SUITE_P(Every, Cache,
                         ::testing::Values(Target{torch::kCPU, torch::kFloat}, Target{torch::kCUDA, torch::kBFloat16}),
                         target_name);

TEST_P(Cache, DecodesRaggedSequencesAsOneCallOnEachDoes) {
  for (const char* keys : {"rotary: {}, qk_norm: rms, window_left: 20", "alibi: true, sinks: true, softcap: 2",
                           "sparse: {pattern: {type: strided}}"}) {
    SCOPED_TRACE(keys);
    FusedAttention module = make(c10::str("causal: true, ", keys));
    const Tensor text = GetParam().randn({2, 160, 64});
    const Tensor whole = module(text);
    KvCache cache(2, 160, GetParam().device);
    const Tensor prompts = module->forward(text.slice(1, 0, 150), {}, {}, cache.extend(150, {7, 150}));
    expect_near(prompts[0].slice(0, 0, 7), whole[0].slice(0, 0, 7));
    expect_near(prompts[1], whole[1].slice(0, 0, 150));
    for (const int64_t count : {1, 3, 1}) {
      const auto next = [&, lengths = cache.lengths()](const Tensor& all) {
        return torch::stack({all[0].narrow(0, lengths[0], count), all[1].narrow(0, lengths[1], count)});
      };
      expect_near(module->forward(next(text), {}, {}, cache.extend(count)), next(whole));
    }
    cache.truncate({3, 3});
    expect_near(module->forward(text.slice(1, 3, 4), {}, {}, cache.extend(1)), whole.slice(1, 3, 4));
  }
}

TEST_P(Cache, DecodesFromAGraphAtPositionsOnTheDevice) {
  FusedAttention module = make("causal: true, rotary: {}, lora: {rank: 8}");
  for (const Tensor& parameter : module->parameters()) parameter.normal_(0, 0.1);
  const Tensor text = GetParam().randn({2, 12, 64});
  const Tensor whole = module(text);
  KvCache cache(2, 12, GetParam().device);
  const FixedWeightsGuard fixed(*module);
  module->forward(text.slice(1, 0, 7), {}, {}, cache.extend(7, {2, 7}));
  const Tensor positions = torch::tensor({{1}, {6}}).to(GetParam().device);
  const auto latest_of = [&](const Tensor& all) { return all.take_along_dim(positions.unsqueeze(2), 1); };
  const Tensor output = latest_of(text);
  int runs_on_host = 0;
  CapturedCall step(GetParam().device, [&] {
    ++runs_on_host;
    positions.add_(1);
    output.copy_(module->forward(latest_of(text), {}, {}, cache.extend_at(positions)));
  });
  for (int i = 0; i < 5; ++i) {
    step();
    expect_near(output, latest_of(whole));
  }
  EXPECT_EQ(positions[1].item<int64_t>(), 11);
  EXPECT_EQ(runs_on_host, GetParam().device == torch::kCUDA ? 2 : 5);
  EXPECT_THROW(cache.extend(1), c10::ValueError);
}

TEST_P(Cache, ProjectsAMemoryOnce) {
  FusedAttention module = make("memory_dim: 24");
  const Tensor text = GetParam().randn({2, 2, 64});
  const Tensor memory = GetParam().randn({2, 30, 24});
  const Tensor whole = module(text, Tensor(), memory);
  KvCache cache(2, 2, GetParam().device);
  expect_near(module->forward(text.slice(1, 0, 1), {}, memory, cache.extend(1)), whole.slice(1, 0, 1));
  expect_near(module->forward(text.slice(1, 1), {}, memory * NAN, cache.extend(1)), whole.slice(1, 1));
}

TEST(CacheErrors, NameTheCause) {
  FusedAttention causal(FusedAttentionOptions(8, 2).causal(true));
  FusedAttention other(FusedAttentionOptions(8, 2));
  const Tensor x = torch::ones({2, 3, 8});
  KvCache cache(2, 7);
  const BatchLayout first = cache.extend(3, {3, 2});
  EXPECT_FAILS("KvCache: it has no gradient", causal->forward(x, {}, {}, first));
  const torch::NoGradGuard no_grad;
  EXPECT_FAILS("it was extended by [B, S] = [2, 3], but the input has [2, 1]",
               causal->forward(x.slice(1, 2), {}, {}, first));
  EXPECT_FAILS("only a causal module hides the padding", other->forward(x, {}, {}, first));
  causal->forward(x, {}, {}, first);
  EXPECT_FAILS("each of its layouts once, in their order", causal->forward(x, {}, {}, first));
  EXPECT_FAILS("each of its layouts once, in their order", other->forward(x, {}, {}, cache.extend(3)));
  EXPECT_FAILS("its capacity is 7 tokens, which 2 more after 6 would exceed", cache.extend(2));
  EXPECT_FAILS("it cannot truncate the lengths [6, 5] to [6, 6]", cache.truncate({6, 6}));
}

}  // namespace
}  // namespace heddle::testing
