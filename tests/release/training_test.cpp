#include <heddle/tests/release/released.h>

#include <future>
#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

namespace released {
namespace {

using Names = std::vector<std::string>;

TEST(Training, GradientsAreCheckedAndRecomputed) {
  EXPECT_OPTION(heddle::GradcheckOptions, double, eps, 1e-6, 1e-3);
  EXPECT_OPTION(heddle::GradcheckOptions, double, atol, 1e-7, 1e-3);
  EXPECT_OPTION(heddle::GradcheckOptions, double, rtol, 1e-5, 1e-3);
  const Tensor input = wave({3}).to(torch::kDouble).requires_grad_();
  const heddle::TensorFunction sine = [](const std::vector<Tensor>& inputs) { return std::vector{inputs[0].sin()}; };
  const auto [passed, message] = heddle::gradcheck(sine, {input});
  EXPECT_TRUE(passed && message.empty());
  EXPECT_FALSE(static_cast<bool>(heddle::gradcheck(sine, {input}, heddle::GradcheckOptions().eps(1))));
  const heddle::GradcheckResult failed{false, "why"};
  EXPECT_TRUE(!failed.passed && failed.message == "why" && heddle::GradcheckResult().passed);

  EXPECT_TRUE(heddle::checkpoint_activations(sine, {input}).at(0).equal(input.sin()));
  EXPECT_TRUE(heddle::checkpoint_activations([](const Tensor& x) { return x.sin(); }, input).equal(input.sin()));
}

TEST(Training, AStepIsTaken) {
  torch::nn::Linear model(2, 2);
  heddle::freeze(*model, {"bias"});
  heddle::FusedAdamW optimizer(model->parameters(), torch::optim::AdamWOptions(1));
  heddle::LossScaler scaler;
  EXPECT_TRUE(scaler.factor == 65536 && scaler.growth_interval == 2000 && scaler.good_steps == 0);
  scaler = {4, 1, 0};
  Tensor output;
  {
    const heddle::AutocastGuard autocast(torch::kCPU, torch::kBFloat16);
    output = model(torch::ones(2));
  }
  EXPECT_EQ(output.scalar_type(), torch::kBFloat16);
  scaler.scale(output.sum()).backward();
  EXPECT_TRUE(scaler.unscale(model->parameters()) && scaler.factor == 8);
  EXPECT_EQ(heddle::clip_grad_norm(model->parameters(), 1).item<double>(), 2);

  const Tensor before = model->weight.clone();
  heddle::WarmupSchedule{0.5, 0, 10}.apply(optimizer, 0);
  optimizer.step();
  EXPECT_TRUE(is_close(model->weight, (before * (1 - 0.005)) - 0.5));
  EXPECT_EQ(optimizer.step([] { return torch::ones({}); }).item<double>(), 1);
}

TEST(Training, SchedulesAndPlotsKeepTheirMembers) {
  using Decay = heddle::WarmupSchedule::Decay;
  const heddle::WarmupSchedule unset;
  EXPECT_TRUE(unset.peak == 0 && unset.warmup_steps == 0 && unset.total_steps == 0 && unset.floor == 0);
  EXPECT_EQ(unset.decay, Decay::kCosine);
  const heddle::WarmupSchedule schedule{1, 2, 9, 0.25, Decay::kLinear};
  EXPECT_TRUE(schedule.peak == 1 && schedule.warmup_steps == 2 && schedule.total_steps == 9 && schedule.floor == 0.25);
  EXPECT_EQ((heddle::WarmupSchedule{1, 2, 9, 0.25, Decay::kNone}.rate(8)), 1);

  const heddle::LossPoint point{3, 0.5};
  EXPECT_TRUE(point.step == 3 && point.loss == 0.5);
  EXPECT_TRUE(heddle::plot_losses({{1, 2.0}, point}, {point}).starts_with("<svg"));
}

TEST(Training, CheckpointsAreSavedAndLoaded) {
  const TemporaryFolder folder;
  torch::nn::Linear model(2, 2);
  torch::optim::AdamW optimizer(model->parameters());
  heddle::LossScaler scaler;
  const heddle::TrainingState state{*model, optimizer, &scaler, heddle::Ranks()};
  EXPECT_TRUE(&state.model == model.get() && &state.optimizer == &optimizer && state.ranks.size() == 1);
  EXPECT_TRUE(state.scaler == &scaler && (heddle::TrainingState{*model, optimizer}.scaler == nullptr));
  EXPECT_TRUE(heddle::Progress().step == 0 && heddle::Progress().data_position == 0);

  heddle::save_checkpoint(folder / "checkpoint", state, {3, 24, {{"by", "me"}}});
  const heddle::Progress progress = heddle::load_checkpoint(folder / "checkpoint", state);
  const auto& [step, data_position, notes] = progress;
  EXPECT_TRUE(step == 3 && data_position == 24 && notes.size() == 1);
  EXPECT_TRUE(progress.step == 3 && progress.data_position == 24 && progress.notes.at("by") == "me");
}

TEST(Training, SafetensorsAreSavedAndLoaded) {
  static_assert(std::same_as<heddle::TensorMap, std::map<std::string, Tensor>>);
  static_assert(std::same_as<heddle::Metadata, std::map<std::string, std::string>>);
  const TemporaryFolder folder;
  const heddle::TensorMap tensors{{"a", wave({4})}, {"b", wave({2, 2})}};
  heddle::save_safetensors(tensors, folder / "plain");
  EXPECT_EQ(heddle::load_safetensors(folder / "plain").size(), 2);
  heddle::save_safetensors(tensors, folder / "noted", {{"by", "me"}});
  EXPECT_EQ(heddle::load_safetensors_metadata(folder / "noted").at("by"), "me");
  heddle::save_sharded_safetensors(tensors, folder / "shards", 16);
  EXPECT_TRUE(heddle::load_safetensors(folder / "shards").at("b").equal(tensors.at("b")));
}

TEST(Training, WeightsAreRenamed) {
  const heddle::WeightRule rule{"weight", {"upper", "lower"}, heddle::Orientation::kInOut, {2, 1}};
  EXPECT_TRUE(rule.ours == "weight" && rule.theirs.size() == 2 && rule.shares.at(0) == 2);
  EXPECT_EQ(heddle::WeightRule().orientation, heddle::Orientation::kOutIn);
  const heddle::WeightRules rules{rule};
  torch::nn::Linear model(4, 3);
  EXPECT_TRUE(heddle::load_weights(*model, heddle::export_weights(*model)).missing.empty());
  const heddle::TensorMap theirs = heddle::export_weights(*model, rules);
  EXPECT_TRUE(heddle::load_weights(*model, theirs, rules).unexpected.empty());
  EXPECT_TRUE(heddle::export_weights(heddle::export_weights(*model), rules).at("lower").equal(theirs.at("lower")));
  EXPECT_THROW(heddle::load_weights(*model, theirs, {}, heddle::Strictness::kStrict), std::runtime_error);
  const heddle::LoadReport report = heddle::load_weights(*model, theirs, {}, heddle::Strictness::kReport);
  const auto& [missing, unexpected] = report;
  EXPECT_TRUE(missing == Names{"weight"} && unexpected.size() == 2);

  heddle::SpatialAttention block(32);
  for (const std::string prefix : {"", "mid."}) {
    heddle::TensorMap checkpoint = heddle::export_weights(*block, {{"norm", {prefix + "norm"}},
                                                                   {"qkv", {prefix + "q", prefix + "k", prefix + "v"}},
                                                                   {"out", {prefix + "proj_out"}}});
    checkpoint.at(prefix + "proj_out.bias") = wave({32}, 1.0 + static_cast<double>(prefix.size()));
    prefix.empty() ? heddle::load_spatial_attention(*block, checkpoint)
                   : heddle::load_spatial_attention(*block, checkpoint, "mid");
    EXPECT_TRUE(block->out->bias.equal(checkpoint.at(prefix + "proj_out.bias")));
  }
}

void expect_two_ranks(const heddle::Ranks& ranks) {
  const Tensor own = torch::full({2}, 1.0 + ranks.rank());
  EXPECT_TRUE(ranks.size() == 2 && ranks.device().is_cpu());
  EXPECT_TRUE(ranks.sum(own).equal(torch::full({2}, 3.0)));
  EXPECT_TRUE(ranks.exchange(own).equal(torch::tensor({1.0, 2.0})));
  EXPECT_EQ(ranks.gather(std::to_string(ranks.rank())), (Names{"0", "1"}));
  EXPECT_TRUE(ranks.any(ranks.rank() == 1));
  EXPECT_THROW(ranks.require_same("the rank", std::to_string(ranks.rank())), c10::ValueError);

  torch::nn::Linear model(2, 1);
  heddle::DataParallel parallel(*model, ranks);
  parallel.backward(model(own).sum());
  EXPECT_TRUE(model->weight.grad().equal(torch::full({1, 2}, 1.5)));
  ranks.broadcast(own);
  EXPECT_TRUE(own.equal(torch::ones(2)));
}

TEST(Training, RanksMeet) {
  const heddle::Ranks alone = heddle::Ranks::from_environment(torch::kCPU);
  EXPECT_TRUE(alone.size() == 1 && !alone.group());
  static_assert(heddle::DataParallel::kDefaultBucketBytes == int64_t{25} * 1024 * 1024);
  const heddle::DataParallel idle(*torch::nn::Linear(2, 1), alone, /*bucket_bytes=*/1024);

  const c10::intrusive_ptr<c10d::Store> store = c10::make_intrusive<c10d::HashStore>();
  const auto join = [&](int rank) {
    const heddle::Ranks ranks(store, rank, 2, torch::kCPU);
    expect_two_ranks(ranks);
    const heddle::Ranks on_own_group(ranks.group(), torch::kCPU);
    EXPECT_EQ(on_own_group.rank(), rank);
  };
  std::future<void> other = std::async(std::launch::async, join, 1);
  join(0);
  other.get();
}

}  // namespace
}  // namespace released
