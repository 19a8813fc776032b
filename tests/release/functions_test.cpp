#include <heddle/tests/release/released.h>

namespace released {
namespace {

template <typename Options>
Options with_every_shared_option() {
  const Tensor tensor = torch::ones(2);
  Options options;
  options.dropout_p(0.5).is_causal(true).scale(0.5).window_left(3).window_right(3).bottom_right(true);
  options.key_lengths(tensor).softcap(30).alibi_slopes(tensor).sinks(tensor).backend("chunked");
  options.score("s").keep("j <= i").tensor("table", tensor).keep_cache(heddle::KeepCache());
  return options;
}

template <typename Options>
void expect_shared_options() {
  EXPECT_TRUE(Options().dropout_p() == 0 && !Options().is_causal() && Options().window_left() == -1);
  heddle::AttentionOptions copy;
  copy.enable_gqa(true).shared(with_every_shared_option<Options>().shared());
  EXPECT_TRUE(copy.dropout_p() == 0.5 && copy.is_causal() && copy.window_left() == 3 && copy.backend() == "chunked");
}

TEST(Functions, ShareTheirOptions) {
  expect_shared_options<heddle::AttentionOptions>();
  expect_shared_options<heddle::FusedAttentionFuncOptions>();
  expect_shared_options<heddle::BlockSparseAttentionFuncOptions>();
  expect_shared_options<heddle::SpatialAttentionFuncOptions>();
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
  EXPECT_TRUE(is_close(heddle::ring_attention(alone, query, key, value), plain));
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
  std::ostringstream text;
  text << heddle::explain(query, key, value, mask, options.backend("flash,chunked"));
  EXPECT_NE(text.str().find("chunked"), std::string::npos);
}

TEST_F(Calls, Expressions) {
  const Tensor learned = wave({2, 257});
  const Tensor distances = torch::arange(6) - torch::arange(6).unsqueeze(1);
  const Tensor expected = heddle::attention(query, key, value, learned.index({"...", distances + 128}));
  options.tensor("table", learned).score("s + table[h, clamp(j - i, -128, 128) + 128]");
  EXPECT_TRUE(is_close(heddle::attention(query, key, value, {}, options), expected));
  const heddle::Expression table = "table";
  options.score([&](const heddle::Symbols& x) { return x.s + table(x.h, clamp(x.j - x.i, -128, 128) + 128); });
  EXPECT_TRUE(is_close(heddle::attention(query, key, value, {}, options), expected));
}

TEST_F(Calls, Masks) {
  const heddle::PreparedMask prepared(mask);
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
  const Tensor weight = wave({24, 8}, 2);
  const Tensor normed = torch::layer_norm(input, {8}, wave({8}, 3), wave({8}, 4));
  const auto composed = [&](const Tensor& source, const Tensor& bias, const Tensor& visible) {
    const std::vector<Tensor> parts = torch::linear(source, weight, bias).chunk(3, -1);
    return heddle::multi_head_attention(parts[0], parts[1], parts[2], 2, visible);
  };
  const Tensor all = torch::ones_like(mask);
  const heddle::FusedAttentionFuncOptions fused;
  EXPECT_TRUE(is_close(heddle::fused_attention(input, weight, {}, 2), composed(input, {}, all)));
  EXPECT_TRUE(
      is_close(heddle::fused_attention(input, weight, wave({24}), 2, mask, fused), composed(input, wave({24}), mask)));

  const auto with_norm = [&](const auto&... rest) -> std::tuple<Tensor, Tensor> {
    return heddle::fused_attention_with_layer_norm(input, wave({8}, 3), wave({8}, 4), weight, wave({24}), 2, rest...);
  };
  EXPECT_TRUE(is_close(std::get<1>(with_norm()), normed));
  EXPECT_TRUE(is_close(std::get<0>(with_norm(mask, fused)), composed(normed, wave({24}), mask)));
}

TEST_F(Calls, Layers) {
  const Tensor input = wave({6, 8});
  const Tensor gain = wave({8}, 3);
  const Tensor bias = wave({8}, 4);
  const Tensor weight = wave({8, 8}, 2);
  const Tensor projected = torch::linear(input, weight, bias);
  EXPECT_TRUE(is_close(heddle::fused_layer_norm(input, gain, bias), torch::layer_norm(input, {8}, gain, bias)));
  EXPECT_TRUE(is_close(heddle::fused_rms_norm(input, gain), torch::rms_norm(input, {8}, gain, 1e-6)));
  EXPECT_TRUE(is_close(heddle::fused_linear(input, {weight, bias}), projected));
  EXPECT_TRUE(is_close(heddle::fused_linear(input, {weight, bias, {weight.slice(0, 0, 2), weight.slice(1, 0, 2)}}),
                       projected + input.mm(weight.slice(0, 0, 2).t()).mm(weight.slice(1, 0, 2).t())));
  EXPECT_TRUE(is_close(heddle::fused_mlp(input, {weight, bias}, {weight}), torch::linear(gelu(projected), weight)));
  EXPECT_TRUE(is_close(heddle::fused_residual_norm({input, projected}, {gain, bias}).normed,
                       torch::layer_norm(input + projected, {8}, gain, bias)));
  EXPECT_TRUE(is_close(heddle::linear_cross_entropy(input, weight, torch::arange(6)),
                       torch::cross_entropy_loss(torch::linear(input, weight), torch::arange(6))));
  EXPECT_TRUE(is_close(heddle::apply_rotary(query, {-torch::ones({6, 2}), torch::zeros({6, 2})}), -query));
}

}  // namespace
}  // namespace released
