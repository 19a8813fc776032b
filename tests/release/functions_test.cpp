#include <heddle/tests/release/released.h>

namespace released {
namespace {

template <typename Options>
void expect_common_options() {
  EXPECT_OPTION(Options, double, dropout_p, 0.0, 0.5);
  EXPECT_OPTION(Options, MaybeNumber, scale, std::nullopt, 0.5);
  EXPECT_OPTION(Options, std::string, backend, "auto", "chunked");
}

template <typename Options>
void expect_score_options() {
  const Tensor tensor = torch::ones(2);
  expect_common_options<Options>();
  EXPECT_OPTION(Options, bool, is_causal, false, true);
  EXPECT_OPTION(Options, bool, bottom_right, false, true);
  EXPECT_OPTION(Options, int64_t, window_left, -1, 3);
  EXPECT_OPTION(Options, int64_t, window_right, -1, 3);
  EXPECT_OPTION(Options, double, softcap, 0.0, 30.0);
  EXPECT_OPTION(Options, Tensor, key_lengths, Tensor(), tensor);
  EXPECT_OPTION(Options, Tensor, alibi_slopes, Tensor(), tensor);
}

TEST(Functions, KeepTheirOptions) {
  const Tensor tensor = torch::ones(2);
  expect_score_options<heddle::AttentionOptions>();
  EXPECT_OPTION(heddle::AttentionOptions, bool, enable_gqa, false, true);
  EXPECT_OPTION(heddle::AttentionOptions, Tensor, sinks, Tensor(), tensor);

  expect_score_options<heddle::FusedAttentionFuncOptions>();
  EXPECT_OPTION(heddle::FusedAttentionFuncOptions, MaybeInteger, num_kv_heads, std::nullopt, 2);
  EXPECT_OPTION(heddle::FusedAttentionFuncOptions, double, eps, 1e-5, 1e-3);
  EXPECT_OPTION(heddle::FusedAttentionFuncOptions, Tensor, memory, Tensor(), tensor);

  expect_common_options<heddle::BlockSparseAttentionFuncOptions>();
  EXPECT_OPTION(heddle::BlockSparseAttentionFuncOptions, bool, is_causal, false, true);
  expect_common_options<heddle::SpatialAttentionFuncOptions>();
  EXPECT_OPTION(heddle::SoftmaxOptions, bool, is_causal, false, true);
  EXPECT_OPTION(heddle::SoftmaxOptions, double, scale, 1.0, 0.5);
}

/// Each function is called with its fewest arguments, with `{}` for those that have defaults, and with all.
class Calls : public ::testing::Test {
 protected:
  static Tensor merged(const Tensor& heads) { return heads.transpose(1, 2).flatten(2); }
  static Tensor channels_first(const Tensor& heads) { return merged(heads).mT(); }

