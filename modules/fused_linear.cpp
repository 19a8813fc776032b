#include <heddle/autograd/support/autocast.h>
#include <heddle/backends/gemm/operand.h>
#include <heddle/modules/fused_linear.h>
#include <torch/nn/modules/linear.h>

#include <cmath>
#include <ostream>

namespace heddle {
namespace {

thread_local WeightFormat guarded_format = WeightFormat::kFloat;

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

// Returns a matrix as the layer stores it, on the layer's device.
backends::gemm::Operand encoded_for(const FusedLinearImpl& layer, const at::Tensor& matrix) {
  const std::array sizes{out_features_of(layer.options), layer.options.in_features()};
  TORCH_CHECK_VALUE(matrix.sizes() == sizes, "FusedLinear: its weight is ", at::IntArrayRef(sizes), ", but got ",
                    matrix.sizes());
  return backends::gemm::encode(matrix.detach().to(layer.weight.device()), layer.options.format());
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
  if (guarded_format != WeightFormat::kFloat) return reset_to_zeros(guarded_format);
  const torch::nn::Linear initial = initial_linear(options);
  weight = register_parameter("weight", initial->weight);
  bias = register_parameter("bias", initial->bias, /*requires_grad=*/options.bias());
  quantize(std::exchange(options.format(), WeightFormat::kFloat));
}

void FusedLinearImpl::reset_to_zeros(WeightFormat format) {
  const int64_t rows = out_features_of(options);
  const auto shapes = backends::gemm::encode(at::empty({rows, options.in_features()}, at::kMeta), format);
  const auto register_zeros = [&](const char* name, const at::Tensor& like) {
    return register_parameter(name, at::zeros(like.sizes(), options.placement().dtype(like.scalar_type())),
                              /*requires_grad=*/false);
  };
  const double bound = 1 / std::sqrt(options.in_features());  // torch::nn::Linear's
  weight = register_zeros("weight", shapes.values);
  bias = register_parameter(
      "bias", options.bias() ? at::empty({rows}, options.placement()).uniform_(-bound, bound) : at::Tensor(),
      /*requires_grad=*/options.bias());
  scales = register_zeros("scales", shapes.scales);
  options.format(format);
}

void FusedLinearImpl::quantize(WeightFormat format) {
  TORCH_CHECK_VALUE(options.format() == WeightFormat::kFloat, "FusedLinear: its weight is quantized already");
  const backends::gemm::Operand encoded = backends::gemm::encode(weight.detach(), format);
  if (!encoded.is_quantized()) return;
  weight.requires_grad_(false).mutable_grad().reset();
  weight.set_data(encoded.values);
  scales = register_parameter("scales", encoded.scales, /*requires_grad=*/false);
  options.format(format);
}

at::Tensor FusedLinearImpl::float_weight() const {
  const backends::gemm::Operand stored(weight.detach(), scales, options.format());
  return stored.is_quantized() ? stored.to(at::kFloat) : stored.values;
}

void FusedLinearImpl::set_weight(const at::Tensor& matrix) const {
  const backends::gemm::Operand encoded = encoded_for(*this, matrix);
  weight.detach().copy_(encoded.values);
  if (encoded.is_quantized()) scales.copy_(encoded.scales);
}

bool FusedLinearImpl::holds(const at::Tensor& matrix) const {
  const backends::gemm::Operand encoded = encoded_for(*this, matrix);
  return weight.equal(encoded.values.to(weight.scalar_type())) &&
         (!encoded.is_quantized() || scales.equal(encoded.scales));
}

// LibTorch would take a saved tensor's bytes for those of the parameter's type.
void FusedLinearImpl::load(torch::serialize::InputArchive& archive) {
  at::Tensor saved_scales;
  const bool is_saved_quantized = archive.try_read("scales", saved_scales);
  TORCH_CHECK_VALUE(is_saved_quantized == scales.defined(), "FusedLinear: the saved weight is ",
                    is_saved_quantized ? "quantized, but this one is not; quantize the layer before loading it"
                                       : "not quantized, but this one is; quantize the layer after loading it");
  Module::load(archive);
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
  if (const auto fixed = fixed_.lock()) return *fixed;
  const Lora& lora = adapters_.lora;
  TORCH_CHECK_VALUE(lora || !adapters_.are_needed,
                    "FusedLinear: it has lost its adapters in clone(), which keeps them only where the layers and "
                    "their Lora are direct children of one module, whose reset() calls add_lora");
  return {weight, bias, lora && lora->is_enabled ? lora->update_of(options.parts()) : LoraWeights(), scales,
          options.format()};
}

QuantizeGuard::QuantizeGuard(WeightFormat format) : previous_(std::exchange(guarded_format, format)) {}

QuantizeGuard::~QuantizeGuard() { guarded_format = previous_; }

FixedWeightsGuard::FixedWeightsGuard(torch::nn::Module& module) {
  const auto fix = [&](torch::nn::Module& part) {
    FusedLinearImpl* const layer = part.as<FusedLinear>();
    if (layer == nullptr || !layer->fixed_.expired()) return;
    LinearWeights weights = layer->weights();
    std::vector matrices{&weights.bias, &weights.lora.down, &weights.lora.up};
    if (weights.format == WeightFormat::kFloat) matrices.push_back(&weights.weight);
    for (at::Tensor* matrix : matrices) {
      if (matrix->defined()) *matrix = matrix->to(autograd::autocast_type(*matrix));
    }
    layer->fixed_ = weights_.emplace_back(std::make_shared<const LinearWeights>(std::move(weights)));
  };
  fix(module);
  for (const auto& part : module.modules(/*include_self=*/false)) fix(*part);
}

std::map<std::string, const FusedLinearImpl*> quantized_layers(const torch::nn::Module& module) {
  std::map<std::string, const FusedLinearImpl*> layers;
  const auto add = [&](const std::string& prefix, const FusedLinearImpl* layer) {
    if (layer != nullptr && layer->options.format() != WeightFormat::kFloat) layers[prefix] = layer;
  };
  add("", module.as<FusedLinear>());
  for (const auto& child : module.named_modules("", /*include_self=*/false)) {
    add(child.key() + ".", child.value()->as<FusedLinear>());
  }
  return layers;
}

Lora add_lora(const LoraOptions& options, const std::vector<FusedLinear>& layers) {
  std::vector<LoraImpl::Projection> projections;
  for (const FusedLinear& layer : layers) {
    for (const LinearPart& part : layer->options.parts()) projections.push_back({part, layer->options.in_features()});
  }
  Lora lora(options, std::move(projections));
  for (const FusedLinear& layer : layers) {
    layer.ptr()->adapters_.lora = lora;
    layer.ptr()->adapters_.are_needed = true;
  }
  return lora;
}

}  // namespace heddle
