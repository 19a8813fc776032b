// "Moving existing code" in docs/installing.md: its code, and the rows of its table.

#include <heddle/tests/support/targets.h>

namespace heddle::testing {
namespace {

class Migration : public ::testing::Test {
 protected:
  void SetUp() override { torch::manual_seed(0); }

  static void expect_same(const Tensor& ours, const Tensor& theirs) {
    ASSERT_EQ(ours.sizes(), theirs.sizes());
    EXPECT_LE((ours - theirs).abs().max().item<double>(), 1e-5 * theirs.abs().max().item<double>());
  }

  /// On [..., S, D].
  static Tensor formula(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& addend = {},
                        std::optional<double> scale = {}) {
    const Tensor scores = query.matmul(key.mT()) * scale.value_or(1 / std::sqrt(query.size(-1)));
    return (addend.defined() ? scores + addend : scores).softmax(-1).matmul(value);
  }

  static Tensor addend_of(const Tensor& visible) { return visible.to(torch::kFloat).log(); }
  static Tensor split(const Tensor& merged, int64_t heads) { return merged.unflatten(2, {heads, -1}).transpose(1, 2); }
  static Tensor merge(const Tensor& heads) { return heads.transpose(1, 2).flatten(2); }
};

TEST_F(Migration, FromSdpa) {
  const Tensor query = torch::randn({2, 4, 9, 8});
  const Tensor key = torch::randn({2, 2, 11, 8});
  const Tensor value = torch::randn({2, 2, 11, 8});
  const double dropout_p = 0;
  const double scale = 0.3;
  const bool enable_gqa = true;
  for (const std::optional<Tensor>& mask :
       {std::optional<Tensor>(), {torch::randn({9, 11})}, {torch::rand({9, 11}) < 0.8}}) {
    const bool is_causal = !mask;
#include <snippets/sdpa.inc>
    expect_same(output,
                at::scaled_dot_product_attention(query, key, value, mask, dropout_p, is_causal, scale, enable_gqa));
  }

  const Tensor lowest = torch::full({9, 11}, std::numeric_limits<float>::lowest());
  EXPECT_FALSE(attention(key.slice(2, 2), key, value, lowest).any().item<bool>());
  expect_same(at::scaled_dot_product_attention(key.slice(2, 2), key, value, lowest).select(2, 0), value.mean(2));
}

TEST_F(Migration, FromLibTorchsModules) {
  torch::nn::TransformerEncoder theirs(torch::nn::TransformerEncoderLayer(64, 4), 6);
  std::stringstream file;
  torch::save(theirs, file);
  const Tensor source = torch::randn({7, 2, 64});
  const Tensor source_mask = torch::nn::TransformerImpl::generate_square_subsequent_mask(7);
  const Tensor key_padding_mask = torch::ones({2, 7}, torch::kBool).triu(4);

#include <snippets/libtorch_s_modules.inc>

  EXPECT_EQ(output.sizes(), source.sizes());
  theirs->eval();
  encoder->eval();
  expect_same(encoder(source, source_mask, key_padding_mask), theirs(source, source_mask, key_padding_mask));

  const TransformerDecoder decoder(TransformerDecoderLayer(64, 4), 1);
  torch::nn::Transformer whole(torch::nn::TransformerOptions(64, 4)
                                   .custom_encoder(torch::nn::AnyModule(encoder))
                                   .custom_decoder(torch::nn::AnyModule(decoder)));
  EXPECT_EQ(whole(source, source.slice(0, 2)).sizes(), source.slice(0, 2).sizes());
}

TEST_F(Migration, FromXformers) {
  const Tensor query = torch::randn({1, 7, 2, 8});
  const Tensor key = torch::randn({1, 10, 2, 8});
  const Tensor value = torch::randn({1, 10, 2, 8});
  const double p = 0;
  const double scale = 0.2;
  const auto theirs = [&](const Tensor& attn_bias) {
    return formula(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), attn_bias, scale).transpose(1, 2);
  };
  const auto ours = [&](AttentionOptions options, const std::optional<Tensor>& bias = {}) {
#include <snippets/xformers.inc>
    return output.alias();
  };
  const Tensor all = torch::ones({7, 10});
  const Tensor tensor = torch::randn({1, 2, 7, 10});
  constexpr int64_t kShift = 10 - 7;
  const auto causal = [] { return AttentionOptions().is_causal(true); };
  expect_same(ours({}, tensor), theirs(tensor));
  expect_same(ours(causal()), theirs(all.tril().log()));
  expect_same(ours(causal(), tensor), theirs(all.tril().log() + tensor));
  expect_same(ours(causal().bottom_right(true)), theirs(all.tril(kShift).log()));
  expect_same(ours(causal().bottom_right(true).window_left(3 - 1)), theirs(all.tril(kShift).triu(kShift - 2).log()));
  expect_same(ours(AttentionOptions().bottom_right(true).window_left(1).window_right(2)),
              theirs(all.tril(kShift + 2).triu(kShift - 1).log()));