  Tensor query = wave({1, 2, 6, 4}, 1);
  Tensor key = wave({1, 2, 6, 4}, 2);
  Tensor value = wave({1, 2, 6, 4}, 3);
  Tensor mask = torch::ones({6, 6}, torch::kBool).tril();
  Tensor scores = query.matmul(key.mT()) / 2;
  Tensor plain = scores.softmax(-1).matmul(value);
  Tensor causal = scores.masked_fill(~mask, -INFINITY).softmax(-1).matmul(value);
  heddle::AttentionOptions options;
};

TEST_F(Calls, Attention) {
  EXPECT_TRUE(is_close(heddle::attention(query, key, value), plain));
  EXPECT_TRUE(is_close(heddle::attention(query, key, value, mask), causal));
  EXPECT_TRUE(is_close(heddle::attention(query, key, value, std::nullopt, options.is_causal(true)), causal));
  EXPECT_TRUE(is_close(heddle::attention(query, key, value, {}, 0.0), plain));
  EXPECT_TRUE(is_close(heddle::attention(query, key, value, {}, 0.0, true), causal));
  EXPECT_TRUE(is_close(heddle::attention(2 * query, key, value, mask, 0.0, false, 0.25, true), causal));
}

TEST_F(Calls, AttentionWithMoreResults) {
  const std::tuple<Tensor, Tensor> with_lse = heddle::attention_with_lse(query, key, value);
  EXPECT_TRUE(is_close(std::get<1>(with_lse), scores.logsumexp(-1)));
  EXPECT_TRUE(is_close(std::get<0>(heddle::attention_with_lse(query, key, value, mask, options)), causal));
  const auto [output, probabilities, kept] = heddle::attention_with_weights(query, key, value);
  EXPECT_TRUE(is_close(output, plain) && is_close(probabilities, scores.softmax(-1)) && kept.all().item<bool>());
  EXPECT_TRUE(is_close(std::get<0>(heddle::attention_with_weights(query, key, value, mask, {})), causal));
}

TEST_F(Calls, OtherLayouts) {
  const auto packed = [](const Tensor& heads) { return heads[0].transpose(0, 1); };
  const Tensor starts = torch::tensor({0, 6}, torch::kInt);
  const Tensor all = heddle::packed_attention(packed(query), packed(key), packed(value), starts, starts, 6, 6);
  EXPECT_TRUE(is_close(all, packed(plain)));
  const Tensor earlier = heddle::packed_attention(packed(query), packed(key), packed(value), starts, starts, 6, 6,
                                                  heddle::AttentionOptions().is_causal(true));
  EXPECT_TRUE(is_close(earlier, packed(causal)));

  const auto multi_head = [&](const auto&... rest) {
    return heddle::multi_head_attention(merged(query), merged(key), merged(value), 2, rest...);
  };
  EXPECT_TRUE(is_close(multi_head(), merged(plain)));
  EXPECT_TRUE(is_close(multi_head(mask, options, heddle::HeadLayout::kMerged), merged(causal)));
  EXPECT_TRUE(is_close(multi_head(mask, options, heddle::HeadLayout::kSeparate), causal));

  const Tensor one_head = heddle::spatial_attention(query[0].mT(), key[0].mT(), value[0].mT());
  EXPECT_TRUE(is_close(one_head, plain[0].mT()));
  const Tensor two_heads = heddle::spatial_attention(channels_first(query), channels_first(key), channels_first(value),
                                                     2, mask, heddle::SpatialAttentionFuncOptions());
  EXPECT_TRUE(is_close(two_heads, channels_first(causal)));
}

TEST_F(Calls, BlockSparse) {
  const Tensor layout = heddle::layout_from_mask(mask, 16);
  EXPECT_TRUE(is_close(heddle::block_sparse_attention(query, key, value, layout, 16), plain));
  const heddle::BlockSparseAttentionFuncOptions sparse;
  EXPECT_TRUE(is_close(heddle::block_sparse_attention(query, key, value, layout, 16, mask, sparse), causal));
  EXPECT_TRUE(is_close(heddle::block_sparse_attention(query, key, value, layout, 16, {}, {}), plain));
}

TEST_F(Calls, ContextParallel) {
  const heddle::Ranks alone;
  EXPECT_TRUE(is_close(heddle::context_parallel_attention(alone, query, key, value), plain));
  EXPECT_TRUE(is_close(heddle::context_parallel_attention(alone, query, key, value, mask, options), causal));
  const auto sparse = [&](const auto&... rest) {
    return heddle::context_parallel_block_sparse_attention(alone, query, key, value, mask.slice(0, -1).slice(1, -1), 16,
                                                           rest...);
  };
  EXPECT_TRUE(is_close(sparse(), plain));
  EXPECT_TRUE(is_close(sparse(mask, heddle::BlockSparseAttentionFuncOptions()), causal));
}

TEST_F(Calls, Explain) {
  EXPECT_FALSE(heddle::explain(query, key, value).backend.empty());
  const auto [backend, passed_over] = heddle::explain(query, key, value, mask, options.backend("flash,chunked"));
  EXPECT_EQ(backend, "chunked");
  EXPECT_EQ(passed_over.at(0).first, "flash");
  std::ostringstream text;
  text << heddle::Explanation{backend, passed_over};
  EXPECT_NE(text.str().find(passed_over.at(0).second), std::string::npos);
}

TEST_F(Calls, Masks) {
  const heddle::PreparedMask prepared(mask);
  const Tensor& converted = prepared;
  EXPECT_TRUE(converted.equal(mask) && prepared.tensor().equal(mask));
  EXPECT_TRUE(is_close(heddle::attention(query, key, value, prepared), causal));
  const Tensor real = torch::tensor({{1, 1, 0}});
  EXPECT_TRUE(heddle::padding_mask(real).equal(real.view({1, 1, 1, 3}) != 0));
  EXPECT_THROW(heddle::attention(query, key, value, real), c10::ValueError);
}

TEST_F(Calls, Softmax) {
  const Tensor masked = scores.masked_fill(~mask, -INFINITY);
  const heddle::SoftmaxOptions settings;
  EXPECT_TRUE(is_close(heddle::softmax(scores), scores.softmax(-1)));
  EXPECT_TRUE(is_close(heddle::softmax(scores, mask, settings), masked.softmax(-1)));
  EXPECT_TRUE(is_close(heddle::log_softmax(scores), scores.log_softmax(-1)));
  EXPECT_TRUE(is_close(heddle::log_softmax(scores, mask, settings), masked.log_softmax(-1)));
  const auto [output, probabilities, kept] = heddle::softmax_dropout(scores, {}, 0.5);
  EXPECT_TRUE(is_close(output, 2 * kept * probabilities));
  EXPECT_TRUE(is_close(std::get<1>(heddle::softmax_dropout(scores, mask, 0.5, settings)), masked.softmax(-1)));
}

TEST_F(Calls, Fused) {
  const Tensor input = wave({1, 6, 8});
  const heddle::FusedAttentionWeights weights{wave({24, 8}, 2), wave({24}), wave({8}, 3), wave({8}, 4)};
  const Tensor normed = torch::layer_norm(input, {8}, wave({8}, 3), wave({8}, 4));
  const auto composed = [&](const Tensor& source, const Tensor& bias, const Tensor& visible) {
    const std::vector<Tensor> parts = torch::linear(source, wave({24, 8}, 2), bias).chunk(3, -1);
    return heddle::multi_head_attention(parts[0], parts[1], parts[2], 2, visible);
  };
  const Tensor all = torch::ones_like(mask);
  const heddle::FusedAttentionFuncOptions fused;
  EXPECT_TRUE(is_close(heddle::fused_attention(input, weights.qkv_weight, {}, 2), composed(input, {}, all)));
  EXPECT_TRUE(is_close(heddle::fused_attention(input, weights.qkv_weight, weights.qkv_bias, 2, mask, fused),
                       composed(input, wave({24}), mask)));

  const auto with_norm = [&](const auto&... rest) -> std::tuple<Tensor, Tensor> {
    return heddle::fused_attention_with_layer_norm(input, weights.norm_weight, weights.norm_bias, weights.qkv_weight,
                                                   weights.qkv_bias, 2, rest...);
  };
  EXPECT_TRUE(is_close(std::get<1>(with_norm()), normed));
  EXPECT_TRUE(is_close(std::get<0>(with_norm(mask, fused)), composed(normed, wave({24}), mask)));

  const heddle::FusedAttentionOutputs outputs = heddle::fused_attention_with_weights(input, weights, 2, mask, fused);
  const auto& [first, second, third, fourth] = outputs;
  EXPECT_TRUE(is_close(outputs.context, composed(normed, wave({24}), mask)) && is_close(outputs.normed, normed));
  EXPECT_TRUE(first.is_same(outputs.context) && second.is_same(outputs.normed));
  EXPECT_TRUE(third.is_same(outputs.probabilities) && fourth.is_same(outputs.dropout_mask));
  EXPECT_FALSE(heddle::fused_attention_with_weights(input, {weights.qkv_weight}, 2).normed.defined());
}

}  // namespace
}  // namespace released
