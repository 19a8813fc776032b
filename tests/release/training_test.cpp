#include <heddle/tests/release/released.h>

#include <future>
#include <torch/csrc/distributed/c10d/HashStore.hpp>

namespace released {
namespace {

TEST(Training, GradientsAreCheckedAndRecomputed) {
  const auto x = wave({1, 2, 5, 4}).to(torch::kDouble).requires_grad_();
  const heddle::GradcheckResult result = heddle::gradcheck(
      [](const auto& in) { return std::vector{heddle::attention(in[0], in[0], in[0], {}, /*dropout_p=*/0.3)}; }, {x});
  if (!result) FAIL() << result.message;
  EXPECT_TRUE(heddle::checkpoint_activations([](const Tensor& input) { return input.sin(); }, x).equal(x.sin()));
}

TEST(Training, AFastStepIsTaken) {
  heddle::FusedMlp model(8);
  heddle::freeze(*model, {"*.bias"});
  const auto loss_of = [&](const std::vector<Tensor>& batch) {
    const heddle::AutocastGuard autocast(torch::kCPU, torch::kBFloat16);
    return model(batch[0]).to(torch::kFloat).square().mean();
  };
  const auto next_batch = [] { return std::vector{wave({4, 8})}; };
  const heddle::WarmupSchedule schedule{.peak = 0.01, .warmup_steps = 1, .total_steps = 4};
  const auto before = loss_of(next_batch()).item<double>();

  heddle::FusedAdamW optimizer(model->parameters());
  heddle::CapturedStep step(model->parameters(), loss_of);
  heddle::LossScaler scaler;
  for (int64_t number = 0; number < schedule.total_steps; ++number) {
    optimizer.zero_grad();
    for (int part = 0; part < 2; ++part) step.backward(next_batch(), scaler.factor / 2);
    schedule.apply(optimizer, number);
    optimizer.clip_and_step(/*max_norm=*/1, &scaler);
  }
  EXPECT_LT(step.backward({wave({4, 8})}).item<double>(), before);
  step.release();
}

TEST(Training, APlainStepIsTaken) {
  torch::nn::Linear model(2, 2);
  heddle::FusedAdamW optimizer(model->parameters(), torch::optim::AdamWOptions(0.5).weight_decay(0));
  heddle::LossScaler scaler;
  scaler.scale(model(torch::ones(2)).sum()).backward();
  EXPECT_TRUE(scaler.unscale(model->parameters()));
  EXPECT_NEAR(heddle::clip_grad_norm(model->parameters(), 1).item<double>(), std::sqrt(6), 1e-6);
  const Tensor before = model->weight.clone();
  optimizer.step();
  EXPECT_TRUE(is_close(model->weight, before - 0.5));
  EXPECT_TRUE(heddle::plot_losses({{1, 2.0}, {3, 0.5}}, {{3, 0.5}}).starts_with("<svg"));
}

TEST(Training, CheckpointsAreSavedAndLoaded) {
  const TemporaryFolder folder;
  torch::nn::Linear model(2, 2);
  torch::optim::AdamW optimizer(model->parameters());
  heddle::LossScaler scaler;
  heddle::TrainingState state{*model, optimizer, &scaler, heddle::Ranks()};
  state.omits_frozen = true;
  heddle::Progress progress = heddle::Progress();
  progress.step = 3;
  progress.data_position = 24;
  progress.notes["by"] = "me";
  heddle::save_checkpoint(folder / "checkpoint", state, progress);
  progress = heddle::load_checkpoint(folder / "checkpoint", {*model, optimizer});
  EXPECT_TRUE(progress.step == 3 && progress.data_position == 24 && progress.notes.at("by") == "me");
}

TEST(Training, SomeoneElsesWeightsAreLoaded) {
  const TemporaryFolder folder;
  const heddle::WeightRules rules{{"qkv", {"query", "key", "value"}, heddle::Orientation::kInOut}};
  const heddle::FusedAttention theirs(8, 2);
  heddle::save_safetensors(heddle::export_weights(*theirs, rules), folder / "tuned.safetensors");
  heddle::save_sharded_safetensors(heddle::load_safetensors(folder / "tuned.safetensors"), folder / "shards", 256);
  heddle::stream_safetensors(heddle::open_safetensors(folder / "shards"), folder / "joined.safetensors");

  heddle::FusedAttention loaded(8, 2);
  heddle::FusedAttention streamed(8, 2);
  const heddle::TensorMap checkpoint = heddle::load_safetensors(folder / "shards");
  heddle::load_weights(*loaded, checkpoint, rules);
  heddle::stream_weights(*streamed, heddle::open_safetensors(folder / "joined.safetensors"), rules);
  EXPECT_TRUE(loaded->qkv->weight.equal(theirs->qkv->weight) && streamed->qkv->weight.equal(theirs->qkv->weight));
  const heddle::LoadReport report = heddle::load_weights(*loaded, checkpoint, {}, heddle::Strictness::kReport);
  EXPECT_TRUE(report.missing.size() == 2 && report.unexpected.size() == 6);

  heddle::SpatialAttention block(32);
  heddle::TensorMap autoencoder = heddle::export_weights(
      *block, {{"norm", {"mid.norm"}}, {"qkv", {"mid.q", "mid.k", "mid.v"}}, {"out", {"mid.proj_out"}}});
  autoencoder.at("mid.proj_out.bias") = wave({32});
  heddle::load_spatial_attention(*block, autoencoder, "mid");
  EXPECT_TRUE(block->out->bias.equal(wave({32})));
}

void train_on(const heddle::Ranks& ranks) {
  const Tensor own = torch::full({2}, 1.0 + ranks.rank(), ranks.device());
  torch::nn::Linear model(2, 1);
  {
    heddle::DataParallel parallel(*model, ranks);
    parallel.backward(model(own).sum());
    EXPECT_TRUE(model->weight.grad().equal(torch::full({1, 2}, 1.5)));
    model(own).sum().backward();
    parallel.average();
    EXPECT_TRUE(model->weight.grad().equal(torch::full({1, 2}, 3.0)));
  }
  heddle::ShardedAdamW optimizer(*model, torch::optim::AdamWOptions(1e-4), ranks, torch::kFloat);
  optimizer.zero_grad();
  optimizer.backward(model(own).sum());
  EXPECT_NEAR(optimizer.clip_and_step(/*max_norm=*/1).item<double>(), std::sqrt(5.5), 1e-6);
}

TEST(Training, RanksMeet) {
  EXPECT_EQ(heddle::Ranks::from_environment(torch::kCPU).size(), 1);
  const c10::intrusive_ptr<c10d::Store> store = c10::make_intrusive<c10d::HashStore>();
  const auto join = [&](int rank) { train_on(heddle::Ranks(store, rank, 2, torch::kCPU)); };
  std::future<void> other = std::async(std::launch::async, join, 1);
  join(0);
  other.get();
}

}  // namespace
}  // namespace released
