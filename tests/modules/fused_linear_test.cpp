// The linear layer: its adapters, its 16-bit copies, and how its gradients accumulate.

#include <ATen/record_function.h>
#include <heddle/tests/support/targets.h>
#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/utils/lambda_post_hook.h>

namespace heddle::testing {
namespace {

/// Counts the calls of an ATen operator whose first argument has a given shape, in all threads.
class OperatorCalls {
 public:
  OperatorCalls(const char* name, at::IntArrayRef sizes) {
    wanted = {name, sizes.vec()};
    count = 0;
    const auto record = [](const at::RecordFunction& call) -> std::unique_ptr<at::ObserverContext> {
      if (wanted.first == call.name() && call.inputs()[0].toTensor().sizes() == wanted.second) ++count;
      return nullptr;
    };
    handle_ = at::addGlobalCallback(at::RecordFunctionCallback(record).needsInputs(true));
  }
  OperatorCalls(const OperatorCalls&) = delete;
  OperatorCalls& operator=(const OperatorCalls&) = delete;
  ~OperatorCalls() { at::removeCallback(handle_); }

  static inline std::atomic<int> count;

 private:
  static inline std::pair<std::string, std::vector<int64_t>> wanted;
  at::CallbackHandle handle_;
};

/// A block and an output layer with float32 weights, under autocast to the target's type. No two matrices have one
/// shape.
class LinearLayers : public OnTarget {
 protected:
  void SetUp() override {
    OnTarget::SetUp();
    if (IsSkipped()) return;
    model_ = torch::nn::ModuleList(block_, head_);
    model_->to(GetParam().device);
  }

  Tensor tokens() { return torch::randn({2, 12, 32}, GetParam().device); }

  Tensor loss_of(const Tensor& x) {
    const AutocastGuard autocast(GetParam().device, GetParam().type);
    return head_(block_(x), torch::arange(24, GetParam().device).view({2, 12}));
  }

  Tensor qkv_weight() { return block_->named_parameters()["attention.qkv.weight"]; }

  static void expect_close(const Tensor& actual, const Tensor& expected) {
    EXPECT_LT((actual - expected).norm().item<double>(), 1e-5 * expected.norm().item<double>());
  }

