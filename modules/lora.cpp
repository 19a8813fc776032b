#include <heddle/modules/lora.h>
#include <heddle/modules/support/options.h>
#include <torch/nn/modules/container/moduledict.h>
#include <torch/nn/modules/linear.h>

namespace heddle {

void describe(yaml::Fields& fields, LoraOptions& options) {
  modules::describe_size(fields, "rank", options.rank());
  fields.optional("alpha", options.alpha());
  fields.check(options.alpha().value_or(1) > 0, "alpha", "must be positive");
  fields.optional("dropout", options.dropout());
  fields.check(options.dropout() >= 0 && options.dropout() < 1, "dropout", "must be in [0, 1)");
  fields.optional("targets", options.targets());
  const std::optional<std::vector<std::string>>& targets = options.targets();
  fields.check(!targets || !targets->empty(), "targets", "must name a projection, or be left out");
}

LoraImpl::LoraImpl(LoraOptions settings, std::vector<Part> parts)
    : options(std::move(settings)), parts_(std::move(parts)) {
  LoraImpl::reset();
}

void LoraImpl::reset() {
  modules::validate(options);
  std::vector<std::string> names;
  std::ranges::transform(parts_, std::back_inserter(names), &Part::name);
  const std::vector<std::string> targets = options.targets().value_or(names);
  for (const std::string& target : targets) {
    TORCH_CHECK_VALUE(std::ranges::count(names, target) > 0, "Lora: the target '", target,
                      "' is none of this module's projections: ", c10::Join(", ", names));
  }
  for (const Part& part : parts_) {
    if (std::ranges::count(targets, part.name) == 0) continue;
    const torch::nn::Linear down(torch::nn::LinearOptions(part.inputs, options.rank()).bias(false));
    const torch::nn::Linear up(torch::nn::LinearOptions(options.rank(), part.outputs).bias(false));
    up->weight.detach().zero_();
    using Members = std::vector<std::pair<std::string, std::shared_ptr<torch::nn::Module>>>;
    register_module(part.name, torch::nn::ModuleDict(Members{{"lora_A", down.ptr()}, {"lora_B", up.ptr()}}));
  }
}

void LoraImpl::pretty_print(std::ostream& stream) const { modules::print(stream, options); }

// The parts' A are stacked, and their B lie along a diagonal, so that two GEMMs serve all of them.
LoraWeights LoraImpl::update_of(const std::string& weight) const {
  const auto adapters = named_children();
  std::vector<at::Tensor> downs;
  std::vector<at::Tensor> ups;
  for (const Part& part : parts_) {
    if (part.weight != weight) continue;
    const auto* const adapter = adapters.find(part.name);
    const std::vector<at::Tensor> matrices = adapter != nullptr ? (*adapter)->parameters() : std::vector<at::Tensor>();
    if (adapter != nullptr) downs.push_back(matrices.at(0));
    ups.push_back(adapter != nullptr ? matrices.at(1) : parameters().front().new_empty({part.outputs, 0}));
  }
  if (downs.empty()) return {};
  const double scale = options.alpha_or_default() / static_cast<double>(options.rank());
  return {downs.size() == 1 ? downs[0] : at::cat(downs), (ups.size() == 1 ? ups[0] : at::block_diag(ups)) * scale,
          is_training() ? options.dropout() : 0};
}

void freeze_all_but_lora(torch::nn::Module& model) {
  const auto is_adapters = [](const auto& parameter) {
    return parameter.key().ends_with("lora_A.weight") || parameter.key().ends_with("lora_B.weight");
  };
  auto parameters = model.named_parameters();
  TORCH_CHECK_VALUE(std::ranges::any_of(parameters.items(), is_adapters),
                    "freeze_all_but_lora: none of the model's modules has the option `lora`");
  for (auto& parameter : parameters) {
    if (!is_adapters(parameter)) parameter->requires_grad_(false).mutable_grad().reset();
  }
}

}  // namespace heddle
