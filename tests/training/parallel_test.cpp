// Several ranks against one.

#include <heddle/tests/support/ranks.h>
#include <heddle/training/distributed/heartbeat.h>
#include <heddle/training/distributed/rendezvous.h>

#include <future>
#include <torch/csrc/distributed/c10d/HashStore.hpp>

namespace heddle::testing {
namespace {

struct Net : torch::nn::Module {
  explicit Net(const Target& target)
      : frozen(register_module("frozen", torch::nn::Linear(32, 32))),
        attention(register_module("attention", FusedAttentionWithLayerNorm(32, 2))),
        rare(register_module("rare", torch::nn::Linear(32, 32))),
        unused(register_module("unused", torch::nn::Linear(32, 32))) {
    to(target.device, target.type);
    freeze(*this, {"frozen"});
  }

  /// Only item 0 goes through `rare`. Attention is used twice, and recomputed.
  Tensor loss(const Tensor& batch, int64_t item) {
    const auto block = [this](const Tensor& x) { return x + std::get<0>(attention(x)); };
    const Tensor x = checkpoint_activations(block, checkpoint_activations(block, frozen(batch[item].unsqueeze(0))));
    return (item == 0 ? rare(x) : x).square().mean();
  }

  torch::nn::Linear frozen;
  FusedAttentionWithLayerNorm attention;
  torch::nn::Linear rare;
  torch::nn::Linear unused;
};

class DataParallelRanks : public OnTarget {};

INSTANTIATE_TEST_SUITE_P(Every, DataParallelRanks,
                         ::testing::Values(Target{torch::kCPU, torch::kDouble}, Target{torch::kCUDA, torch::kDouble}),
                         target_name);

TEST_P(DataParallelRanks, GiveTheGradientsOfOneRankOnTheWholeBatch) {
  const int size = GetParam().device == torch::kCPU ? 3 : 2;
  const int64_t items = 2L * size;
  const Tensor batch = GetParam().randn({items, 9, 32});
  std::vector<Net> nets;
  nets.reserve(size);
  for (int rank = 0; rank < size; ++rank) nets.emplace_back(GetParam());
  Net whole(GetParam());
  load_weights(whole, export_weights(nets[0]));
  for (int64_t item = 0; item < items; ++item) (whole.loss(batch, item) / items).backward();

  on_ranks(GetParam(), size, [&](const Ranks& ranks) {
    Net& net = nets[ranks.rank()];
    DataParallel parallel(net, ranks, /*bucket_bytes=*/1024);
    for (int step = 0; step < 3; ++step) {
      net.zero_grad();
      (net.loss(batch, ranks.rank()) / 2).backward();
      const Tensor last = net.loss(batch, size + ranks.rank()) / 2;
      step == 1 ? last.backward() : parallel.backward(last);
      if (step == 1) parallel.average();
      for (const auto& expected : whole.named_parameters()) {
        const Tensor actual = net.named_parameters()[expected.key()];
        EXPECT_TRUE(actual.equal(*expected)) << expected.key();
        ASSERT_EQ(actual.grad().defined(), expected->grad().defined()) << expected.key();
        EXPECT_TRUE(!actual.grad().defined() || actual.grad().allclose(expected->grad(), 1e-10, 1e-14))
            << expected.key();
      }
    }
  });
}

void expect_sharded_step(Net& net, ShardedAdamW& optimizer, const Ranks& ranks, const Tensor& batch,
                         const TensorMap& expected) {
  optimizer.zero_grad();
  for (const int first : {0, ranks.size()}) optimizer.backward(net.loss(batch, first + ranks.rank()) / 2);
  for (const auto& parameter : net.named_parameters()) {
    const Tensor part = optimizer.part_of(*parameter);
    const Tensor& wanted = expected.at(parameter.key());
    EXPECT_FALSE(parameter->grad().defined());
    EXPECT_EQ(part.defined() && part.grad().defined(), wanted.defined()) << parameter.key();
    EXPECT_TRUE(!wanted.defined() || optimizer.gather(*parameter, part.grad()).allclose(wanted, 1e-8, 1e-12))
        << parameter.key();
  }
  EXPECT_TRUE(optimizer.clip_and_step(0.1).allclose(expected.at("norm"), 1e-8));
}

TEST(ShardedOptimizer, RefusesAStepAfterAPlainBackwardPass) {
  torch::nn::Linear model(4, 2);
  ShardedAdamW optimizer(*model, torch::optim::AdamWOptions(0.01), Ranks());
  model(torch::ones({4})).sum().backward();
  EXPECT_THROW(optimizer.step(), c10::Error);
  EXPECT_THROW(optimizer.clip_and_step(1), c10::Error);
}

TEST_P(DataParallelRanks, WithAShardedOptimizerTakeTheStepsOfOneRankAndSaveItsCheckpoint) {
  const auto options = torch::optim::AdamWOptions(0.01).weight_decay(0.1).eps(1e-4).amsgrad(true);
  for (const int size : GetParam().device == torch::kCPU ? std::vector{2, 3, 4} : std::vector{2}) {
    const Tensor batch = GetParam().randn({2L * size, 9, 32});
    std::vector<Net> nets;
    nets.reserve(2L * size);
    for (int net = 0; net < 2 * size; ++net) nets.emplace_back(GetParam());
    Net whole(GetParam());
    load_weights(whole, export_weights(nets[0]));
    FusedAdamW plain(whole.parameters(), options);
    std::vector<TensorMap> gradients(4);
    for (TensorMap& of_step : gradients) {
      plain.zero_grad();
      for (int64_t item = 0; item < batch.size(0); ++item) (whole.loss(batch, item) / batch.size(0)).backward();
      for (const auto& parameter : whole.named_parameters()) of_step[parameter.key()] = parameter->grad();
      of_step["norm"] = plain.clip_and_step(0.1);
    }

    on_ranks(GetParam(), size, [&](const Ranks& ranks) {
      const std::filesystem::path file =
          ranks.gather(c10::str(::testing::TempDir(), "sharded-", getpid(), ".safetensors"))[0];
      {
        ShardedAdamW optimizer(nets[ranks.rank()], options, ranks, torch::kFloat, /*bucket_bytes=*/4096);
        for (const int step : {0, 1}) expect_sharded_step(nets[ranks.rank()], optimizer, ranks, batch, gradients[step]);
        save_checkpoint(file, {nets[ranks.rank()], optimizer, nullptr, ranks}, {});
      }
      std::ignore = ranks.any(false);
      Net& resumed = nets[size + ranks.rank()];
      ShardedAdamW optimizer(resumed, options, ranks);
      load_checkpoint(file, {resumed, optimizer, nullptr, ranks});
      for (const int step : {2, 3}) expect_sharded_step(resumed, optimizer, ranks, batch, gradients[step]);
      for (const auto& expected : whole.named_parameters()) {
        EXPECT_TRUE(resumed.named_parameters()[expected.key()].allclose(*expected, 1e-8, 1e-10)) << expected.key();
      }
      if (ranks.rank() == 0) std::filesystem::remove(file);
    });
  }
}

TEST(RanksOnCpu, WithShardsAddUpSmallUpdatesThat16BitWeightsLose) {
  std::array layers{torch::nn::Linear(3, 3), torch::nn::Linear(3, 3)};
  layers[0]->weight.detach().fill_(1);
  on_ranks({torch::kCPU, torch::kFloat}, 2, [&](const Ranks& ranks) {
    torch::nn::Linear& layer = layers.at(ranks.rank());
    ShardedAdamW optimizer(*layer, torch::optim::AdamWOptions(1e-3).weight_decay(0), ranks, torch::kBFloat16);
    EXPECT_EQ(layer->bias.scalar_type(), torch::kFloat);
    for (int step = 0; step < 8; ++step) {
      optimizer.zero_grad();
      optimizer.backward(layer->weight.sum());
      optimizer.step();
    }
    const Tensor master = optimizer.gather(layer->weight, optimizer.part_of(layer->weight));
    EXPECT_TRUE(master.allclose(torch::full({3, 3}, 0.992)));
    EXPECT_TRUE(layer->weight.equal(master.to(torch::kBFloat16)));

    // A fault in one rank's part ends the saving on all of them.
    if (ranks.rank() == 1) optimizer.part_of(layer->weight).detach()[0] = NAN;
    const auto save = [&] {
      save_checkpoint(::testing::TempDir() + "never.safetensors", {*layer, optimizer, nullptr, ranks}, {});
    };
    if (ranks.rank() == 1) return save();
    EXPECT_FAILS("model/weight is not finite", save());
  });
}

TEST(RanksOnCpu, MeetAfreshInAStoreThatHasOutlivedOthers) {
  const auto store = c10::make_intrusive<c10d::HashStore>();
  EXPECT_FAILS("fewer than WORLD_SIZE = 3 ranks joined", training::meet(store, 0, 3, std::chrono::seconds(0)));
  for (int attempt = 0; attempt < 2; ++attempt) {
    std::vector<std::future<int64_t>> arrivals;
    for (const int rank : {2, 1, 0}) {
      arrivals.push_back(std::async(std::launch::async, [&, rank] {
        return training::meet(store, rank, 3, std::chrono::minutes(1))->add("count", 1);
      }));
    }
    EXPECT_EQ(arrivals[0].get() + arrivals[1].get() + arrivals[2].get(), 1 + 2 + 3);
  }
}

class ContextParallel : public OnTarget {
 protected:
  using Split = std::function<Tensor(const Ranks&, const Tensors&)>;

