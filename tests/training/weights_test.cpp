#include <heddle/tests/support/files.h>
#include <heddle/tests/support/targets.h>

#include <random>

namespace heddle::testing {
namespace {

void expect_same(const TensorMap& actual, const TensorMap& expected) {
  ASSERT_EQ(actual.size(), expected.size());
  for (const auto& [name, tensor] : expected) {
    EXPECT_TRUE(actual.at(name).dtype() == tensor.dtype() && actual.at(name).equal(tensor)) << name;
  }
}

class Safetensors : public ::testing::Test {
 protected:
  [[nodiscard]] TensorMap load_with(const std::string& header, size_t data_bytes) const {
    std::string bytes(8, '\0');
    bytes[0] = static_cast<char>(header.size());
    write_file(file_, bytes + header + std::string(data_bytes, '\0'));
    return load_safetensors(file_);
  }

  TemporaryFolder folder_;
  std::filesystem::path file_ = folder_ / "model.safetensors";
  TensorMap tensors_{{"transposed", torch::randn({3, 5}).t()},
                     {"half", torch::randn({7}).to(torch::kBFloat16)},
                     {"mask", torch::rand({3}) < 0.5},
                     {"scalar", torch::tensor(4L)},
                     {"empty", torch::zeros({0, 2})}};
};

TEST_F(Safetensors, ComeBackAsTheyWereSaved) {
  save_safetensors(tensors_, file_, {{"step", "7"}});
  expect_same(load_safetensors(folder_.path()), tensors_);
  EXPECT_EQ(load_safetensors_metadata(file_).at("step"), "7");
}

TEST_F(Safetensors, ComeBackFromShards) {
  save_sharded_safetensors(tensors_, folder_.path(), 20);
  expect_same(load_safetensors(folder_.path()), tensors_);
  std::filesystem::remove(folder_ / "model-00002-of-00003.safetensors");
  EXPECT_FAILS("model-00002-of-00003.safetensors: cannot be read", load_safetensors(folder_.path()));
}

TEST_F(Safetensors, AFolderGivesWhatWasSavedLast) {
  const TensorMap other{{"other", torch::ones({2})}};
  save_sharded_safetensors(tensors_, folder_.path(), 20);
  save_safetensors(other, file_);
  expect_same(load_safetensors(folder_.path()), other);
  save_sharded_safetensors(tensors_, folder_.path(), 20);
  expect_same(load_safetensors(folder_.path()), tensors_);
}

TEST_F(Safetensors, AConjugateViewIsSavedByItsValues) {
  const Tensor conjugate = torch::randn({3}, torch::kComplexFloat).conj();
  save_safetensors({{"conjugate", conjugate}}, file_);
  EXPECT_TRUE(load_safetensors(file_).at("conjugate").equal(conjugate.resolve_conj()));
}

TEST_F(Safetensors, ALyingHeaderIsRefused) {
  EXPECT_EQ(load_with(R"({"a":{"dtype":"F32","shape":[2],"data_offsets":[0,8]}})", 8).at("a").numel(), 2);
  EXPECT_FAILS("describes 8 bytes of tensors, but it holds 7",
               load_with(R"({"a":{"dtype":"F32","shape":[2],"data_offsets":[0,8]}})", 7));
  EXPECT_FAILS("needs 4000000000000 bytes",
               load_with(R"({"a":{"dtype":"F32","shape":[1000000000000],"data_offsets":[0,8]}})", 8));
  EXPECT_FAILS("impossible shape",
               load_with(R"({"a":{"dtype":"U8","shape":[4294967296,4294967296],"data_offsets":[0,0]}})", 0));
  EXPECT_FAILS("has a bad shape", load_with(R"({"a":{"dtype":"F32","shape":[-2],"data_offsets":[0,8]}})", 8));
  EXPECT_FAILS("unknown dtype 'F12'", load_with(R"({"a":{"dtype":"F12","shape":[2],"data_offsets":[0,8]}})", 8));
  EXPECT_FAILS("nested too deeply", load_with(std::string(100, '['), 0));
  write_file(file_, "version https://git-lfs.github.com/spec/v1");
  EXPECT_FAILS("not a safetensors file", load_safetensors(file_));
}

TEST_F(Safetensors, ADamagedFileIsReadOrRefusedByName) {
  save_safetensors(tensors_, file_);
  const std::string whole = read_file(file_, 1000);
  std::mt19937 random(1);
  int refused = 0;
  for (int trial = 0; trial < 300; ++trial) {
    std::string damaged = whole.substr(0, trial % 4 == 0 ? 1 + (random() % whole.size()) : whole.size());
    damaged[random() % damaged.size()] = static_cast<char>(trial % 2 == 0 ? random() : '0' + (random() % 10));
    write_file(file_, damaged);
    try {
      load_safetensors(file_);
    } catch (const std::runtime_error& error) {
      ASSERT_TRUE(std::string(error.what()).starts_with(file_.string())) << error.what();
      ++refused;
    }
  }
  EXPECT_GT(refused, 150);
}

class Weights : public ::testing::Test {
 protected:
  torch::nn::ModuleList model_{FusedAttention(FusedAttentionOptions(8, 4).num_kv_heads(2).bias(false))};
  WeightRules rules_{{"*.qkv", {"layer.*.q", "layer.*.k", "layer.*.v"}, Orientation::kInOut, {4, 2, 2}}};
  TensorMap checkpoint_{{"layer.0.q.weight", torch::randn({8, 8})},
                        {"layer.0.k.weight", torch::randn({8, 4})},
                        {"layer.0.v.weight", torch::randn({8, 4})}};
};

TEST_F(Weights, SeparateProjectionsStoredInOutArePacked) {
  load_weights(*model_, checkpoint_, rules_);
  const Tensor input = torch::randn({1, 5, 8});
  const auto project = [&](const std::string& name) {
    return input.matmul(checkpoint_.at("layer.0." + name + ".weight"));
  };
  const Tensor expected =
      multi_head_attention(project("q"), project("k"), project("v"), 4, {}, AttentionOptions().enable_gqa(true));
  EXPECT_TRUE(model_[0]->as<FusedAttention>()->forward(input).allclose(expected, 1e-4, 1e-4));
  expect_same(export_weights(*model_, rules_), checkpoint_);
}

TEST_F(Weights, TypesAreConverted) {
  model_->to(torch::kBFloat16);
  load_weights(*model_, checkpoint_, rules_);
  EXPECT_TRUE(
      model_->parameters()[0].slice(0, 0, 8).equal(checkpoint_.at("layer.0.q.weight").t().to(torch::kBFloat16)));
}

TEST_F(Weights, AMisfitIsListedAndChangesNothing) {
  const Tensor before = model_->parameters()[0].clone();
  checkpoint_["layer.0.value.weight"] = checkpoint_.extract("layer.0.v.weight").mapped();
  EXPECT_FAILS("missing: layer.0.v.weight\n  unexpected: layer.0.value.weight",
               load_weights(*model_, checkpoint_, rules_));
  EXPECT_TRUE(model_->parameters()[0].equal(before));
  EXPECT_EQ(load_weights(*model_, checkpoint_, rules_, Strictness::kReport).missing,
            std::vector<std::string>{"layer.0.v.weight"});
  checkpoint_["layer.0.k.weight"].t_();
  EXPECT_FAILS("layer.0.k.weight is [4, 8] for [8, 4]",
               load_weights(*model_, checkpoint_, rules_, Strictness::kReport));
}

}  // namespace
}  // namespace heddle::testing
