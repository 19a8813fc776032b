// First and second derivatives of every Function, against finite differences in float64.

#include <heddle/tests/support/targets.h>

namespace heddle::testing {
namespace {

class Gradients : public OnTarget {
 protected:
  static Tensor leaf(at::IntArrayRef sizes) { return GetParam().randn(sizes).requires_grad_(); }
  static AttentionOptions dropping() { return AttentionOptions().dropout_p(0.3).backend(GetParam().backend); }
  static FusedAttentionFuncOptions fused() {
    return FusedAttentionFuncOptions().dropout_p(0.3).backend(GetParam().backend);
  }
  static bool is_materialized() { return GetParam().backend == "materialized"; }

  static void check(const TensorFunction& function, const Tensors& inputs) {
    const GradcheckResult first = gradcheck(function, inputs);
    EXPECT_TRUE(first.passed) << first.message;

    const auto derivatives = [&](const Tensors& at, bool create_graph) {
      Tensor loss = torch::zeros({}, GetParam().options());
      for (const Tensor& output : function(at)) loss = loss + output.nan_to_num(0, 0, 0).sin().sum();
      return torch::autograd::grad({loss}, at, {}, create_graph, create_graph);
    };
    const GradcheckResult second = gradcheck([&](const Tensors& at) { return derivatives(at, true); }, inputs);
    EXPECT_TRUE(second.passed) << "second derivative: " << second.message;

    // Finite differences cannot see a recomputed first derivative that is wrong in a consistent way.
    torch::manual_seed(1);
    const Tensors by_hand = derivatives(inputs, false);
    torch::manual_seed(1);
    const Tensors recomputed = derivatives(inputs, true);
    for (size_t i = 0; i < inputs.size(); ++i) {
      EXPECT_TRUE(recomputed[i].allclose(by_hand[i], 1e-9, 1e-12)) << "input " << i;
    }
  }
};

INSTANTIATE_TEST_SUITE_P(Every, Gradients,
                         ::testing::Values(Target{torch::kCPU, torch::kDouble, "chunked"},
                                           Target{torch::kCPU, torch::kDouble, "materialized"},
                                           Target{torch::kCUDA, torch::kDouble, "auto"}),
                         target_name);

TEST_P(Gradients, OfAttention) {
  check(
      [](const Tensors& x) {
        return Tensors{attention(x[0], x[1], x[2], x[3], dropping().is_causal(true).enable_gqa(true))};
      },
      {leaf({1, 4, 3, 2}), leaf({1, 2, 4, 2}), leaf({1, 2, 4, 3}), leaf({3, 4})});
}

TEST_P(Gradients, OfAttentionOnOneTensor) {
  check([](const Tensors& x) { return Tensors{attention(x[0], x[0], x[0], {}, dropping())}; }, {leaf({2, 1, 3, 2})});
}

TEST_P(Gradients, OfSpatialAttention) {
  const auto options = SpatialAttentionFuncOptions().dropout_p(0.3).backend(GetParam().backend);
  check([&](const Tensors& x) { return Tensors{spatial_attention(x[0], x[1], x[2], 2, x[3], options)}; },
        {leaf({1, 4, 2, 2}), leaf({1, 4, 3}), leaf({1, 4, 3}), leaf({4, 3})});
}

TEST_P(Gradients, OfTheLogSumExpOrTheProbabilities) {
  const auto function = [](const Tensors& x) -> Tensors {
    // The first query sees nothing.
    const AttentionOptions options = dropping().is_causal(true).bottom_right(true);
    if (is_materialized()) {
      const auto [output, probabilities, dropout_mask] =
          attention_with_weights(x[0], x[1], x[2], x[3].view({2, 1, 1}), options);
      return {output, probabilities};
    }
    const auto [output, lse] = attention_with_lse(x[0], x[1], x[2], x[3].view({2, 1, 1}).sin(),
                                                  AttentionOptions(options).softcap(2).sinks(x[3]));
    return {output, lse};
  };
  check(function, {leaf({1, 2, 4, 2}), leaf({1, 2, 3, 2}), leaf({1, 2, 3, 2}), leaf({2})});
}

TEST_P(Gradients, OfBlockSparseAttention) {
  const Tensor layout = torch::tensor({{{1, 0, 1}, {0, 1, 1}}, {{0, 0, 0}, {1, 0, 1}}}).to(GetParam().device);
  const auto options = BlockSparseAttentionFuncOptions().dropout_p(0.3).backend(GetParam().backend);
  check([&](const Tensors& x) { return Tensors{block_sparse_attention(x[0], x[1], x[2], layout, 16, x[3], options)}; },
        {leaf({1, 2, 18, 1}), leaf({1, 1, 34, 1}), leaf({1, 1, 34, 1}), leaf({34})});
}

TEST_P(Gradients, OfPackedAttention) {
  const Tensor starts = torch::tensor({0, 2, 2, 5}).to(GetParam().device);
  const auto options = dropping().is_causal(true).backend("auto");
  check([&](const Tensors& x) { return Tensors{packed_attention(x[0], x[1], x[2], starts, starts, 3, 3, options)}; },
        {leaf({6, 1, 2}), leaf({6, 1, 2}), leaf({6, 1, 2})});
}

TEST_P(Gradients, OfFusedCrossAttention) {
  check(
      [](const Tensors& x) {
        return Tensors{fused_attention(x[0], x[1], x[2], 2, x[3], fused().num_kv_heads(1).memory(x[4]))};
      },
      {leaf({2, 2, 3}), leaf({8, 3}), leaf({8}), leaf({2, 2, 3}), leaf({2, 3, 3})});
}

TEST_P(Gradients, OfFusedAttentionWithLayerNorm) {
  const auto function = [](const Tensors& x) -> Tensors {
    if (is_materialized()) {
      const FusedAttentionOutputs outputs =
          fused_attention_with_weights(x[0], {x[3], x[4], x[1], x[2]}, 2, {}, fused());
      return {outputs.context, outputs.normed, outputs.probabilities};
    }
    const auto [context, normed] =
        fused_attention_with_layer_norm(x[0], x[1], x[2], x[3], x[4], 2, {}, fused().is_causal(true));
    return {context, normed};
  };
  check(function, {leaf({1, 3, 4}), leaf({4}), leaf({4}), leaf({12, 4}), leaf({12})});
}

TEST_P(Gradients, OfTheSoftmaxes) {
  const auto options = SoftmaxOptions().is_causal(true).scale(0.7);
  const Tensors inputs{leaf({2, 3, 4}), leaf({3, 4})};
  check([&](const Tensors& x) { return Tensors{heddle::softmax(x[0], x[1], options)}; }, inputs);
  check([&](const Tensors& x) { return Tensors{heddle::log_softmax(x[0], x[1], options)}; }, inputs);
  check(
      [&](const Tensors& x) {
        const auto [output, probabilities, dropout_mask] = softmax_dropout(x[0], x[1], 0.3, options);
        return Tensors{output, probabilities};
      },
      inputs);
}

}  // namespace
}  // namespace heddle::testing
