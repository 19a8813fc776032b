// The kernel that computes a layer's incoming gradient writes it in FP8, where nothing else could read it.

#include <heddle/autograd/support/fused_operation.h>
#include <heddle/backends/attention/qkv_projection.h>
#include <heddle/backends/norm/residual_norm.h>
#include <heddle/tests/mlp/float8_fixture.h>
#include <torch/csrc/autograd/anomaly_mode.h>

namespace heddle::testing {
namespace {

using backends::Float8Gradient;
using backends::GradientNeeds;

/// The identity. It serves a request on every device, and leaves NaN in the floats that nobody needs.
struct Relay : backends::Operation {
  struct Inputs {
    Tensor input;
    HEDDLE_FIELDS(input)
  };
  using Settings = backends::NoSettings;
  struct Outputs {
    Tensor output;
    HEDDLE_FIELDS(output)
  };
  struct Call : Inputs, Settings {};

  static inline int served = 0;

  static bool is_fused(const Call& /*call*/) { return true; }
  static Outputs compose(const Call& call) { return {call.input.clone()}; }
  static Outputs empty_outputs(const Call& call) { return {empty_contiguous(call.input)}; }
  static void forward(const Call& call, const Outputs& outputs) { outputs.output.copy_(call.input); }
  static void backward(const Call& /*call*/, const Outputs& /*outputs*/, const Outputs& incoming,
                       const Inputs& gradients) {
    gradients.input.copy_(incoming.output);
    Float8Gradient* const float8 = Float8Gradient::of(gradients.input);
    if (float8 == nullptr) return;
    ++served;
    float8->accept(gradients.input, /*partial_rows=*/1);
    gemm::quantize(gradients.input, {float8->plain},
                   {.row_sum = float8->needs.row_sum ? float8->partial_sums[0] : Tensor()});
    if (!float8->needs.floats) gradients.input.fill_(std::numeric_limits<float>::quiet_NaN());
  }
};

const autograd::FusedOperation<Relay> kRelay("_test_relay_forward", "_test_relay_backward");

Tensor relayed(const Tensor& tensor) { return kRelay({{tensor}}).output; }

// Runs an operation's backward pass with each kind of request on one gradient, and without any.
template <typename Op>
void expect_requests_served(const typename Op::Call& call, const typename Op::Outputs& incoming,
                            const std::function<Tensor(const typename Op::Inputs&)>& chosen) {
  const auto outputs = autograd::run_forward<Op>(call);
  const auto gradients_for = [&](const std::optional<GradientNeeds>& needs) {
    const typename Op::Inputs gradients = Op::empty_gradients(static_cast<const Op::Inputs&>(call), incoming);
    if (needs) Float8Gradient::request(chosen(gradients), *needs);
    Op::backward(call, outputs, incoming, gradients);
    Tensors all{chosen(gradients)};
    backends::for_each_tensor(gradients, [&](const Tensor& gradient) {
      if (gradient.defined() && !gradient.is_same(all[0])) all.push_back(gradient);
    });
    return all;
  };
  const Tensors expected = gradients_for({});
  for (const GradientNeeds needs : {GradientNeeds{}, {.floats = true}, {.row_sum = true}, {true, true}}) {
    SCOPED_TRACE(c10::str(needs.floats ? "with floats" : "", needs.row_sum ? "with sums" : ""));
    const Tensors actual = gradients_for(needs);
    const Float8Gradient& float8 = *Float8Gradient::of(actual[0]);
    ASSERT_EQ(float8.is_accepted(), actual[0].is_cuda());
    for (size_t i = 1; i < expected.size(); ++i) {
      EXPECT_TRUE(actual[i].equal(expected[i]) || relative_error(actual[i], expected[i]) < 1e-5) << i;
    }
    EXPECT_TRUE((float8.is_accepted() && !needs.floats) || actual[0].equal(expected[0]));
    if (!float8.is_accepted()) continue;
    expect_copies_of(expected[0], {float8.plain}, gemm::kFloat8Gradient);
    if (!needs.row_sum) continue;
    EXPECT_LT(relative_error(float8.partial_sums.sum(0), as_matrix(expected[0]).sum(0, false, torch::kDouble)), 1e-5);
  }
}

/// Returns normal numbers, of which the last token's are multiplied. The sample of rows misses those.
Tensor with_outlier(const Tensor& like, double outlier) {
  Tensor numbers = torch::randn_like(like);
  as_matrix(numbers)[-1].mul_(outlier);
  return numbers;
}

backends::Rotary::Settings rotation_of(const Tensor& tokens, int64_t pairs, bool interleaved) {
  if (pairs == 0) return {.epsilon = 1e-6};
  const Tensor angles = torch::randn({1, 1, tokens.size(1), pairs}, tokens.device());
  return {angles.cos(), angles.sin(), interleaved, 1e-6};
}

TEST_P(Float8, TheNormsBackwardPassWritesWhatQuantizingItsGradientWould) {
  using Op = backends::ResidualNorm;
  const auto update_of = [](const Op::Inputs& gradients) { return gradients.update; };
  for (const auto& [tokens, width] : {std::pair{1, 16}, {67, 1040}, {is_gpu() ? 700 : 2, 4096}}) {
    for (const auto& [type, outlier] : {std::pair{torch::kFloat, 1.}, {torch::kFloat, 1e4}, {torch::kBFloat16, 1e4}}) {
      SCOPED_TRACE(c10::str(tokens, " x ", width, " in ", type, " with ", outlier));
      const Tensor update = normal({2, tokens, width});
      const Tensor stream = torch::randn_like(update, type);
      const Op::Outputs incoming{with_outlier(stream, outlier), {torch::randn_like(stream)}};
      Op::Call call{{{stream, normal({width}).to(torch::kFloat)}, update},
                    {{.epsilon = 1e-6, .subtracts_mean = false}}};
      expect_requests_served<Op>(call, incoming, update_of);
      call.of_norm.subtracts_mean = true;
      call.norm.bias = torch::randn_like(call.norm.weight);
      call.dropout_p = 0.25;
      call.dropout_seed = torch::full({1}, 7, stream.options().dtype(torch::kLong));
      expect_requests_served<Op>(call, incoming, update_of);
      call.norm.weight = call.gate = normal({2, 1, width}).to(torch::kFloat);
      expect_requests_served<Op>(call, incoming, update_of);
      if (type == torch::kFloat) continue;
      expect_requests_served<backends::Norm>({{stream, normal({width})}, call.of_norm}, {incoming.sum},
                                             [](const auto& gradients) { return gradients.input; });
    }
  }
}

TEST_P(Float8, QkNormsBackwardPassWritesWhatQuantizingItsGradientWould) {
  using Op = backends::QkvAttention;
  for (const auto& [width, pairs, is_gated, has_norm] : {std::tuple{64, 32, false, true},
                                                         {80, 16, true, true},
                                                         {256, 32, true, false},
                                                         {40, 0, false, true},
                                                         {16, 8, true, true}}) {
    for (const double outlier : {1., 1e4}) {
      SCOPED_TRACE(c10::str(pairs, " pairs of ", width, is_gated ? ", gated" : "", " with ", outlier));
      const Tensor qkv = normal({is_gpu() ? 67 : 2, 39, (is_gated ? 16L : 10L) * width});
      const auto weight = [&, on = has_norm, size = width] { return on ? normal({size}).to(torch::kFloat) : Tensor(); };
      Op::Call call{{qkv, {}, weight(), weight()},
                    {{6, 2, is_gated}, rotation_of(qkv, pairs, outlier > 1), causal_attention()}};
      call.attention.band.left = 1;  // An outlier then stays among the last tokens.
      expect_requests_served<Op>(call, {with_outlier(qkv.slice(2, 0, 6L * width), outlier)},
                                 [](const auto& gradients) { return gradients.qkv; });
    }
  }
}

TEST_P(Float8, TheRotationsBackwardPassWritesWhatQuantizingItsGradientWould) {
  for (const auto& [width, pairs, has_lora, has_bias] :
       {std::tuple{64, 32, false, false}, {80, 16, true, true}, {256, 128, false, true}, {40, 12, false, false}}) {
    for (const double outlier : {1., 1e4}) {
      SCOPED_TRACE(c10::str(pairs, " pairs of ", width, " with ", outlier));
      const auto parameter = [](bool is_on, at::IntArrayRef sizes) {
        return is_on ? master(sizes).detach() : Tensor();
      };
      const Tensor input = normal({3, tokens_ / 3, 48});
      const backends::Linear::Layer layer{parameter(true, {6L * width, 48}),
                                          parameter(has_bias, {6L * width}),
                                          parameter(has_lora, {8, 48}),
                                          parameter(has_lora, {6L * width, 8}),
                                          {},
                                          {.is_on = true, .trains_weight = true}};
      const backends::QkvProjection::Call call{{input, {}, {}, layer},
                                               {4, 1, {}, rotation_of(input, pairs, outlier > 1)}};
      const auto outputs = autograd::run_forward<backends::QkvProjection>(call);
      const Tensor gradient = with_outlier(outputs.projected.output, outlier);
      const auto actual = backends::Operation::empty_gradients<backends::QkvProjection::Inputs>(call, outputs);
      backends::QkvProjection::backward(call, outputs, {{gradient}}, actual);

      const Tensor rotated = gradient.unflatten(2, {6, width}).transpose(1, 2).slice(1, 0, 5);
      backends::Rotary::backward(backends::Rotary::Call{{rotated}, call.rotary}, backends::Rotary::Outputs{},
                                 backends::Rotary::Outputs{rotated}, backends::Rotary::Inputs{rotated});
      const auto expected = backends::Operation::empty_gradients<backends::Linear::Inputs>({input, layer}, outputs);
      backends::Linear::backward({{input, layer}}, outputs.projected, {gradient}, expected);
      EXPECT_TRUE(actual.input.equal(expected.input) && actual.layer.weight.values.equal(expected.layer.weight.values));
      EXPECT_TRUE(!has_lora || actual.layer.lora_b.equal(expected.layer.lora_b));
      EXPECT_TRUE(!has_bias || relative_error(actual.layer.bias, expected.layer.bias) < 1e-5);
    }
  }
}

TEST_P(Float8, ALayerMakesTheSameOfAGradientThatItIsGivenInFloat8) {
  const Tensors x{normal({tokens_, width_}).requires_grad_(),
                  master({hidden_, width_}),
                  master({hidden_}),
                  master({width_, hidden_}),
                  master({width_}),
                  master({8, width_}),
                  master({hidden_, 8})};
  x[0].detach()[3].mul_(100);  // The activation's rows then differ in their scales.
  const std::array<std::function<Tensor(const Tensors&)>, 3> layers{
      [](const Tensors& in) { return fused_linear(in[0], {in[1], in[2]}); },
      [](const Tensors& in) { return fused_linear(in[0], {in[1].detach(), {}, {in[5], in[6]}}); },
      [](const Tensors& in) { return fused_mlp(in[0], {in[1], in[2]}, {in[3], in[4]}, Activation::kRelu, false); }};
  for (const auto& layer : layers) {
    const auto gradients = [&](bool is_relayed) {
      const AutocastGuard autocast(GetParam().device, gemm::kFloat8);
      const Tensor output = is_relayed ? relayed(layer(x)) : layer(x);
      Tensors found = torch::autograd::grad({output.square().sum()}, x, {}, false, false, /*allow_unused=*/true);
      std::erase_if(found, [](const Tensor& gradient) { return !gradient.defined(); });
      return Evaluation{{}, found};
    };
    Relay::served = 0;
    expect_identical(gradients(true), gradients(false));
    EXPECT_EQ(Relay::served, 1);
  }
}

TEST_P(Float8, AGradientThatAnythingElseCanReadStaysInFloats) {
  const Tensor x = normal({tokens_, width_}).requires_grad_();
  const Tensor weight = master({hidden_, width_});
  // Each case takes the layer's output, and runs a backward pass that gives the output's gradient if it sees that.
  const auto loss_of = [](const Tensor& y) { return relayed(y).sum(); };
  const std::map<std::string, std::function<Tensor(Tensor)>> cases{
      {"a hook",
       [&](Tensor y) {
         Tensor seen;
         y.register_hook([&](const Tensor& gradient) { seen = gradient; });
         loss_of(std::exchange(y, {})).backward();
         return seen;
       }},
      {"retain_grad",
       [&](const Tensor& y) {
         y.retain_grad();
         loss_of(y).backward();
         return y.grad();
       }},
      {"grad", [&](const Tensor& y) { return torch::autograd::grad({loss_of(y)}, {y, x})[0]; }},
      {"a second reader",
       [&](const Tensor& y) {
         (loss_of(y) + loss_of(y)).backward();
         return Tensor();
       }},
      {"a second root",
       [&](const Tensor& y) {
         torch::autograd::backward({loss_of(y), y}, {{}, torch::ones_like(y)});
         return Tensor();
       }},
      {"anomaly mode", [&](const Tensor& y) {
         const Tensor loss = loss_of(y);
         torch::autograd::AnomalyMode::set_enabled(true);
         loss.backward();
         torch::autograd::AnomalyMode::set_enabled(false);
         return Tensor();
       }}};
  const AutocastGuard autocast(GetParam().device, gemm::kFloat8);
  for (const auto& [name, run_case] : cases) {
    Relay::served = 0;
    const Tensor seen = run_case(fused_linear(x, {weight}));
    EXPECT_EQ(Relay::served, 0) << name;
    EXPECT_TRUE(!seen.defined() || seen.eq(1).all().item<bool>()) << name;
  }
  ActivationBudget budget(GetParam().device, {.bytes = 0});
  const Tensor loss = [&] {
    const ActivationBudget::Guard guard(budget);
    return loss_of(fused_linear(x, {weight}));
  }();
  loss.backward();
  EXPECT_EQ(Relay::served, 1);
  EXPECT_TRUE(x.grad().isfinite().all().item<bool>() && weight.grad().isfinite().all().item<bool>());
}

}  // namespace
}  // namespace heddle::testing
