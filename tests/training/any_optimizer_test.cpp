// Clipping, loss scaling, the schedule, CUDA graphs and checkpoints, with optimizers that are not Heddle's.

#include <heddle/tests/support/files.h>
#include <heddle/tests/support/targets.h>

namespace heddle::testing {
namespace {

namespace optim = torch::optim;

/// SGD with momentum in two groups, under a schedule, with three micro-batches to a step and an average of the weights.
class SgdRun {
 public:
  SgdRun(torch::Device device, bool captures)
      : model_(made_on(device)),
        optimizer_({group(/*dimensions=*/2, /*rate=*/0.03), group(1, 0.07)}, optim::SGDOptions(1)),
        captures_(captures),
        step_(*model_, [this](const Batch& batch) { return loss_of(batch); }) {
    for (const auto& parameter : model_->named_parameters()) average_[parameter.key()] = parameter->detach().clone();
  }

  /// Returns every loss and metric on the way, and then the weights and their averages.
  Tensors train_until(int64_t last) {
    Tensors results;
    for (; progress.step < last; ++progress.step) {
      optimizer_.zero_grad();
      for (int micro_batch = 0; micro_batch < 3; ++micro_batch) {
        const Batch batch{{"input", torch::randn({2, 16, 32})}, {"target", torch::randn({2, 16, 32})}};
        const StepResult result = captures_ ? step_.backward_with_metrics(batch, 0.25) : eagerly(batch, 0.25);
        results.insert(results.end(), {result.loss.detach(), result.metrics.at("largest_error").detach()});
      }
      WarmupSchedule{.peak = 0.03, .warmup_steps = 3, .total_steps = 8}.apply(optimizer_, progress.step);
      results.push_back(clip_and_step(optimizer_, 0.5));
      results.push_back(torch::tensor(optimizer_.param_groups()[1].options().get_lr(), torch::kDouble));
      for (const auto& parameter : model_->named_parameters())
        average_.at(parameter.key()).lerp_(parameter->detach(), 0.1);
    }
    for (const auto& parameter : model_->named_parameters()) {
      results.insert(results.end(), {parameter->detach().clone(), average_.at(parameter.key()).clone()});
    }
    return results;
  }

  TrainingState state() { return {.model = *model_, .optimizer = optimizer_, .tensors = average_}; }
  [[nodiscard]] size_t graphs() const { return step_.graphs(); }

  Progress progress;

 private:
  static TransformerBlock made_on(torch::Device device) {
    TransformerBlock block(TransformerBlockOptions(FusedAttentionOptions(32, 2).dropout(0.2)).dropout(0.2));
    block->to(device);
    return block;
  }

  [[nodiscard]] optim::OptimizerParamGroup group(int64_t dimensions, double rate) const {
    Tensors parameters = model_->parameters();
    std::erase_if(parameters, [&](const Tensor& parameter) { return parameter.dim() != dimensions; });
    return {parameters, std::make_unique<optim::SGDOptions>(optim::SGDOptions(rate).momentum(0.9))};
  }

  StepResult loss_of(const Batch& batch) {
    const AutocastGuard autocast(batch["input"].device().type(), torch::kBFloat16);
    const Tensor error = model_(batch["input"]) - batch["target"];
    return {error.square().mean(), {{"largest_error", error.abs().max()}}};
  }

  StepResult eagerly(const Batch& batch, double factor) {
    StepResult result = loss_of(batch.to(model_->parameters()[0].device()));
    (result.loss * factor).backward();
    return result;
  }

  TransformerBlock model_;
  optim::SGD optimizer_;
  TensorMap average_;
  bool captures_;
  CapturedStep step_;
};

/// An optimizer of a user's own. Its state is the sum of all gradients.
class Summing : public optim::Optimizer {
 public:
  explicit Summing(const Tensors& weights)
      : Optimizer(weights, std::make_unique<optim::SGDOptions>(0.1)), sum_(torch::zeros_like(weights[0].detach())) {}

  Tensor step(LossClosure closure) override {
    closure();
    const Tensor& weight = param_groups()[0].params()[0];
    return weight.detach().sub_(sum_.add_(weight.grad()), param_groups()[0].options().get_lr());
  }
  void save(torch::serialize::OutputArchive& archive) const override { archive.write("sum", sum_, /*is_buffer=*/true); }
  void load(torch::serialize::InputArchive& archive) override { archive.read("sum", sum_, /*is_buffer=*/true); }

