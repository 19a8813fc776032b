#include <heddle/tests/support/targets.h>

#ifdef HEDDLE_WITH_CUDA
#include <ATen/cuda/CUDAContextLight.h>
#endif

namespace heddle::testing {
namespace {

// The tests ask the driver, not the library, so a backend that wrongly refuses the card fails them.
int compute_capability() {
#ifdef HEDDLE_WITH_CUDA
  if (torch::cuda::is_available()) {
    const cudaDeviceProp& card = *at::cuda::getDeviceProperties(0);
    return (10 * card.major) + card.minor;
  }
#endif
  return 0;
}

void skip_unless_runnable(const Target& target) {
  torch::manual_seed(0);
  if (target.device != torch::kCUDA) return;
  if (!torch::cuda::is_available()) GTEST_SKIP() << "no GPU";
  if (target.is_flash() && compute_capability() < 80) GTEST_SKIP() << "no kernels for a GPU from Ampere on";
  if (target.backend.starts_with("sage") && compute_capability() != 90) GTEST_SKIP() << "no Hopper GPU";
}

// The allocator hands these blocks out next, so a result that a kernel leaves unwritten is NaN.
void poison_free_memory(const Tensor& like) {
  if (!like.is_cuda()) return;
  Tensors blocks;
  for (const int64_t floats : {1 << 23, 1 << 18, 1 << 18, 1 << 16, 1 << 14, 1 << 12, 1 << 10}) {
    blocks.push_back(torch::empty({floats}, like.options().dtype(torch::kInt)).fill_(-1));
  }
}

double largest(const Tensor& values) { return values.numel() == 0 ? 0 : values.abs().max().item<double>(); }

double epsilon_of(torch::ScalarType type) {
  return AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, type, "epsilon",
                                         [] { return static_cast<double>(std::numeric_limits<scalar_t>::epsilon()); });
}

void expect_group_accurate(const char* group, const Tensors& actual, const Tensors& plain, const Tensors& exact,
                           torch::ScalarType type, double factor, double least_magnitude) {
  ASSERT_EQ(actual.size(), exact.size());
  for (size_t i = 0; i < exact.size(); ++i) {
    ASSERT_EQ(actual[i].sizes(), exact[i].sizes()) << group << " " << i;
    const Tensor finite = exact[i].isfinite();
    const auto error = [&](const Tensor& values) { return torch::where(values == exact[i], 0, values - exact[i]); };
    // In float64 the formula is the exact result, so the allowance has to cover another order of sums.
    const double units = type == torch::kDouble ? 4096 : static_cast<double>(c10::elementSize(type));
    const double epsilon = std::max(epsilon_of(type), epsilon_of(actual[i].scalar_type()) / units);
    const double magnitude = std::max(largest(exact[i].masked_select(finite)), least_magnitude);
    const double allowed = (factor * largest(error(plain[i]).nan_to_num(0, 0, 0))) + (units * epsilon * magnitude);
    EXPECT_LE(largest(error(actual[i])), allowed) << group << " " << i << " of shape " << exact[i].sizes();
  }
}

}  // namespace

Tensor Target::randn(at::IntArrayRef sizes) const {
  constexpr int64_t kMargin = 256;
  const int64_t count = c10::multiply_integers(sizes);
  const Tensor buffer = torch::full({count + (2 * kMargin)}, NAN, options());
  return buffer.narrow(0, kMargin, count).view(sizes).normal_();
}

int64_t Target::widest_head() const {
  if (!is_flash()) return 512;
  return backend == "flash" && type != torch::kFloat && compute_capability() == 90 ? 512 : 256;
}

std::ostream& operator<<(std::ostream& stream, const Target& target) {
  return stream << (target.device == torch::kCUDA ? "Cuda_" : "Cpu_") << target.backend << "_" << target.type;
}

std::string target_name(const ::testing::TestParamInfo<Target>& info) { return c10::str(info.param); }

void OnTarget::SetUp() { skip_unless_runnable(GetParam()); }

void OnFlash::SetUp() { skip_unless_runnable(target_); }

std::vector<Target> every_mainloop() {
  return {{torch::kCUDA, torch::kBFloat16, "flash"},
          {torch::kCUDA, torch::kBFloat16, "flash_sm80"},
          {torch::kCUDA, torch::kFloat, "flash"}};
}

