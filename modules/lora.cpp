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

LoraImpl::LoraImpl(LoraOptions settings, std::vector<Projection> projections)
    : options(std::move(settings)), projections_(std::move(projections)) {
  LoraImpl::reset();
}

void LoraImpl::reset() {
  modules::validate(options);
  std::vector<std::string> names;
  for (const auto& [part, in_features] : projections_) {
    TORCH_CHECK_VALUE(std::ranges::count(names, part.name) == 0, "Lora: two projections are named '", part.name, "'");
    names.push_back(part.name);
  }
  const std::vector<std::string> targets = options.targets().value_or(names);
  for (const std::string& target : targets) {
    TORCH_CHECK_VALUE(std::ranges::count(names, target) > 0, "Lora: the target '", target,
                      "' is none of this module's projections: ", c10::Join(", ", names));
  }
  for (const auto& [part, in_features] : projections_) {
    if (std::ranges::count(targets, part.name) == 0) continue;
    const torch::nn::Linear a(torch::nn::LinearOptions(in_features, options.rank()).bias(false));
    const torch::nn::Linear b(torch::nn::LinearOptions(options.rank(), part.rows).bias(false));
    b->weight.detach().zero_();
    using Members = std::vector<std::pair<std::string, std::shared_ptr<torch::nn::Module>>>;
    register_module(part.name, torch::nn::ModuleDict(Members{{"lora_A", a.ptr()}, {"lora_B", b.ptr()}}));
  }
}

void LoraImpl::pretty_print(std::ostream& stream) const { modules::print(stream, options); }

// The parts' A are stacked, and their B lie along a diagonal, so that two GEMMs serve all of them.
LoraWeights LoraImpl::update_of(const std::vector<LinearPart>& parts) const {
  const auto adapters = named_children();
  std::vector<at::Tensor> all_a;
  std::vector<at::Tensor> all_b;
  for (const LinearPart& part : parts) {
    const auto* const adapter = adapters.find(part.name);
    const std::vector<at::Tensor> matrices = adapter != nullptr ? (*adapter)->parameters() : std::vector<at::Tensor>();
    if (adapter != nullptr) all_a.push_back(matrices.at(0));
    all_b.push_back(adapter != nullptr ? matrices.at(1) : parameters().front().new_empty({part.rows, 0}));
  }
  if (all_a.empty()) return {};
  const double scale = options.alpha_or_default() / static_cast<double>(options.rank());
  const auto is_like_first = [&](const at::Tensor& b) { return b.sizes() == all_b[0].sizes(); };
  return {all_a.size() == 1 ? all_a[0] : at::cat(all_a), (all_b.size() == 1 ? all_b[0] : at::block_diag(all_b)) * scale,
          is_training() ? options.dropout() : 0, std::ranges::all_of(all_b, is_like_first) ? std::ssize(all_b) : 1};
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