 private:
  Tensor sum_;
};

class AnyOptimizer : public OnTarget {
 protected:
  TemporaryFolder folder_;
};

INSTANTIATE_TEST_SUITE_P(Every, AnyOptimizer,
                         ::testing::Values(Target{torch::kCPU, torch::kFloat}, Target{torch::kCUDA, torch::kFloat}),
                         target_name);

TEST_P(AnyOptimizer, SgdWithTwoGroupsAndAnAverageTrainsFromAGraphAndResumesBitForBit) {
  const Deterministic deterministic;
  torch::manual_seed(0);
  SgdRun plain(GetParam().device, /*captures=*/false);
  const Tensors first_half = plain.train_until(4);
  const Tensors second_half = plain.train_until(8);
  EXPECT_FALSE(first_half.back().equal(second_half.back()));

  torch::manual_seed(0);
  SgdRun stopped(GetParam().device, /*captures=*/true);
  expect_identical({stopped.train_until(4), {}}, {first_half, {}});
  EXPECT_EQ(stopped.graphs(), GetParam().device == torch::kCUDA ? 2 : 0);
  save_checkpoint(folder_ / "saved", stopped.state(), stopped.progress);

  torch::manual_seed(1);
  SgdRun resumed(GetParam().device, /*captures=*/true);
  resumed.progress = load_checkpoint(folder_ / "saved", resumed.state());
  expect_identical({resumed.train_until(8), {}}, {second_half, {}});
}

template <typename Optimizer, typename... Options>
void expect_to_resume(const Target& target, const std::filesystem::path& file, const Options&... options) {
  SCOPED_TRACE(typeid(Optimizer).name());
  const auto train = [&](bool resumes) {
    torch::nn::Linear model(torch::nn::LinearOptions(3, 2).bias(false));
    model->to(target.device);
    Optimizer own(model->parameters(), options...);
    optim::Optimizer& optimizer = own;
    const TrainingState state{*model, optimizer};
    for (int64_t step = resumes ? load_checkpoint(file, state).step : 0; step < 4; ++step) {
      if (step == 2 && !resumes) save_checkpoint(file, state, {step});
      optimizer.step([&] {
        optimizer.zero_grad();
        Tensor loss = model(torch::ones({3}, target.options())).exp().sum();
        loss.backward();
        return loss;
      });
    }
    return model->weight;
  };
  const Tensor unbroken = train(/*resumes=*/false);
  EXPECT_TRUE(train(/*resumes=*/true).equal(unbroken));
}

TEST_P(AnyOptimizer, ResumesBitForBit) {
  const std::filesystem::path file = folder_ / "saved";
  expect_to_resume<optim::SGD>(GetParam(), file, optim::SGDOptions(0.1));
  expect_to_resume<optim::Adam>(GetParam(), file, optim::AdamOptions(0.1).amsgrad(true));
  expect_to_resume<optim::RMSprop>(GetParam(), file, optim::RMSpropOptions(0.01).momentum(0.5).centered(true));
  expect_to_resume<optim::Adagrad>(GetParam(), file, optim::AdagradOptions(0.1).lr_decay(0.5));
  expect_to_resume<optim::LBFGS>(GetParam(), file, optim::LBFGSOptions(0.1).max_iter(2));
  expect_to_resume<Summing>(GetParam(), file);
}

TEST_P(AnyOptimizer, IsClippedAndUnscaledOverAllItsGroups) {
  const Tensors weights{torch::zeros({1}, GetParam().options()).requires_grad_(),
                        torch::zeros({1}, GetParam().options()).requires_grad_()};
  optim::SGD optimizer(std::vector<optim::OptimizerParamGroup>{Tensors{weights[0]}, Tensors{weights[1]}}, 1.0);
  LossScaler scaler{.factor = 64};
  scaler.scale(((3 * weights[0]) + (4 * weights[1])).sum()).backward();
  EXPECT_EQ(clip_and_step(optimizer, 2.5, &scaler).item<double>(), 5);
  weights[1].mutable_grad().fill_(INFINITY);
  clip_and_step(optimizer, 2.5, &scaler);
  EXPECT_EQ(std::tuple(weights[0].item<double>(), weights[1].item<double>(), scaler.factor), std::tuple(-1.5, -2, 32));
}

class CountingAdamW : public FusedAdamW {
 public:
  using FusedAdamW::FusedAdamW;

