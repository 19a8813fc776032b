#include <heddle/autograd/saved/host_memory.h>
#include <heddle/tests/support/targets.h>
#include <torch/csrc/autograd/utils/lambda_post_hook.h>

namespace heddle::testing {
namespace {

constexpr int64_t kStackWidth = 32;
constexpr int64_t kStackTokens = 150;
constexpr int64_t kNoBudget = 1LL << 40;

/// Three blocks with dropout, and a loss. Where the CPU drops an update in ATen, the sum after it cannot be recomputed,
/// so LoRA's blocks drop none.
struct BlockStack : torch::nn::Module {
  BlockStack(NormPlacement placement, bool has_lora, NormType norm = NormType::kRms, int64_t width = kStackWidth) {
    auto attention = FusedAttentionOptions(width, 2).causal(true).dropout(0.1).rotary(RotaryOptions());
    auto mlp = FusedMlpOptions().gated(has_lora);
    if (has_lora) {
      attention.lora(LoraOptions().rank(8).dropout(0.2)).qk_norm(NormType::kRms);
      mlp.lora(LoraOptions().rank(8).dropout(0.2));
    }
    const auto block = TransformerBlockOptions(attention).mlp(mlp).norm_placement(placement).norm_type(norm).dropout(
        has_lora ? 0 : 0.1);
    for (int i = 0; i < 3; ++i) blocks.emplace_back(register_module(std::to_string(i), TransformerBlock(block)));
    head = register_parameter("head", torch::empty({64, width}));
    for (const Tensor& parameter : parameters()) {
      if (parameter.dim() == 2) parameter.detach().normal_(0, 0.1);
    }
    if (has_lora) freeze_all_but_lora(*this);
  }

  Tensor loss(const Tensor& input, const BatchLayout& batch = {}) {
    Residual x{input};
    for (TransformerBlock& block : blocks) x = block->forward_residual(x, {}, {}, batch);
    return linear_cross_entropy(x.sum(), head,
                                torch::ones({input.size(0), input.size(1)}, input.options().dtype(torch::kLong)));
  }

  [[nodiscard]] Tensors trained() const {
    Tensors all = parameters();
    std::erase_if(all, [](const Tensor& parameter) { return !parameter.requires_grad(); });
    return all;
  }

  std::vector<TransformerBlock> blocks;
  Tensor head;
};

class Budget : public OnTarget {
 protected:
  static Tensor input() { return torch::randn({2, kStackTokens, kStackWidth}, GetParam().device).requires_grad_(); }

  static Tensor forward(BlockStack& stack, const Tensor& x, ActivationBudget* budget, const BatchLayout& batch = {}) {
    const AutocastGuard autocast(GetParam().device, GetParam().type);
    std::optional<ActivationBudget::Guard> guard;
    if (budget != nullptr) guard.emplace(*budget);
    return stack.loss(x, batch);
  }

  /// Returns the loss, the generator's next number, and the gradients of two micro-batches.
  static Tensors step(BlockStack& stack, const Tensor& x, ActivationBudget* budget, const BatchLayout& batch = {}) {
    torch::manual_seed(1);
    stack.zero_grad();
    x.mutable_grad().reset();
    Tensor loss;
    for (int i = 0; i < 2; ++i) (loss = forward(stack, x, budget, batch)).backward();
    Tensors results{loss.detach(), torch::rand({1}, GetParam().device), x.grad()};
    for (const Tensor& parameter : stack.trained()) results.push_back(parameter.grad());
    return results;
  }

