// However a model is changed, the next step sees it.

#include <heddle/tests/support/files.h>
#include <heddle/tests/support/ranks.h>

namespace heddle::testing {
namespace {

/// The MLP starts with a frozen bias.
struct Changing : torch::nn::Module {
  explicit Changing(torch::Device device) : mlp(register_module("mlp", FusedMlp(16))) {
    to(device);
    mlp->expand->bias.requires_grad_(false);
  }

  Tensor loss(const Tensor& input) {
    const AutocastGuard autocast(input.device().type(), torch::kBFloat16);
    return (mlp(input).to(torch::kFloat) * (is_training() ? 1 : 2)).square().mean();
  }

  FusedMlp mlp;
};

class ChangedModel : public OnTarget {
 protected:
  using Change = std::function<void(Changing&)>;

  /// Takes steps until the graphs are replayed, and makes a change. The next calls must then give the loss and the
  /// gradients of a new model with the same weights.
  static void expect_seen(const char* what, const Change& change, bool as_list = true) {
    SCOPED_TRACE(what);
    const Deterministic deterministic;
    Changing model(GetParam().device);
    const auto loss_of = [&](const Batch& batch) { return model.loss(batch[0]); };
    CapturedStep step = as_list ? CapturedStep(model.parameters(), loss_of) : CapturedStep(model, loss_of);
    FusedAdamW optimizer(model.parameters(), torch::optim::AdamWOptions(0.01));
    const Tensor input = torch::randn({8, 16});
    for (int number = 0; number < 3; ++number) {
      optimizer.zero_grad();
      step.backward({input});
      optimizer.step();
    }
    change(model);

    const torch::Device device = model.parameters()[0].device();
    Changing fresh(device);
    load_weights(fresh, export_weights(model));
    fresh.train(model.is_training());
    const Tensors ours = model.parameters();
    const Tensors theirs = fresh.parameters();
    for (size_t i = 0; i < ours.size(); ++i) theirs[i].requires_grad_(ours[i].requires_grad());
    const Tensor expected = fresh.loss(input.to(device));
    expected.backward();
    for (int call = 0; call < 3; ++call) {
      model.zero_grad();
      EXPECT_TRUE(step.backward({input}).equal(expected));
      for (size_t i = 0; i < ours.size(); ++i) {
        ASSERT_EQ(ours[i].grad().defined(), ours[i].requires_grad()) << i;
        EXPECT_TRUE(!ours[i].requires_grad() || ours[i].grad().equal(theirs[i].grad())) << i;
      }
    }
    EXPECT_EQ(step.graphs(), device.is_cuda() ? 1 : 0);
  }
};

INSTANTIATE_TEST_SUITE_P(Every, ChangedModel,
                         ::testing::Values(Target{torch::kCPU, torch::kFloat}, Target{torch::kCUDA, torch::kFloat}),
                         target_name);

TEST_P(ChangedModel, NewValuesReachTheNextStep) {
  expect_seen("SGD", [](Changing& model) { torch::optim::SGD(model.parameters(), 1.0).step(); });
  expect_seen("data()", [](Changing& model) { model.mlp->expand->weight.data().mul_(2); });
  expect_seen("load_weights", [](Changing& model) { load_weights(model, export_weights(Changing(torch::kCPU))); });
}

TEST_P(ChangedModel, AParameterThatIsSwappedMovedOrUnfrozenIsCapturedAgain) {
  for (const bool as_list : {false, true}) {
    const auto swap = [](const Tensor& parameter) { parameter.set_data(torch::randn_like(parameter)); };
    expect_seen("swapped", [&](Changing& model) { swap(model.mlp->expand->weight); }, as_list);
    expect_seen("frozen and swapped", [&](Changing& model) { swap(model.mlp->expand->bias); }, as_list);
    expect_seen("moved", [](Changing& model) { model.to(torch::kCPU); }, as_list);
    expect_seen("unfrozen", [](Changing& model) { model.mlp->expand->bias.requires_grad_(true); }, as_list);
    expect_seen("frozen", [](Changing& model) { freeze(model, {"mlp.contract"}); }, as_list);
  }
}

TEST_P(ChangedModel, AModuleThatIsReplacedOrPutInEvalModeIsCapturedAgain) {
  const auto replace = [](Changing& model) {
    model.mlp = model.replace_module("mlp", Changing(GetParam().device).mlp);
  };
  expect_seen("replaced", replace, /*as_list=*/false);
  expect_seen("eval", [](Changing& model) { model.eval(); }, /*as_list=*/false);
}

TEST(ChangedShards, WeightsThatAreLoadedAfterTheOptimizerIsMadeHold) {
  for (const at::ScalarType type : {torch::kFloat, torch::kBFloat16}) {
    const TemporaryFolder folder;
    std::array layers{torch::nn::Linear(3, 3), torch::nn::Linear(3, 3)};
    on_ranks({torch::kCPU, torch::kFloat}, 2, [&](const Ranks& ranks) {
      torch::nn::Linear& layer = layers.at(ranks.rank());
      ShardedAdamW optimizer(*layer, torch::optim::AdamWOptions(0.25).weight_decay(0), ranks, type);
      const auto expect_after_a_step = [&](double value) {
        optimizer.zero_grad();
        optimizer.backward(layer->weight.sum());
        optimizer.step();
        EXPECT_TRUE(layer->weight.to(torch::kFloat).allclose(torch::full({3, 3}, value)));
      };
      load_weights(*layer, {{"weight", torch::full({3, 3}, 4.0)}, {"bias", torch::ones(3)}});
      expect_after_a_step(3.75);
      EXPECT_TRUE(layer->bias.equal(torch::ones(3)));
      layer->weight.data().fill_(8);
      expect_after_a_step(7.75);

      layer->weight.data().fill_(2);
      save_checkpoint(folder / "saved", {*layer, optimizer, nullptr, ranks}, {});
    });
    EXPECT_TRUE(load_safetensors(folder / "saved").at("model/weight").equal(torch::full({3, 3}, 2.0)));
  }
}

}  // namespace
}  // namespace heddle::testing