std::vector<Target> every_type() {
  std::vector<Target> targets;
  for (const torch::DeviceType device : {torch::kCPU, torch::kCUDA}) {
    for (const torch::ScalarType type : {torch::kHalf, torch::kBFloat16, torch::kFloat, torch::kDouble}) {
      targets.push_back({device, type});
    }
  }
  return targets;
}

Evaluation evaluate(const TensorFunction& function, const Tensors& inputs, Tensors incoming) {
  torch::manual_seed(1);
  poison_free_memory(inputs.front());
  const Tensors outputs = function(inputs);
  Evaluation result;
  Tensors roots;
  Tensors seeds;
  incoming.resize(outputs.size());
  for (size_t i = 0; i < outputs.size(); ++i) {
    result.outputs.push_back(outputs[i].detach());
    if (!outputs[i].requires_grad()) continue;
    torch::manual_seed(2 + i);
    if (!incoming[i].defined()) {
      incoming[i] = torch::randn(outputs[i].sizes(), outputs[i].device()).mul(32).round().div(32);
    }
    roots.push_back(outputs[i]);
    seeds.push_back(incoming[i].to(outputs[i].scalar_type()));
  }
  Tensors leaves = inputs;
  std::erase_if(leaves, [](const Tensor& input) { return !input.defined() || !input.requires_grad(); });
  poison_free_memory(inputs.front());
  if (!roots.empty()) {
    result.gradients = torch::autograd::grad(roots, leaves, seeds, /*retain_graph=*/false, /*create_graph=*/false,
                                             /*allow_unused=*/true);
  }
  result.gradients.resize(leaves.size());
  for (size_t i = 0; i < leaves.size(); ++i) {
    if (!result.gradients[i].defined()) result.gradients[i] = torch::zeros_like(leaves[i]);
  }
  return result;
}

Tensors in_float64(const Tensors& tensors) {
  Tensors copies = tensors;
  for (Tensor& tensor : copies) {
    if (!tensor.defined() || !tensor.is_floating_point()) continue;
    // A mask's lowest value hides, in whichever type.
    const Tensor lowest = torch::full({}, -INFINITY, tensor.scalar_type()).nan_to_num();
    tensor = tensor.detach()
                 .to(torch::kDouble)
                 .masked_fill(tensor == lowest, -INFINITY)
                 .requires_grad_(tensor.requires_grad());
  }
  return copies;
}

void expect_accurate(const Evaluation& actual, const Evaluation& plain, const Evaluation& exact,
                     torch::ScalarType type) {
  expect_group_accurate("output", actual.outputs, plain.outputs, exact.outputs, type, 2, 0);
  // A gradient whose terms cancel, as with one key, is measured in units of the largest gradient.
  double magnitude = 0;
  for (const Tensor& gradient : exact.gradients) magnitude = std::max(magnitude, largest(gradient));
  for (size_t i = 0; i < exact.gradients.size(); ++i) {
    SCOPED_TRACE(c10::str("input ", i, " of those that require a gradient"));
    const bool cancels = largest(exact.gradients[i]) < magnitude * 1e-6;
    expect_group_accurate("gradient", {actual.gradients.at(i)}, {plain.gradients.at(i)}, {exact.gradients[i]}, type, 3,
                          cancels ? magnitude : 0);
  }
}

void expect_accurate(const TensorFunction& actual, const TensorFunction& formula, const Tensors& inputs) {
  expect_accurate(evaluate(actual, inputs), evaluate(formula, inputs), evaluate(formula, in_float64(inputs)),
                  inputs.front().scalar_type());
}

void expect_identical(const Evaluation& actual, const Evaluation& expected) {
  ASSERT_EQ(actual.outputs.size(), expected.outputs.size());
  ASSERT_EQ(actual.gradients.size(), expected.gradients.size());
  for (size_t i = 0; i < actual.outputs.size(); ++i) {
    EXPECT_TRUE(actual.outputs[i].equal(expected.outputs[i])) << "output " << i;
  }
  for (size_t i = 0; i < actual.gradients.size(); ++i) {
    EXPECT_TRUE(actual.gradients[i].equal(expected.gradients[i])) << "gradient " << i;
  }
}

}  // namespace heddle::testing