  /// `split` gets each rank's rows of query, key and value, and the other inputs whole.
  static void check(const Split& split, const std::function<Tensor(const Tensors&)>& unsplit, const Tensors& inputs) {
    const Tensor incoming = GetParam().randn(inputs[0].sizes());
    const Deterministic deterministic;
    const Evaluation expected = evaluate([&](const Tensors& in) { return Tensors{unsplit(in)}; }, inputs, {incoming});
    // Sums over the heads that share keys or a mask are rounded in other places.
    const double tolerance = GetParam().type == torch::kDouble ? 1e-12 : 0.01;
    on_ranks(GetParam(), 2, [&](const Ranks& ranks) {
      const auto own = [&](const Tensor& tensor) { return tensor.chunk(2, 2)[ranks.rank()]; };
      Tensors leaves(inputs.size());
      for (size_t i = 0; i < inputs.size(); ++i) {
        leaves[i] = (i < 3 ? own(inputs[i]) : inputs[i]).detach().requires_grad_();
      }
      const Tensor output = split(ranks, leaves);
      output.backward(own(incoming));
      const auto expect_close = [&](const Tensor& actual, const Tensor& wanted, size_t which) {
        EXPECT_LE((actual - wanted).abs().max().item<double>(), tolerance * wanted.abs().max().item<double>()) << which;
      };
      expect_close(output, own(expected.outputs[0]), inputs.size());
      for (size_t i = 0; i < inputs.size(); ++i) {
        expect_close(i < 3 ? leaves[i].grad() : ranks.sum(leaves[i].grad()),
                     i < 3 ? own(expected.gradients[i]) : expected.gradients[i], i);
      }
    });
  }

