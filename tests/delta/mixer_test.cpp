// The convolution, the gates and the gated norm around the delta rule: as one operation, and each kernel alone.

#include <heddle/autograd/layers/delta_mixer.h>
#include <heddle/backends/delta/mixer/parts.h>
#include <heddle/tests/delta/definition.h>
#include <heddle/tests/support/operation_suite.h>

namespace heddle::testing {
namespace {

constexpr double kMixerEps = 1e-2;

/// Returns qkvz, all that the gates read, the convolution's weight and the norm's. The gradients of A_log and dt_bias
/// are a few sums whose terms cancel. In one tensor with b and a, they are measured in units of those terms.
Tensors mixer_inputs(const Target& target, const Sizes& sizes) {
  const int64_t values = sizes.value_heads * sizes.value_channels;
  const int64_t channels = (2 * sizes.key_heads * sizes.key_channels) + values;
  Tensors x{target.randn({sizes.batch, sizes.length, channels + values}),
            target.randn({(sizes.batch * sizes.length) + 1, 2 * sizes.value_heads}),
            target.randn({channels, 1, sizes.taps}).div_(2), target.randn({sizes.value_channels})};
  x[1][-1].slice(0, 0, sizes.value_heads) = torch::linspace(-3, 0, sizes.value_heads);
  for (const Tensor& input : x) input.requires_grad_();
  return x;
}

/// Returns those inputs as the mixer takes them.
Tensors unpacked(const Tensors& x) {
  const Tensors parameters = x[1][-1].chunk(2);
  return {x[0], x[1].slice(0, 0, -1).unflatten(0, x[0].sizes().slice(0, 2)), x[2], parameters[0], parameters[1], x[3]};
}

Tensors mixed(const Tensors& inputs, int64_t key_heads, const std::vector<int>& bounds = {}) {
  const Tensors x = unpacked(inputs);
  const auto wide = [&](size_t i) { return x[i].to(accumulation_type(x[0])); };
  const Tensor cu_seqlens = bounds.empty() ? Tensor() : torch::tensor(bounds, x[0].options().dtype(torch::kInt));
  return {
      autograd::run_delta_mixer({{x[0], x[1], wide(2), wide(3), wide(4), wide(5)}, {key_heads, kMixerEps, cu_seqlens}})
          .output};
}

/// Each packed sequence alone, and zeros for the tokens past them.
Tensors mixed_by_sequences(const Tensors& x, const std::vector<int>& bounds) {
  Tensors outputs;
  for (size_t n = 0; n + 1 < bounds.size(); ++n) {
    Tensors own = unpacked(x);
    for (const size_t i : {0, 1}) own[i] = own[i].slice(1, bounds[n], bounds[n + 1]);
    if (bounds[n] < bounds[n + 1]) outputs.push_back(mixer_formula(own, 1, kMixerEps));
  }
  return {torch::constant_pad_nd(torch::cat(outputs, 1), {0, 0, 0, x[0].size(1) - bounds.back()})};
}

struct MixerCase {
  static Tensors inputs(const Target& target) { return mixer_inputs(target, {7, 8, 8, 1, 1}); }
  static Tensors ours(const Tensors& x) { return mixed(x, 1, {0, 5, 7}); }
  static Tensors formula(const Tensors& x) { return mixed_by_sequences(x, {0, 5, 7}); }
};

INSTANTIATE_TYPED_TEST_SUITE_P(Cpu_Mixer, FusedOperationTest, OnCpu<MixerCase>);
INSTANTIATE_TYPED_TEST_SUITE_P(Cuda_Mixer, FusedOperationTest, OnCuda<MixerCase>);

class DeltaMixer : public OnTarget {};

INSTANTIATE_TEST_SUITE_P(Every, DeltaMixer, ::testing::ValuesIn(every_type()), target_name);

TEST_P(DeltaMixer, FollowsItsFormulaAtAnySize) {
  for (const Sizes& sizes : {Sizes{1, 8, 8, 1, 2, 2},
                             {2, 8, 8, 1, 2, 5},
                             {70, 32, 24, 2, 6, 2},
                             {19, 128, 256},
                             {9, 8, 264, 1, 1},
                             {9, 5, 7, 1, 3, 2},
                             {.length = 9, .key_channels = 8, .value_channels = 8, .batch = 2, .taps = 1},
                             {.length = 9, .key_channels = 8, .value_channels = 8, .batch = 2, .taps = 12}}) {
    SCOPED_TRACE(c10::str(sizes.length, " tokens, values of ", sizes.value_channels, ", ", sizes.taps, " taps"));
    expect_accurate([&](const Tensors& x) { return mixed(x, sizes.key_heads); },
                    [&](const Tensors& x) { return Tensors{mixer_formula(unpacked(x), sizes.key_heads, kMixerEps)}; },
                    mixer_inputs(GetParam(), sizes));
  }
}

TEST_P(DeltaMixer, StartsEachPackedSequenceAnew) {
  const std::vector<int> bounds{0, 0, 1, 3, 6, 15, 16, 16, 33, 46, 46};
  expect_accurate([&](const Tensors& x) { return mixed(x, 1, bounds); },
                  [&](const Tensors& x) { return mixed_by_sequences(x, bounds); },
                  mixer_inputs(GetParam(), {50, 8, 8}));
}

TEST_P(DeltaMixer, KeepsANanInItsOwnSequence) {
  const Tensors x = mixer_inputs(GetParam(), {40, 8, 8});
  const auto others = [&] {
    const Evaluation all = evaluate([](const Tensors& y) { return mixed(y, 1, {0, 15, 30, 40}); }, x);
    const auto outside = [](const Tensor& tokens) {
      return torch::cat({tokens.slice(1, 0, 15), tokens.slice(1, 30)}, 1);
    };
    return Evaluation{{outside(all.outputs[0])}, {outside(all.gradients[0]), outside(unpacked(all.gradients)[1])}};
  };
  const Evaluation clean = others();
  x[0].detach().slice(1, 15, 30).fill_(NAN);
  expect_identical(others(), clean);
}

TEST_P(DeltaMixer, TakesNoTokens) {
  for (const Sizes& sizes : {Sizes{3, 8, 8, 1, 2, 0}, {0, 8, 8, 1, 2, 2}}) {
    const Evaluation results = evaluate([](const Tensors& x) { return mixed(x, 1); }, mixer_inputs(GetParam(), sizes));
    EXPECT_EQ(results.outputs[0].sizes(), at::IntArrayRef({sizes.batch, sizes.length, 16}));
    for (const Tensor& gradient : results.gradients) EXPECT_FALSE(gradient.any().item<bool>());
  }
}

/// On so many tokens, a thread of each kernel takes several steps. The twins in ATen stand for the formulas.
class DeltaMixerKernels : public OnTarget {
 protected:
  static constexpr int64_t kTokens = 20011;