  for (const bool is_causal : {false, true}) {
    const auto block = [&](int64_t rows, int64_t columns) {
      return torch::ones({rows, columns}).tril(is_causal ? 0 : columns);
    };
    const Tensor packed =
        packed_attention(query[0], key[0], value[0], torch::tensor({0, 3, 7}, torch::kInt),
                         torch::tensor({0, 6, 10}, torch::kInt), 4, 6, causal().is_causal(is_causal).scale(scale));
    expect_same(packed, theirs(torch::block_diag({block(3, 6), block(4, 4)}).log())[0]);
  }
}

TEST_F(Migration, FromAscend) {
  constexpr int64_t kWidth = 128;
  const Tensor hidden_states = torch::randn({2 * int64_t{5}, kWidth});
  const Tensor attention_mask = torch::ones({2, 1, 5, 5}).triu(2) * -10000;
  const Tensors kernels = (torch::randn({3, kWidth, kWidth}) / 30).unbind();
  const Tensors vectors = (torch::randn({5, kWidth}) / 3).unbind();
  const auto& [query_kernel, key_kernel, value_kernel] = std::tie(kernels[0], kernels[1], kernels[2]);
  const auto& [query_bias, key_bias, value_bias] = std::tie(vectors[0], vectors[1], vectors[2]);
  const auto& [gamma, beta] = std::tie(vectors[3], vectors[4]);
  const double scale = 1;
  const double keep_prob = 1;

#include <snippets/ascend.inc>

  const auto theirs = [&](const Tensor& states) {
    const auto layer = [&](int n) { return split((states.mm(kernels[n]) + vectors[n]).view({2, 5, kWidth}), 2); };
    return merge(formula(layer(0), layer(1), layer(2), attention_mask, scale)).flatten(0, 1);
  };
  expect_same(context, theirs(hidden_states));
  expect_same(normed, torch::layer_norm(hidden_states, {kWidth}, gamma, beta));
  expect_same(context_of_normed, theirs(normed));

  FusedAttention module(FusedAttentionOptions(kWidth, heads).scale(1).keep_prob(0.9));
  const TensorMap checkpoint{{"q.weight", query_kernel}, {"k.weight", key_kernel}, {"v.weight", value_kernel},
                             {"q.bias", query_bias},     {"k.bias", key_bias},     {"v.bias", value_bias}};
  load_weights(*module, checkpoint, {{"qkv", {"q", "k", "v"}, Orientation::kInOut}});
  module->eval();
  expect_same(module(hidden_states, attention_mask), context);
  EXPECT_FAILS("keep_prob", FusedAttentionOptions().keep_prob(0));
}

TEST_F(Migration, FromStableDiffusion) {
  const int64_t heads = 2;
  const Tensor query = torch::randn({2, 12, 16});
  const Tensor key = torch::randn({2, 6, 16});
  const Tensor value = torch::randn({2, 6, 16});
  const Tensor mask = torch::ones({2, 6}, torch::kBool).tril(3);
  const Tensor key_major_mask = torch::randn({2, 6, 1, 12});
  const auto in_each = [&](const auto& form) { return std::array{form(query), form(key), form(value)}; };
  const auto [folded_query, folded_key, folded_value] =
      in_each([&](const Tensor& x) { return split(x, heads).flatten(0, 1); });
  const auto [query_map, key_map, value_map] = in_each([](const Tensor& x) { return x.mT().unflatten(2, {3, -1}); });
  const auto [query_row, key_row, value_row] = in_each([](const Tensor& x) { return x.mT().unsqueeze(2); });

#include <snippets/stable_diffusion.inc>

  const auto theirs = [&](const Tensor& addend) {
    return formula(split(query, heads), split(key, heads), split(value, heads), addend);
  };
  expect_same(merged, merge(theirs(addend_of(mask).view({2, 1, 1, 6}))));
  expect_same(folded, theirs({}).flatten(0, 1));
  expect_same(image, formula(query, key, value).mT().reshape_as(query_map));
  expect_same(rows, merge(theirs(key_major_mask.squeeze(2).mT().unsqueeze(1))).mT().unsqueeze(2));
}

}  // namespace
}  // namespace heddle::testing
