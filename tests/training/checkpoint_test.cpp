#include <heddle/tests/support/files.h>
#include <heddle/tests/support/targets.h>

#include <random>

namespace heddle::testing {
namespace {

struct SmallRun {
  explicit SmallRun(torch::Device device = torch::kCPU, int64_t width = 16)
      : model(FusedAttentionOptions(width, 2).dropout(0.3)),
        optimizer(model->parameters(), torch::optim::AdamWOptions(0.1).amsgrad(true)) {
    model->to(device);
  }

  Tensor step() {
    optimizer.zero_grad();
    const Tensor input = torch::randn({2, 5, model->options.embed_dim()}).to(model->qkv->weight.device());
    const Tensor loss = model(input).square().mean();
    scaler.scale(loss).backward();
    if (scaler.unscale(model->parameters())) optimizer.step();
    return loss.detach();
  }

  TrainingState state() { return {*model, optimizer, &scaler}; }

  FusedAttention model;
  FusedAdamW optimizer;
  LossScaler scaler{.growth_interval = 2};
};

class Resuming : public OnTarget {};

INSTANTIATE_TEST_SUITE_P(Every, Resuming,
                         ::testing::Values(Target{torch::kCPU, torch::kFloat}, Target{torch::kCUDA, torch::kFloat}),
                         target_name);

TEST_P(Resuming, GoesOnBitForBit) {
  const Deterministic deterministic;
  const TemporaryFolder folder;
  SmallRun unbroken(GetParam().device);
  for (int step = 0; step < 3; ++step) unbroken.step();
  save_checkpoint(folder / "saved", unbroken.state(), {3, 6, {{"note", "kept"}}});
  const Tensor expected = torch::stack({unbroken.step(), unbroken.step(), unbroken.step()});

  SmallRun resumed(GetParam().device);
  const Progress progress = load_checkpoint(folder / "saved", resumed.state());
  EXPECT_EQ(std::tuple(progress.step, progress.data_position, progress.notes.at("note")), std::tuple(3, 6, "kept"));
  EXPECT_TRUE(torch::stack({resumed.step(), resumed.step(), resumed.step()}).equal(expected));
  EXPECT_EQ(resumed.scaler.factor, 8 * LossScaler().factor);
}

TEST(Checksum, TellsApartTypesShapesAndValuesButNotStrides) {
  const Tensor tensor = torch::arange(6, torch::kInt).view({2, 3});
  EXPECT_EQ(checksum_of(tensor.t().contiguous().t()), checksum_of(tensor));
  for (const Tensor& other : {tensor.view(torch::kFloat), tensor.view({3, 2}), tensor.clamp_max(4)})
    EXPECT_NE(checksum_of(other), checksum_of(tensor));
}

TEST_P(Resuming, NeedsEveryValueOfAFrozenParameterInAnyFloatType) {
  const TemporaryFolder folder;
  torch::manual_seed(0);
  const Tensor base = torch::randn({1100, 1000});  // more than one chunk of the digest
  Tensor changed = base.clone();
  changed[1099][998] += 0.25;
  torch::nn::Module model;
  const Tensor frozen = model.register_parameter("frozen", base.clone(), /*requires_grad=*/false);
  torch::optim::AdamW optimizer(std::vector{model.register_parameter("trained", torch::ones(1))});
  const TrainingState state{.model = model, .optimizer = optimizer, .omits_frozen = true};
  using Types = std::pair<at::ScalarType, at::ScalarType>;
  for (const auto& [saved, loaded] :
       {Types{at::kFloat, at::kFloat}, {at::kFloat, at::kHalf}, {at::kBFloat16, at::kFloat}}) {
    frozen.set_data(base.to(GetParam().device, saved));
    save_checkpoint(folder / "saved", state, {1});
    EXPECT_LT(std::filesystem::file_size(folder / "saved"), 20'000);
    frozen.set_data(changed.to(loaded));
    EXPECT_FAILS("the frozen frozen is not the one", load_checkpoint(folder / "saved", state));
    frozen.set_data(base.to(loaded));
    EXPECT_EQ(load_checkpoint(folder / "saved", state).step, 1);
  }
}

TEST_P(Resuming, KeepsAParameterThatTrainedBeforeItWasFrozen) {
  const TemporaryFolder folder;
  SmallRun run(GetParam().device);
  run.step();
  freeze(*run.model, {"qkv.weight"});
  save_checkpoint(folder / "saved", {.model = *run.model, .optimizer = run.optimizer, .omits_frozen = true}, {});
  SmallRun resumed(GetParam().device);
  load_checkpoint(folder / "saved", resumed.state());
  EXPECT_TRUE(resumed.model->qkv->weight.equal(run.model->qkv->weight));
}

class Checkpoints : public ::testing::Test {
 protected:
  Checkpoints() {
    run_.step();
    save_checkpoint(file_, run_.state(), {1, 2});
  }

  TemporaryFolder folder_;
  std::filesystem::path file_ = folder_ / "checkpoint.safetensors";
  SmallRun run_;
};

TEST_F(Checkpoints, AreNotOverwrittenByValuesThatAreNotFinite) {
  run_.model->qkv->bias.detach()[3] = NAN;
  EXPECT_FAILS("is not written, since model/qkv.bias is not finite", save_checkpoint(file_, run_.state(), {2, 4}));
  EXPECT_EQ(load_checkpoint(file_, run_.state()).step, 1);
}

TEST_F(Checkpoints, WithAnyByteOfTheirTensorsChangedAreRefusedAndChangeNothing) {
  const std::string whole = read_file(file_, 1 << 20);
  const size_t header_end = whole.find("}}") + 16;
  const Tensor before = run_.model->qkv->weight.detach().add_(1).clone();
  std::mt19937 random(1);
  for (int trial = 0; trial < 100; ++trial) {
    std::string damaged = whole;
    const size_t position = header_end + (random() % (whole.size() - header_end));
    trial % 4 == 0 ? damaged.resize(position) : void(++damaged[position]);
    write_file(file_, damaged);
    EXPECT_FAILS(file_.string(), load_checkpoint(file_, run_.state()));
  }
  EXPECT_TRUE(run_.model->qkv->weight.equal(before));
}

TEST_F(Checkpoints, WithAnyTypeOrShapeChangedInTheirHeaderAreDamaged) {
  const TensorMap tensors = load_safetensors(file_);
  const Metadata metadata = load_safetensors_metadata(file_);
  for (const auto& [name, tensor] : tensors) {
    const Tensor retyped = tensor.view(tensor.element_size() == 1   ? torch::kChar
                                       : tensor.element_size() == 4 ? torch::kInt
                                                                    : torch::kUInt64);
    for (const Tensor& changed : {retyped, tensor.unsqueeze(0)}) {
      TensorMap damaged = tensors;
      damaged[name] = changed;
      save_safetensors(damaged, file_, metadata);
      EXPECT_FAILS("it is damaged", load_checkpoint(file_, run_.state())) << name;
    }
  }
}

TEST_F(Checkpoints, OfAnotherKindAreNamed) {
  SmallRun wider(torch::kCPU, 32);
  EXPECT_FAILS("qkv.bias is [48] for [96]", load_checkpoint(file_, wider.state()));
  save_safetensors(export_weights(*run_.model), file_);
  EXPECT_FAILS("it is no checkpoint", load_checkpoint(file_, run_.state()));
  save_safetensors({}, file_, {{"heddle_checkpoint", "99"}});
  EXPECT_FAILS("its format is version 99", load_checkpoint(file_, run_.state()));
}

TEST_F(Checkpoints, OfVersion1Open) {
  save_safetensors({{"model/weight", torch::full({1}, 2.0)},
                    {"optimizer/weight/exp_avg", torch::full({1}, 0.5)},
                    {"optimizer/weight/exp_avg_sq", torch::full({1}, 0.25)},
                    {"optimizer/weight/step", torch::tensor(6L)},
                    {"progress/step", torch::tensor(7L)},
                    {"progress/data_position", torch::tensor(56L)},
                    {"scaler/factor", torch::tensor(512.0, torch::kDouble)},
                    {"scaler/good_steps", torch::tensor(3L)}},
                   file_, {{"heddle_checkpoint", "1"}, {"notes/by", "hand"}, {"checksum", "11820032332046887611"}});
  torch::nn::Module model;
  const Tensor weight = model.register_parameter("weight", torch::zeros({1}));
  FusedAdamW optimizer(model.parameters());
  EXPECT_EQ(load_checkpoint(file_, {model, optimizer, &run_.scaler}).data_position, 56);
  EXPECT_EQ(weight.item<float>(), 2);
  EXPECT_EQ(run_.scaler.factor, 512);
  const auto& moments =
      dynamic_cast<torch::optim::AdamWParamState&>(*optimizer.state().at(weight.unsafeGetTensorImpl()));
  EXPECT_EQ(std::tuple(moments.step(), moments.exp_avg().item<float>(), moments.exp_avg_sq().item<float>()),
            std::tuple(6, 0.5, 0.25));

  // Version 1's checksum does not cover types.
  const TensorMap tensors = load_safetensors(file_);
  for (const auto& [name, tensor] : tensors) {
    TensorMap damaged = tensors;
    damaged[name] = tensor.view(tensor.element_size() == 4 ? torch::kInt : torch::kUInt64);
    save_safetensors(damaged, file_, load_safetensors_metadata(file_));
    EXPECT_FAILS("it is damaged", load_checkpoint(file_, {model, optimizer, &run_.scaler})) << name;
  }
}

}  // namespace
}  // namespace heddle::testing