  TransformerBlock block_{TransformerBlockOptions(FusedAttentionOptions(32, 2).causal(true).rotary(RotaryOptions()))};
  LinearCrossEntropy head_{32, 40};
  torch::nn::ModuleList model_{nullptr};
};

INSTANTIATE_TEST_SUITE_P(Every, LinearLayers,
                         ::testing::Values(Target{torch::kCPU, torch::kFloat}, Target{torch::kCPU, torch::kBFloat16},
                                           Target{torch::kCUDA, torch::kFloat}, Target{torch::kCUDA, torch::kBFloat16}),
                         target_name);

TEST_P(LinearLayers, SeeEveryChangeOfAWeightEvenInsideOneAutocastGuard) {
  const Tensor x = tokens();
  torch::optim::SGD sgd(model_->parameters(), 0.5);
  const AutocastGuard autocast(GetParam().device, GetParam().type);
  const std::vector<std::function<void()>> changes{[&] { sgd.step(); }, [&] { qkv_weight().data().mul_(3); },
                                                   [&] { qkv_weight().set_data(torch::randn_like(qkv_weight())); }};
  for (const std::function<void()>& change : changes) {
    const Tensor before = block_(x);
    before.square().mean().backward();
    change();
    const Tensor after = block_(x);
    EXPECT_FALSE(after.equal(before));
    EXPECT_TRUE(after.equal(block_->clone()->as<TransformerBlock>()->forward(x)));
  }
}

TEST_P(LinearLayers, SeeAChangeOfAWeightWithoutGradientsToo) {
  const Tensor x = tokens();
  const torch::NoGradGuard no_grad;
  const AutocastGuard autocast(GetParam().device, GetParam().type);
  const Tensor before = block_(x);
  qkv_weight().data().mul_(3);
  EXPECT_FALSE(block_(x).equal(before));
  EXPECT_TRUE(block_(x).equal(block_->clone()->as<TransformerBlock>()->forward(x)));
}

TEST_P(LinearLayers, RoundAWeightOnceForBothPasses) {
  if (GetParam().type == torch::kFloat) GTEST_SKIP() << kDoesNotApply << "nothing is rounded";
  const Tensor x = tokens().requires_grad_();
  const OperatorCalls copies("aten::copy_", qkv_weight().sizes());
  const Tensor loss = loss_of(x);
  EXPECT_EQ(OperatorCalls::count, 1);
  torch::autograd::grad({loss}, {x});
  EXPECT_EQ(OperatorCalls::count, 1);
}

TEST_P(LinearLayers, AddMicroBatchesUpWithoutAPassOfAutograds) {
  const Deterministic deterministic;
  const Tensors parameters = model_->parameters();
  const Tensors batches{tokens(), tokens(), tokens()};
  Tensors expected =
      torch::autograd::grad({loss_of(batches[0]) + loss_of(batches[1]) + loss_of(batches[2])}, parameters);
  loss_of(batches[0]).backward();
  {
    const OperatorCalls sums("aten::add_", qkv_weight().sizes());
    loss_of(batches[1]).backward();
    torch::autograd::backward({loss_of(batches[2])}, {}, false, false, parameters);
    EXPECT_EQ(OperatorCalls::count, 0);
  }
  for (size_t i = 0; i < parameters.size(); ++i) expect_close(parameters[i].grad(), expected[i]);
}

TEST_P(LinearLayers, LeaveTheSumAloneWhereAutogradWould) {
  const Deterministic deterministic;
  const Tensor x = tokens().requires_grad_();
  loss_of(x).backward();
  const Tensor first = qkv_weight().grad().clone();
  expect_close(torch::autograd::grad({loss_of(x)}, {qkv_weight()})[0], first);
  torch::autograd::backward({loss_of(x)}, {}, false, false, {x});
  EXPECT_TRUE(qkv_weight().grad().equal(first));
}

TEST_P(LinearLayers, ShowEachMicroBatchsGradientToHooks) {
  const Deterministic deterministic;
  const Tensor x = tokens();
  loss_of(x).backward();
  const Tensor first = qkv_weight().grad().clone();

  // DataParallel's hooks are of this kind. They read the sum.
  Tensor seen;
  const auto accumulator = torch::autograd::impl::grad_accumulator(qkv_weight());
  accumulator->add_post_hook(
      std::make_unique<torch::autograd::utils::LambdaPostHook>([&](const Tensors& outputs, const Tensors& /*inputs*/) {
        seen = qkv_weight().grad().clone();
        return outputs;
      }));
  loss_of(x).backward();
  expect_close(seen, 2 * first);

  qkv_weight().register_hook([](const Tensor& gradient) { return 10 * gradient; });
  loss_of(x).backward();
  expect_close(qkv_weight().grad(), 12 * first);
}

TEST(FusedLinear, AddsItsPartsAdaptersAndItsCloneHasItsOwn) {
  FusedMlp mlp(FusedMlpOptions(4, 3).gated(true).lora(LoraOptions(2).alpha(2).targets(std::vector<std::string>{"up"})));
  const auto copy = std::dynamic_pointer_cast<FusedMlpImpl>(mlp->clone());
  const Tensor x = torch::randn({5, 4});
  const Tensor plain = torch::linear(x, mlp->expand->weight, mlp->expand->bias);
  const TensorMap own = export_weights(*copy);
  const Tensor update = x.mm(own.at("lora.up.lora_A.weight").t()).mm(own.at("lora.up.lora_B.weight").normal_().t());
  EXPECT_TRUE(copy->expand(x).allclose(plain + torch::cat({torch::zeros({5, 3}), update}, 1), 1e-5, 1e-6));
  EXPECT_TRUE(mlp->expand(x).allclose(plain, 1e-5, 1e-6));

  EXPECT_FAILS("parts that each have rows", FusedLinear(4, 0));
  EXPECT_FAILS("two projections are named 'linear'", add_lora({}, {FusedLinear(4, 2), FusedLinear(2, 4)}));
  EXPECT_FAILS("has scales, but its format is kFloat", fused_linear(x, {.weight = x, .scales = x}));
}

TEST(FusedLinear, RefusesToRunWhereACloneHasLostItsAdapters) {
  const Tensor x = torch::randn({5, 4});
  FusedMlp mlp(FusedMlpOptions(4, 3));
  const Lora lora = add_lora(LoraOptions(2), {mlp->expand});
  EXPECT_FAILS("lost its adapters in clone()", mlp->clone()->as<FusedMlp>()->forward(x));
  EXPECT_FAILS("lost its adapters in clone()", mlp->expand->clone()->as<FusedLinear>()->forward(x));
}

TEST(FusedLinear, IsCutIntoQueriesAndKeysWithItsAdapters) {
  FusedAttention module(
      options_from_yaml<FusedAttentionOptions>(yaml::parse("{embed_dim: 8, num_heads: 2, lora: {}}")));
  for (const Tensor& parameter : module->parameters()) parameter.detach().normal_(0, 0.2);
  const Tensor x = torch::randn({1, 5, 8});
  EXPECT_TRUE(module->forward(x, {}, /*memory=*/x).allclose(module(x), 1e-5, 1e-6));
}

}  // namespace
}  // namespace heddle::testing
