#include <heddle/backends/gemm/operand.h>
#include <heddle/modules/fused_linear.h>
#include <torch/nn/modules/linear.h>

#include <ostream>

namespace heddle {
namespace {

int64_t out_features_of(const FusedLinearOptions& options) {
  int64_t rows = 0;
  for (const LinearPart& part : options.parts()) rows += part.rows;
  return rows;
}

// Returns torch::nn::Linear's initial weights, which are drawn on the placement's device and in its type.
torch::nn::Linear initial_linear(const FusedLinearOptions& options) {
  const auto sizes = torch::nn::LinearOptions(options.in_features(), out_features_of(options)).bias(options.bias());
  if (!options.placement().has_device() && !options.placement().has_dtype()) return torch::nn::Linear(sizes);
  torch::nn::Linear linear(torch::nn::LinearOptions(1, 1).bias(options.bias()));
  linear->weight.set_data(at::empty({sizes.out_features(), sizes.in_features()}, options.placement()));
  if (options.bias()) linear->bias.set_data(at::empty({sizes.out_features()}, options.placement()));
  linear->reset_parameters();
  return linear;
}

}  // namespace

FusedLinearImpl::FusedLinearImpl(FusedLinearOptions settings) : options(std::move(settings)) {
  FusedLinearImpl::reset();
}

void FusedLinearImpl::reset() {
  const auto has_rows = [](const LinearPart& part) { return part.rows > 0; };
  TORCH_CHECK_VALUE(
      options.in_features() > 0 && !options.parts().empty() && std::ranges::all_of(options.parts(), has_rows),
      "FusedLinear: it needs a positive in_features, and parts that each have rows");
  const torch::nn::Linear initial = initial_linear(options);
  weight = register_parameter("weight", initial->weight);
  bias = register_parameter("bias", initial->bias, /*requires_grad=*/options.bias());
  quantize(std::exchange(options.format(), WeightFormat::kFloat));
}

void FusedLinearImpl::quantize(WeightFormat format) {
  TORCH_CHECK_VALUE(options.format() == WeightFormat::kFloat, "FusedLinear: its weight is quantized already");
  const backends::gemm::Operand encoded = backends::gemm::encode(weight.detach(), format);
  if (!encoded.is_quantized()) return;
  weight.requires_grad_(false).mutable_grad().reset();
  weight.set_data(encoded.values);
  scales = register_buffer("scales", encoded.scales);
  options.format(format);
}

void FusedLinearImpl::pretty_print(std::ostream& stream) const {
  stream << "heddle::FusedLinear(in_features=" << options.in_features() << ", out_features=" << out_features_of(options)
         << ", bias=" << (options.bias() ? "true" : "false") << ")";
}

void FusedLinearImpl::to(torch::Device device, torch::Dtype dtype, bool non_blocking) {
  if (options.format() == WeightFormat::kFloat) return Module::to(device, dtype, non_blocking);
  to(device, non_blocking);
  to(dtype, non_blocking);
}

void FusedLinearImpl::to(torch::Dtype dtype, bool non_blocking) {
  if (options.format() == WeightFormat::kFloat) return Module::to(dtype, non_blocking);
  if (bias.defined()) bias.set_data(bias.to(dtype, non_blocking));
}

// NOLINTNEXTLINE(readability-make-member-function-const): AnyModule takes no const `forward`
at::Tensor FusedLinearImpl::forward(const at::Tensor& input) { return fused_linear(input, weights()); }

LinearWeights FusedLinearImpl::weights() const {
  const Lora& lora = adapters_.lora;
  return {weight, bias, lora ? lora->update_of(options.parts()) : LoraWeights(), scales, options.format()};
}

Lora add_lora(const LoraOptions& options, const std::vector<FusedLinear>& layers) {
  std::vector<LoraImpl::Projection> projections;
  for (const FusedLinear& layer : layers) {
    for (const LinearPart& part : layer->options.parts()) projections.push_back({part, layer->options.in_features()});
  }
  Lora lora(options, std::move(projections));
  for (const FusedLinear& layer : layers) layer.ptr()->use_adapters(lora);
  return lora;
}

}  // namespace heddle