  static Tensor leaf(at::IntArrayRef sizes) { return GetParam().randn(sizes).requires_grad_(); }
};

INSTANTIATE_TEST_SUITE_P(Every, ContextParallel,
                         ::testing::Values(Target{torch::kCPU, torch::kDouble}, Target{torch::kCUDA, torch::kBFloat16}),
                         target_name);

TEST_P(ContextParallel, EqualsUnsplitAttention) {
  // Two ranks share the middle one of three key heads.
  const auto options =
      AttentionOptions().is_causal(true).enable_gqa(true).alibi_slopes(torch::rand({6}, GetParam().device) / 8);
  check(
      [&](const Ranks& ranks, const Tensors& in) {
        return context_parallel_attention(ranks, in[0], in[1], in[2], in[3], AttentionOptions(options).sinks(in[4]));
      },
      [&](const Tensors& in) { return attention(in[0], in[1], in[2], in[3], AttentionOptions(options).sinks(in[4])); },
      {leaf({2, 6, 300, 32}), leaf({2, 3, 280, 32}), leaf({2, 3, 280, 32}), leaf({6, 300, 280}), leaf({6})});
}

TEST_P(ContextParallel, EqualsUnsplitBlockSparseAttention) {
  const Tensor layout = torch::rand({4, 19, 19}, GetParam().device) < 0.4;
  const auto options = BlockSparseAttentionFuncOptions().is_causal(true);
  check(
      [&](const Ranks& ranks, const Tensors& in) {
        return context_parallel_block_sparse_attention(ranks, in[0], in[1], in[2], layout, 16, {}, options);
      },
      [&](const Tensors& in) { return block_sparse_attention(in[0], in[1], in[2], layout, 16, {}, options); },
      {leaf({2, 4, 300, 32}), leaf({2, 4, 300, 32}), leaf({2, 4, 300, 32})});
}

TEST(RanksOnCpu, CarryValuesOfAnySize) {
  on_ranks({torch::kCPU, torch::kFloat}, 3, [](const Ranks& ranks) {
    for (const int64_t floats : {0, 1 << 20, (1 << 21) + 1}) {
      EXPECT_TRUE(ranks.sum(torch::arange(floats, torch::kFloat) * ranks.rank())
                      .equal(torch::arange(floats, torch::kFloat) * 3));
    }
    EXPECT_EQ(ranks.gather(std::string(ranks.rank(), 'x')), (std::vector<std::string>{"", "x", "xx"}));
    EXPECT_TRUE(ranks.any(ranks.rank() == 2));
    EXPECT_FALSE(ranks.any(false));
  });
}

TEST(RanksOnCpu, ThatDisagreeAllGetAnError) {
  on_ranks({torch::kCPU, torch::kFloat}, 2, [](const Ranks& ranks) {
    torch::nn::Module model;
    model.register_parameter("weight", torch::zeros({2 + ranks.rank()}));
    EXPECT_FAILS("rank 0 has weight [2] Float and rank 1 has weight [3] Float", DataParallel(model, ranks));
    const Tensor uneven = torch::zeros({1, 2, 4 + ranks.rank(), 8});
    EXPECT_FAILS("shapes must be the same on every rank", context_parallel_attention(ranks, uneven, uneven, uneven));
    const Tensor odd = torch::zeros({1, 3, 4, 8});
    EXPECT_FAILS("the 2 ranks must divide query's heads", context_parallel_attention(ranks, odd, odd, odd));
  });
}

TEST(RanksOnCpu, CompareAContextParallelCallsShapesOnlyOnce) {
  on_ranks({torch::kCPU, torch::kFloat}, 2, [](const Ranks& ranks) {
    ranks.require_same_once("the shapes", "2");
    // Rank 0 would wait for ever, if it asked the other again.
    if (ranks.rank() == 0) {
      EXPECT_NO_THROW(ranks.require_same_once("the shapes", "3"));
    }
  });
}

TEST(RanksOnCpu, NameADeadRankThoughACollectiveCallThrewFirst) {
  const auto rank_0 = [] {
    const training::Heartbeat heartbeat(c10::make_intrusive<c10d::HashStore>(), 0, 2);
    throw std::runtime_error("the remote process exited");
  };
  ::testing::internal::CaptureStderr();
  EXPECT_FAILS("the remote process exited", rank_0());
  EXPECT_TRUE(::testing::internal::GetCapturedStderr().starts_with("heddle: rank 0 stops, since rank 1 has died"));
}

}  // namespace
}  // namespace heddle::testing
