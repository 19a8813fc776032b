#include <heddle/tests/support/operation_suite.h>

namespace heddle::testing {

// Every test program links this file, and only some have a fused operation.
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(FusedOperationTest);

namespace {

// The loss's gradient is of stride 0 for the sum, and depends on the outputs for the squares.
Tensor loss_of(const Tensors& outputs) {
  Tensor loss = outputs.front().sum();
  for (const Tensor& output : outputs) loss = loss + output.square().sum();
  return loss;
}

Tensors gradients_of(const Tensor& loss, const Tensors& inputs, bool create_graph) {
  return torch::autograd::grad({loss}, inputs, {}, /*retain_graph=*/true, create_graph);
}

void expect_equal(const Tensors& actual, const Tensors& expected) { expect_identical({actual, {}}, {expected, {}}); }

}  // namespace

Tensors OperationChecks::usual_inputs() const {
  return inputs({device, device == torch::kCUDA ? torch::kBFloat16 : torch::kFloat});
}

void OperationChecks::accuracy() const {
  for (const Target& target : every_type()) {
    SCOPED_TRACE(target);
    if (target.device == device) expect_accurate(ours, formula, inputs(target));
  }
}

void OperationChecks::gradients_alone() const {
  const Tensors all = usual_inputs();
  for (const Tensor& wanted : all) {
    for (const Tensor& input : all) input.requires_grad_(input.is_same(wanted));
    expect_accurate(ours, formula, all);
  }
}

void OperationChecks::strides() const {
  const Deterministic deterministic;
  const Tensors dense = usual_inputs();
  Tensors spaced;
  for (const Tensor& input : dense) {
    spaced.push_back(torch::stack({torch::full_like(input, NAN), input.detach()}, -1).select(-1, 1).requires_grad_());
  }
  Tensors repeated;
  for (const Tensor& output : ours(dense)) repeated.push_back(output.new_ones({}).expand_as(output));
  expect_accurate(evaluate(ours, spaced, repeated), evaluate(formula, dense, repeated),
                  evaluate(formula, in_float64(dense), repeated), dense.front().scalar_type());
}

void OperationChecks::finite_differences() const {
  const Tensors exact = inputs({device, torch::kDouble});
  const GradcheckResult first = gradcheck(ours, exact);
  EXPECT_TRUE(first) << first.message;
  const auto derivatives = [](const TensorFunction& function) {
    return [&](const Tensors& x) { return gradients_of(loss_of(function(x)), x, /*create_graph=*/true); };
  };
  expect_accurate(derivatives(ours), derivatives(formula), exact);
}

void OperationChecks::create_graph() const {
  const Deterministic deterministic;
  const Tensors x = usual_inputs();
  const Tensor loss = loss_of(ours(x));
  expect_equal(gradients_of(loss, x, /*create_graph=*/true), gradients_of(loss, x, /*create_graph=*/false));
}

void OperationChecks::repetition() const {
  const Deterministic deterministic;
  const Tensors x = usual_inputs();
  const Tensor loss = loss_of(ours(x));
  const Tensors first = gradients_of(loss, x, /*create_graph=*/false);
  for (int repeat = 0; repeat < 10; ++repeat) expect_equal(gradients_of(loss, x, /*create_graph=*/false), first);
}

void OperationChecks::without_autograd() const {
  Tensors x = usual_inputs();
  torch::manual_seed(1);
  const Tensors expected = ours(x);
  {
    const c10::InferenceMode inference;
    torch::manual_seed(1);
    expect_equal(ours(x), expected);
  }
  for (Tensor& input : x) input = input.detach().to(torch::kMeta).requires_grad_();
  const Tensors outputs = ours(x);
  for (size_t i = 0; i < outputs.size(); ++i) EXPECT_EQ(outputs[i].sizes(), expected[i].sizes());
  const Tensors gradients = gradients_of(loss_of(outputs), x, /*create_graph=*/false);
  for (size_t i = 0; i < x.size(); ++i) EXPECT_EQ(gradients[i].sizes(), x[i].sizes());
}

}  // namespace heddle::testing