  static Tensor random(at::IntArrayRef sizes) { return GetParam().randn(sizes); }
  static Tensor parameter(at::IntArrayRef sizes) { return torch::randn(sizes, torch::kCUDA); }

  template <typename Struct>
  static Tensors tensors_in(const Struct& members) {
    Tensors tensors;
    backends::for_each_tensor(members, [&](const Tensor& tensor) { tensors.push_back(tensor); });
    return tensors;
  }

  template <typename Op>
  static void expect_twin(const Op::Call& call) {
    ASSERT_TRUE(backends::kWithCuda && Op::suits_kernels(call));
    const auto poison = [](Tensor& tensor) { tensor = torch::full_like(tensor, NAN); };
    typename Op::Outputs outputs = Op::compose(call);
    typename Op::Outputs incoming = outputs;
    typename Op::Inputs gradients = call;
    backends::for_each_tensor(outputs, poison);
    backends::for_each_tensor(gradients, poison);
    backends::for_each_tensor(incoming, [](Tensor& tensor) { tensor = torch::randn_like(tensor); });
    Op::forward(call, outputs);
    Op::backward(call, outputs, incoming, gradients);

    const auto twin = [&](const Op::Call& given) {
      return Evaluation{tensors_in(Op::compose(given)),
                        tensors_in(Op::compose_backward(given, outputs, incoming, given))};
    };
    typename Op::Call exact = call;
    backends::for_each_tensor(static_cast<Op::Inputs&>(exact), [](Tensor& x) { x = x.to(torch::kDouble); });
    expect_accurate({tensors_in(outputs), tensors_in(gradients)}, twin(call), twin(exact), GetParam().type);
  }
};

INSTANTIATE_TEST_SUITE_P(Every, DeltaMixerKernels,
                         ::testing::Values(Target{torch::kCUDA, torch::kBFloat16}, Target{torch::kCUDA, torch::kHalf},
                                           Target{torch::kCUDA, torch::kFloat}),
                         target_name);

TEST_P(DeltaMixerKernels, ConvolveLongRuns) {
  const backends::CausalConvolution::Inputs inputs{random({kTokens, 1112}).slice(1, 0, 1096), parameter({1096, 1, 4})};
  const Tensor lengths = torch::randint(0, 24, {1600}, torch::kCUDA);
  expect_twin<backends::CausalConvolution>({inputs, {kTokens, (lengths.cumsum(0) - lengths[0]).to(torch::kInt)}});
  expect_twin<backends::CausalConvolution>({{inputs.input.slice(0, 0, 20000), inputs.weight}, {1000}});
}

TEST_P(DeltaMixerKernels, FindTheGatesOfManyHeads) {
  expect_twin<backends::DeltaGates>({random({kTokens, 38}).mul_(10), parameter({19}), parameter({19})});
}

TEST_P(DeltaMixerKernels, NormalizeManyRows) {
  for (const int64_t width : {128, 192}) {
    const Tensor gate = random({kTokens, 4 * width}).slice(1, width);
    expect_twin<backends::GatedNorm>({{random({kTokens, 3 * width}), gate, parameter({width})}, 1e-6});
  }
}

}  // namespace
}  // namespace heddle::testing