  Tensor step(LossClosure closure) override {
    count.add_(1);
    return FusedAdamW::step(closure);
  }
  void save(torch::serialize::OutputArchive& archive) const override {
    FusedAdamW::save(archive);
    archive.write("count", count, /*is_buffer=*/true);
  }
  void load(torch::serialize::InputArchive& archive) override {
    FusedAdamW::load(archive);
    archive.read("count", count, /*is_buffer=*/true);
  }

  Tensor count = torch::zeros({});
};

TEST(DerivedOptimizer, TakesItsOwnStepKeepsItsOwnStateAndLoadsThatOfItsBase) {
  const TemporaryFolder folder;
  expect_to_resume<CountingAdamW>({torch::kCPU, torch::kFloat}, folder / "saved");
  torch::nn::Linear model(2, 2);
  CountingAdamW optimizer(model->parameters());
  model(torch::ones({2})).sum().backward();
  clip_and_step(optimizer, 1);
  save_checkpoint(folder / "saved", {*model, optimizer}, {});
  CountingAdamW resumed(model->parameters());
  load_checkpoint(folder / "saved", {*model, resumed});
  EXPECT_EQ(resumed.count.item<double>(), 1);

  FusedAdamW base(model->parameters());
  base.step();
  save_checkpoint(folder / "saved", {*model, base}, {});
  CountingAdamW from_base(model->parameters());
  load_checkpoint(folder / "saved", {*model, from_base});
  EXPECT_EQ(from_base.state().size(), 2);
}

TEST(StatelessOptimizer, KeepsAParameterThatTrainedBeforeItWasFrozen) {
  const TemporaryFolder folder;
  torch::nn::Linear model(2, 2);
  optim::SGD optimizer(model->parameters(), 0.1);
  model(torch::ones({2})).sum().backward();
  optimizer.step();
  const Tensor trained = model->weight.requires_grad_(false).clone();
  const TrainingState state{.model = *model, .optimizer = optimizer, .omits_frozen = true};
  save_checkpoint(folder / "saved", state, {});
  model->weight.zero_();
  load_checkpoint(folder / "saved", state);
  EXPECT_TRUE(model->weight.equal(trained));
}

TEST(SparseGradients, AreClipped) {
  torch::nn::Embedding table(torch::nn::EmbeddingOptions(3, 1).sparse(true)._weight(torch::zeros({3, 1})));
  optim::SGD optimizer(table->parameters(), 1.0);
  table(torch::tensor({1, 1})).sum().backward();
  EXPECT_EQ(clip_and_step(optimizer, 1).item<double>(), 2);
  EXPECT_EQ(table->weight[1].item<double>(), -1);
}

TEST(OtherCheckpoints, AreRefusedAndChangeNothing) {
  const TemporaryFolder folder;
  torch::nn::Linear model(2, 2);
  optim::SGD sgd(model->parameters(), 0.1);
  FusedAdamW adamw(model->parameters());
  save_checkpoint(folder / "saved", {.model = *model, .optimizer = sgd, .tensors = {{"mean", torch::ones(2)}}}, {});
  const Tensor before = model->weight.detach().add_(1).clone();
  const auto load = [&](optim::Optimizer& optimizer, const TensorMap& tensors) {
    load_checkpoint(folder / "saved", {.model = *model, .optimizer = optimizer, .tensors = tensors});
  };
  EXPECT_FAILS("its optimizer is SGD, but this run's is AdamW", load(adamw, {}));
  EXPECT_FAILS("it lacks the tensor best", load(sgd, {{"best", torch::ones(2)}}));
  EXPECT_FAILS("its tensor mean is [2] for [2, 2]", load(sgd, {{"mean", torch::ones({2, 2})}}));
  EXPECT_TRUE(model->weight.equal(before));
}

TEST(OtherCheckpoints, AreNotWrittenWithoutTheOptimizersState) {
  struct Forgetful : Summing {
    using Summing::Summing;
    void save(torch::serialize::OutputArchive& /*archive*/) const override {}
  };
  const TemporaryFolder folder;
  torch::nn::Linear model(2, 2);
  Forgetful optimizer(model->parameters());
  optimizer.state()[model->weight.unsafeGetTensorImpl()] = std::make_unique<optim::SGDParamState>();
  EXPECT_FAILS("override its save and load", save_checkpoint(folder / "saved", {*model, optimizer}, {}));
}

}  // namespace
}  // namespace heddle::testing
