#include <heddle/tests/support/targets.h>

namespace heddle::testing {
namespace {

/// A language model with a tied embedding, dropout everywhere, and a parameter that no loss reads.
struct TinyModel : torch::nn::Module {
  explicit TinyModel(torch::Device device)
      : tokens(register_module("tokens", torch::nn::Embedding(50, 32))),
        block(register_module(
            "block",
            TransformerBlock(TransformerBlockOptions(FusedAttentionOptions(32, 2).dropout(0.2)).dropout(0.2)))),
        unused(register_module("unused", torch::nn::Linear(2, 2))) {
    to(device);
  }

  Tensor loss(const Tensor& batch, bool is_checkpointed = false) {
    const AutocastGuard autocast(batch.device().type(), torch::kBFloat16);
    const auto layer = [this](const Tensor& x) { return block->forward(x); };
    const Tensor embedded = tokens(batch);
    return linear_cross_entropy(is_checkpointed ? checkpoint_activations(layer, embedded) : layer(embedded),
                                tokens->weight, batch.roll(1, 1));
  }

  torch::nn::Embedding tokens;
  TransformerBlock block;
  torch::nn::Linear unused;
};

class WarningLog : public c10::WarningHandler {
 public:
  void process(const c10::Warning& warning) override { text += warning.msg(); }

  std::string text;
};

class Captured : public OnTarget {
 protected:
  static bool is_on_gpu() { return GetParam().device == torch::kCUDA; }

  /// Trains with two micro-batches to a step, on batches of two shapes and under a schedule. Returns losses and
  /// weights.
  static Tensors train(bool captures, bool is_checkpointed) {
    torch::manual_seed(0);
    TinyModel model(GetParam().device);
    FusedAdamW optimizer(model.parameters());
    CapturedStep step(model.parameters(), [&](const Tensors& in) { return model.loss(in[0], is_checkpointed); });
    Tensors results;
    for (int64_t number = 0; number < 8; ++number) {
      optimizer.zero_grad(/*set_to_none=*/number != 3);
      if (number == 4) model.named_parameters()["block.mlp.expand.weight"].detach().mul_(0.5);
      for (const double factor : {0.25, 0.75}) {
        const Tensor batch = torch::randint(50, {2, number % 3 == 2 && factor < 0.5 ? 24 : 16});
        results.push_back(captures ? step.backward({batch, Tensor()}, factor)
                                   : model.loss(batch.to(GetParam().device)));
        if (!captures) (results.back() * factor).backward();
        if (number == 6 && factor < 0.5) step.release();
      }
      if (number == 5) {
        // Each shape has come first in a step, and the shorter one has also added to earlier gradients.
        EXPECT_EQ(step.graphs(), captures && is_on_gpu() ? 3 : 0);
      }
      WarmupSchedule{.peak = 0.01, .warmup_steps = 3, .total_steps = 8}.apply(optimizer, number);
      optimizer.clip_and_step(1);
    }
    EXPECT_FALSE(model.unused->weight.grad().defined());
    std::ranges::copy(model.parameters(), std::back_inserter(results));
    return results;
  }
};

INSTANTIATE_TEST_SUITE_P(Every, Captured,
                         ::testing::Values(Target{torch::kCPU, torch::kFloat}, Target{torch::kCUDA, torch::kFloat}),
                         target_name);

TEST_P(Captured, TrainsBitForBitAsAPlainLoopDoes) {
  const Deterministic deterministic;
  const Tensors expected = train(/*captures=*/false, /*is_checkpointed=*/false);
  for (const bool is_checkpointed : {false, true}) {
    SCOPED_TRACE(is_checkpointed);
    expect_identical({train(/*captures=*/true, is_checkpointed), {}}, {expected, {}});
  }
}

TEST_P(Captured, RunsAFunctionThatWaitsForTheGpuAsItIs) {
  const Tensor weight = torch::ones({3}, GetParam().options()).requires_grad_();
  CapturedStep step({weight}, [&](const Tensors& in) { return weight.sum() * in[0].item<double>(); });
  WarningLog warnings;
  const c10::WarningUtils::WarningHandlerGuard guard(&warnings);
  for (const double scale : {1, 2, 4}) EXPECT_EQ(step.backward({torch::tensor(scale)}).item<double>(), 3 * scale);
  EXPECT_EQ(weight.grad()[0].item<double>(), 7);
  EXPECT_EQ(warnings.text.find("runs without a CUDA graph") != std::string::npos, is_on_gpu());
  EXPECT_TRUE(torch::rand({2}, GetParam().options()).isfinite().all().item<bool>());
}

TEST_P(Captured, GivesEachParameterAGradientOfItsOwnThatOutlivesIt) {
  const Tensors weights{GetParam().randn({2, 3}).requires_grad_(), GetParam().randn({2, 3}).requires_grad_()};
  const Tensor earlier = weights[0].sum();  // The sum keeps an accumulator of the default stream alive.
  {
    CapturedStep step(weights, [&](const Tensors& in) { return ((weights[0] + weights[1]) * in[0]).sum(); });
    for (const double scale : {1, 2, 3}) {
      for (const Tensor& weight : weights) weight.mutable_grad().reset();
      step.backward({torch::full({2, 3}, scale)});
    }
  }
  earlier.backward();
  EXPECT_EQ(weights[0].grad().sum().item<double>(), 24);
  EXPECT_EQ(weights[1].grad().sum().item<double>(), 18);
}

TEST_P(Captured, TrainsAdaptersWhoseGradientsAreViews) {
  FusedMlp mlp(FusedMlpOptions(8).gated(true).lora(LoraOptions(2)));
  mlp->to(GetParam().device);
  freeze_all_but_lora(*mlp);
  FusedAdamW optimizer(mlp->parameters(), torch::optim::AdamWOptions(0.01));
  CapturedStep step(mlp->parameters(), [&](const Tensors& in) { return mlp(in[0]).square().mean(); });
  const Tensor input = torch::randn({4, 8});
  Tensors losses;
  for (int number = 0; number < 5; ++number) {
    optimizer.zero_grad();
    losses.push_back(step.backward({input}));
    optimizer.step();
  }
  EXPECT_LT(losses.back().item<double>(), losses.front().item<double>());
}

TEST(CapturedErrors, NameTheCause) {
  const Tensor weight = torch::ones({2});
  const auto same = [&](const Tensors& /*inputs*/) { return weight * 1; };
  EXPECT_FAILS("no parameter requires a gradient", CapturedStep({weight}, same));
  EXPECT_FAILS("must return one number", CapturedStep({weight.requires_grad_()}, same).backward({}));
  const Batch batch{{"tokens", weight}, {"targets", weight}};
  EXPECT_FAILS("no member is named 'labels'; the names are [tokens, targets]", batch["labels"]);
  EXPECT_FAILS("two members are named 'a'", Batch({{"a", weight}, {"a", weight}}));
}

}  // namespace
}  // namespace heddle::testing
