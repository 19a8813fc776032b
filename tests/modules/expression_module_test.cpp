// The fused modules with `score` and `keep`.

#include <heddle/tests/support/targets.h>

namespace heddle::testing {
namespace {

class ExpressionModule : public OnTarget {
 protected:
  static FusedAttention relative() {
    FusedAttention module(options_from_yaml<FusedAttentionOptions>(yaml::parse(R"(
      embed_dim: 16
      num_heads: 2
      causal: true
      score: s + table[h, i - j]
      keep: j >= first[b]
      tensors: {table: [2, 4]})")));
    module->to(GetParam().device, GetParam().type);
    module->tensors.at("table").detach().normal_();
    return module;
  }

  static BatchLayout with_first(BatchLayout batch) {
    batch.tensors["first"] = torch::tensor({0, 1}).to(GetParam().device);
    return batch;
  }
};

INSTANTIATE_TEST_SUITE_P(Every, ExpressionModule,
                         ::testing::Values(Target{torch::kCPU, torch::kFloat}, Target{torch::kCUDA, torch::kFloat}),
                         target_name);

TEST_P(ExpressionModule, EqualsALearnedMaskInItsOutputAndItsTablesGradient) {
  FusedAttention module(std::dynamic_pointer_cast<FusedAttentionImpl>(relative()->clone()));
  const Tensor table = module->named_parameters()["tensor_table"];
  const Tensor x = GetParam().randn({2, 9, 16});
  const Tensor positions = torch::arange(9, torch::device(GetParam().device));
  const Tensor bias = table.index({torch::indexing::Slice(), (positions.unsqueeze(1) - positions).clamp(0, 3)});
  const Tensor mask = torch::where(positions >= positions.slice(0, 0, 2).view({2, 1, 1, 1}), bias, -INFINITY);
  const Tensor expected =
      fused_attention(x, module->qkv->weight, module->qkv->bias, 2, mask, FusedAttentionFuncOptions().is_causal(true));
  const Tensor actual = module->forward(x, {}, {}, with_first({}));
  EXPECT_TRUE(actual.allclose(expected, 1e-4, 1e-5));
  EXPECT_TRUE(torch::autograd::grad({actual.sum()}, {table})[0].allclose(
      torch::autograd::grad({expected.sum()}, {table})[0], 1e-4, 1e-5));
}

TEST_P(ExpressionModule, GivesTheSameWhenPackedAndFromACache) {
  FusedAttention module = relative();
  const torch::NoGradGuard no_grad;
  const Tensor x = GetParam().randn({2, 9, 16});
  const Tensor expected = module->forward(x, {}, {}, with_first({}));
  EXPECT_TRUE(module->forward(x, {}, {}, with_first(BatchLayout::packed({9, 9}, GetParam().device)))
                  .allclose(expected, 1e-4, 1e-5));
  KvCache cache(2, 20, x.device());
  Tensors steps;
  for (const Tensor& part : x.split_with_sizes({5, 1, 3}, 1)) {
    steps.push_back(module->forward(part, {}, {}, with_first(cache.extend(part.size(1)))));
  }
  EXPECT_TRUE(torch::cat(steps, 1).allclose(expected, 1e-4, 1e-5));
}

TEST(ExpressionKeys, AreCheckedAsTheyAreRead) {
  const auto read = [](const std::string& line) {
    return make_module(yaml::parse("type: FusedAttention\nembed_dim: 8\nnum_heads: 2\n" + line, "a.yaml"));
  };
  EXPECT_FAILS(R"(a.yaml:4: keep: "j <= (i", at character 8: expected ')')", read("keep: j <= (i"));
  EXPECT_FAILS("a.yaml:4: tensors.i: must be a word that expressions do not have", read("tensors: {i: [2]}"));
  EXPECT_FAILS("tensors.table: expected a list", read("tensors: {table: 5}"));
  EXPECT_FAILS("at most 2^30 entries", read("tensors: {table: [1e6, 1e6, 1e6, 1e6]}"));
  EXPECT_FAILS("must be positive", read("tensors: {table: [2, 0]}"));
  EXPECT_FAILS("tensors: must be a map", read("tensors: [table]"));
}

}  // namespace
}  // namespace heddle::testing