  static void expect_close(const Tensors& actual, const Tensors& expected, double tolerance) {
    ASSERT_EQ(actual.size(), expected.size());
    for (size_t i = 0; i < actual.size(); ++i) {
      EXPECT_LE((actual[i] - expected[i]).norm().item<double>(), tolerance * expected[i].norm().item<double>()) << i;
    }
  }
};

INSTANTIATE_TEST_SUITE_P(Every, Budget,
                         ::testing::Values(Target{torch::kCPU, torch::kFloat}, Target{torch::kCPU, torch::kBFloat16},
                                           Target{torch::kCUDA, torch::kBFloat16}),
                         target_name);

TEST_P(Budget, EveryPlanGivesTheSameBitsUnderDropout) {
  const Deterministic deterministic;
  const torch::Device device = GetParam().device;
  for (const auto& [placement, has_lora] : {std::pair{NormPlacement::kPre, true},
                                            {NormPlacement::kPre, false},
                                            {NormPlacement::kPost, false},
                                            {NormPlacement::kSandwich, true}}) {
    BlockStack stack(placement, has_lora, has_lora ? NormType::kRms : NormType::kLayer);
    stack.to(device);
    const Tensor x = input();
    const BatchLayout batch = has_lora ? BatchLayout::packed({100, 7, 193}, device) : BatchLayout();
    const Tensors expected = step(stack, x, nullptr, batch);
    for (const ActivationBudgetOptions& options : {ActivationBudgetOptions{.bytes = 400'000, .offloads = true},
                                                   {.offloads = true},
                                                   {.bytes = 100'000, .offloads = true, .prefers_offloading = true},
                                                   {.offloads = false, .recomputes_attention = true}}) {
      SCOPED_TRACE(
          c10::str(static_cast<int>(placement), " ", has_lora, " ", options.bytes, options.recomputes_attention));
      ActivationBudget budget(device, options);
      expect_close(step(stack, x, &budget, batch), expected, 0);
      EXPECT_GT(budget.savings().elementwise, 0);
    }
  }
}

TEST_P(Budget, PiecesOfTokensChangeOnlyTheRounding) {
  for (const bool has_lora : {false, true}) {
    BlockStack stack(NormPlacement::kPre, has_lora, NormType::kLayer);
    stack.to(GetParam().device);
    const Tensor x = input();
    ActivationBudget budget(GetParam().device, {.offloads = true, .piece_bytes = 1});
    expect_close(step(stack, x, &budget), step(stack, x, nullptr), GetParam().type == torch::kFloat ? 1e-5 : 2e-2);
  }
}

TEST_P(Budget, GivesUpTheCheapestFirstAndNoMoreThanItMust) {
  BlockStack stack(NormPlacement::kPre, /*has_lora=*/false);
  stack.to(GetParam().device);
  const Tensor x = input();
  const auto savings_under = [&](int64_t bytes) {
    ActivationBudget budget(GetParam().device, {.bytes = bytes, .offloads = true});
    forward(stack, x, &budget);
    return budget.savings();
  };
  const auto total = [](const ActivationSavings& of) {
    return of.elementwise + of.gemms + of.attention + of.offloaded;
  };
  EXPECT_EQ(total(savings_under(kNoBudget)), 0);
  const ActivationSavings all = savings_under(0);
  ASSERT_TRUE(all.elementwise > 0 && all.gemms > 0 && all.attention == 0 && all.offloaded > 0);

  const int64_t largest = x.numel() * 4 * static_cast<int64_t>(c10::elementSize(GetParam().type));
  for (const int64_t excess :
       {all.elementwise / 2, all.elementwise + (all.gemms / 2), total(all) - (all.offloaded / 2)}) {
    const ActivationSavings some = savings_under(total(all) - excess);
    EXPECT_GE(total(some), excess);
    EXPECT_LT(total(some), excess + largest);
    EXPECT_EQ(some.gemms > 0, excess > all.elementwise);
    EXPECT_EQ(some.offloaded > 0, excess > all.elementwise + all.gemms);
  }

  ActivationBudget eager_to_offload(GetParam().device,
                                    {.bytes = all.gemms, .offloads = true, .prefers_offloading = true});
  forward(stack, x, &eager_to_offload);
  EXPECT_EQ(eager_to_offload.savings().offloaded, all.offloaded);
  EXPECT_EQ(eager_to_offload.savings().gemms, 0);
}

TEST_P(Budget, KeepsAutogradsRules) {
  const Deterministic deterministic;
  BlockStack stack(NormPlacement::kPre, /*has_lora=*/false);
  stack.to(GetParam().device);
  const Tensor x = input();
  ActivationBudget budget(GetParam().device, {.offloads = true});
  const Tensor loss = forward(stack, x, &budget);
  EXPECT_FAILS("no second derivative", torch::autograd::grad({loss}, {x}, {}, true, /*create_graph=*/true));
  const Tensors first = torch::autograd::grad({loss}, {x}, {}, /*retain_graph=*/true);
  expect_close(torch::autograd::grad({loss}, {x}), first, 0);
  EXPECT_FAILS("a second time", loss.backward());

  const Tensor stale = forward(stack, x, &budget);
  stack.blocks[0]->mlp->as<FusedMlp>()->expand->weight.detach().zero_();
  EXPECT_FAILS("modified by an inplace operation", stale.backward());
}

TEST_P(Budget, DoesNotRecomputeWhatTheCallerHasChangedInPlace) {
  FusedLinear first(FusedLinearOptions(kStackWidth, kStackWidth));
  FusedLinear second(FusedLinearOptions(kStackWidth, kStackWidth));
  first->to(GetParam().device);
  second->to(GetParam().device);
  const Tensor x = input();
  const auto gradient = [&](int64_t bytes) {
    ActivationBudget budget(GetParam().device, {.bytes = bytes, .offloads = false});
    const ActivationBudget::Guard guard(budget);
    Tensor y = second(first(x).add_(1));
    y = first(y);
    return torch::autograd::grad({y.sum()}, {second->weight});
  };
  expect_close(gradient(0), gradient(kNoBudget), 0);
}

// A hook on a weight's accumulator sees whether autograd was given a gradient to add.
TEST_P(Budget, WeightGradientsAccumulateInTheGemmUnderRecomputation) {
  FusedMlp mlp(kStackWidth);
  mlp->to(GetParam().device);
  const Tensor x = input();
  const Tensor& weight = mlp->expand->weight;
  ActivationBudget budget(GetParam().device, {});
  const std::function<Tensor(const Tensor&)> plain = [&](const Tensor& in) { return mlp(mlp(in)); };
  const std::function<Tensor(const Tensor&)> budgeted = [&](const Tensor& in) {
    const ActivationBudget::Guard guard(budget);
    return plain(in);
  };
  const std::function<Tensor(const Tensor&)> checkpointed = [&](const Tensor& in) {
    return checkpoint_activations(plain, in);
  };
  plain(x).sum().backward();
  const Tensor once = weight.grad().clone();

  const auto accumulator = torch::autograd::impl::grad_accumulator(weight);
  bool was_given = false;
  accumulator->add_post_hook(
      std::make_unique<torch::autograd::utils::LambdaPostHook>([&](const Tensors& outputs, const Tensors& inputs) {
        was_given = was_given || inputs[0].defined();
        return outputs;
      }));
  budgeted(x).sum().backward();
  checkpointed(x).sum().backward();
  EXPECT_FALSE(was_given);
  expect_close({weight.grad()}, {3 * once}, 1e-5);
}

TEST_P(Budget, HostCopiesSpanSlabsAndReuseThem) {
  const Tensor first = torch::randn({700}, GetParam().device);
  const Tensor second = torch::randn({300}, GetParam().device);
  autograd::HostMemory host(first.device(), /*slab_bytes=*/1024);
  const auto sent = [&](const Tensor& tensor) {
    autograd::HostCopy copy = host.allocate(static_cast<int64_t>(tensor.nbytes()));
    host.send(tensor.storage(), host.current_stream(), copy);
    return copy;
  };
  const auto fetched = [&](const autograd::HostCopy& copy, const Tensor& like) {
    return like.new_empty({0}).set_(host.fetch(copy, static_cast<int64_t>(like.nbytes()))->storage());
  };
  autograd::HostCopy of_first = sent(first);
  const autograd::HostCopy of_second = sent(second);
  EXPECT_TRUE(fetched(of_first, first).equal(first));
  const void* const start = of_first[0].const_data_ptr();
  of_first.clear();
  EXPECT_EQ(std::ranges::count(sent(-first), start, [](const Tensor& part) { return part.const_data_ptr(); }), 1);
  EXPECT_TRUE(fetched(of_second, second).equal(second));
}

TEST_F(OnFlash, CudaGraphsReplayABudgetThatOffloads) {
  const Deterministic deterministic;
  BlockStack stack(NormPlacement::kPre, /*has_lora=*/true, NormType::kRms, 256);
  stack.to(torch::kCUDA);
  const auto three_steps = [&](ActivationBudget* budget) {
    torch::manual_seed(1);
    CapturedStep step(stack, [&](const Batch& batch) {
      const AutocastGuard autocast(torch::kCUDA, torch::kBFloat16);
      std::optional<ActivationBudget::Guard> guard;
      if (budget != nullptr) guard.emplace(*budget);
      return stack.loss(batch[0]);
    });
    Tensors results;
    for (int i = 0; i < 3; ++i) {
      stack.zero_grad();
      results.push_back(step.backward({torch::randn({8, 2048, 256}, torch::kCUDA)}));
      for (const Tensor& parameter : stack.trained()) results.push_back(parameter.grad().clone());
    }
    EXPECT_EQ(step.graphs(), 1U);
    return results;
  };
  ActivationBudget budget(torch::kCUDA, {});
  expect_identical({three_steps(&budget)}, {three_steps(nullptr)});
  EXPECT_GT(budget.savings().offloaded, 0);
}

TEST(ActivationBudget, RefusesBadOptions) {
  EXPECT_FAILS("bytes must be at least 0", ActivationBudget(torch::kCPU, {.bytes = -1}));
  EXPECT_FAILS("piece_bytes must be positive", ActivationBudget(torch::kCPU, {.piece_bytes = 0}));
  EXPECT_FAILS("must be the CPU or a GPU", ActivationBudget(torch::kMeta, {}));
}

TEST(DryRun, CountsAModelThatNoMachineHoldsAndWhatABudgetSaves) {
  constexpr int64_t kWide = 1 << 16;
  constexpr int64_t kTokens = 1 << 20;
  torch::manual_seed(1);
  const Tensor next_draw = torch::rand({3});
  torch::manual_seed(1);
  {
    DryRun dry_run(torch::kCUDA);
    FusedMlp mlp(FusedMlpOptions(kWide).bias(false));
    const int64_t weights = 8 * kWide * kWide * 4;
    EXPECT_EQ(dry_run.bytes(), weights);
    const Tensor x = torch::empty({kTokens, kWide});
    const auto saved_under = [&](int64_t bytes) {
      ActivationBudget budget(torch::kCPU, {.bytes = bytes, .offloads = true, .piece_bytes = kNoBudget * 8});
      const ActivationBudget::Guard guard(budget);
      const int64_t before = dry_run.bytes();
      Tensor y = mlp(x);
      y = mlp(y);
      return (dry_run.bytes() - before) / static_cast<int64_t>(x.nbytes());
    };
    // Each MLP has an output, and a hidden tensor and an activation of four times that size.
    EXPECT_EQ(saved_under(kNoBudget * 8), 18);
    EXPECT_EQ(saved_under(0), 10);
    EXPECT_FAILS("another one has not ended", DryRun(torch::kCPU));
  }
  EXPECT_TRUE(torch::rand({3}).equal(next_draw));
  EXPECT_EQ(torch::ones({1 << 20}).sum().item<float>(), 1 << 20);
  const DryRun bounded(torch::kCPU, /*max_tensor_bytes=*/1000);
  EXPECT_THROW(torch::empty({1000}), c10::OutOfMemoryError);
}

}  // namespace
}  // namespace heddle::testing
