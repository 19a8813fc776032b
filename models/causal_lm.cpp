#include <heddle/heddle.h>
#include <heddle/models/adapter.h>
#include <heddle/models/adapter_loading.h>
#include <heddle/models/causal_lm.h>
#include <heddle/models/differences.h>
#include <heddle/models/generation_config.h>
#include <heddle/models/multimodal.h>
#include <heddle/models/registry.h>
#include <heddle/models/text_files.h>
#include <torch/torch.h>

namespace heddle::models {

struct CausalLMImpl::State {
  [[nodiscard]] at::Device device() const { return first_parameter.device(); }
  /// FP8 is for the GEMMs of training alone, and the rest is bfloat16.
  [[nodiscard]] at::ScalarType float_type() const { return c10::isFloat8Type(precision) ? at::kBFloat16 : precision; }

  [[nodiscard]] nlohmann::json generation_config() const {
    const auto file = text_files.find("generation_config.json");
    return file != text_files.end() ? nlohmann::json::parse(file->second) : generation_config_in(json);
  }

  /// Returns tokens as int64 on the model's device.
  [[nodiscard]] torch::Tensor placed(const torch::Tensor& tokens, int64_t least, int64_t most) const {
    TORCH_CHECK_VALUE(tokens.defined() && at::isIntegralType(tokens.scalar_type(), /*includeBool=*/false) &&
                          tokens.dim() == 2 && tokens.size(1) >= least && tokens.size(1) <= most,
                      "CausalLM: tokens must be integers [B, S] with S from ", least, " to ", most, ", but are ",
                      tokens.toString(), " ", tokens.sizes());
    return tokens.to(device(), torch::kLong);
  }

  [[nodiscard]] torch::Tensor cross_entropy(const torch::Tensor& given, const torch::Tensor& is_target,
                                            Reduction reduction) const {
    const torch::Tensor tokens = placed(given, 2, model->positions + 1);
    TORCH_CHECK_VALUE(
        !is_target.defined() || (is_target.scalar_type() == torch::kBool && is_target.sizes() == tokens.sizes()),
        "CausalLM: is_target must be bool ", tokens.sizes(), ", but is ", is_target.toString(), " ", is_target.sizes());
    const torch::Tensor targets =
        is_target.defined() ? tokens.where(is_target.to(device()), LanguageModel::kIgnored) : tokens;
    const AutocastGuard autocast(device().type(), precision);
    return model->cross_entropy(model->hidden_states(tokens.slice(1, 0, -1), {}), targets.slice(1, 1), reduction);
  }

  std::filesystem::path folder;
  nlohmann::json json;  ///< the model's config.json
  /// The `model` keys that a loaded adapter has changed. peft and `transformers` refuse what is saved with any.
  nlohmann::json settings = nlohmann::json::object();
  TextFiles text_files;
  bool ties_embeddings = false;
  at::ScalarType precision = at::kFloat;
  std::shared_ptr<LanguageModel> model;
  torch::Tensor first_parameter;
};

CausalLMImpl::CausalLMImpl(const CausalLMOptions& options) : state_(std::make_shared<State>()) {
  State& state = *state_;
  state.folder = std::filesystem::absolute(options.folder());
  TORCH_CHECK(!std::filesystem::exists(state.folder / "adapter_config.json"), "CausalLM: ", state.folder.string(),
              " holds an adapter; give its base model's folder, and the adapter's as the option `adapter`");
  state.json = read_config_file(state.folder / "config.json");
  state.text_files = read_text_files(state.folder);
  const auto config = read_config<LanguageModelConfig>(state.json);
  config->lora = options.lora();
  config->quantize = options.quantize();
  const std::optional<std::filesystem::path>& adapter = options.adapter();
  if (adapter) {
    const AdapterConfig saved = read_adapter_config(*adapter);
    config->lora = options.lora().value_or(saved.lora);
    state.settings = saved.settings;
    yaml::read(yaml::parse(saved.settings.dump(), adapter->string()),
               [&](yaml::Fields& model) { config->describe(model); });
  }
  state.ties_embeddings = config->ties_embeddings;

  const at::Device device = options.device().value_or(torch::cuda::is_available() ? at::kCUDA : at::kCPU);
  state.precision = options.precision().value_or(device.is_cuda() ? at::kBFloat16 : at::kFloat);
  state.model = register_module("model", config->build({device, state.float_type(), /*is_fresh=*/false}));
  state.model->load_pretrained(open_safetensors(state.folder));
  if (adapter) load_adapter(*state.model, *adapter);
  state.first_parameter = parameters().front();
  eval();
}

torch::Tensor CausalLMImpl::forward(const torch::Tensor& tokens) {
  LanguageModel& model = *state_->model;
  const AutocastGuard autocast(state_->device().type(), state_->precision);
  return model.logits(model.hidden_states(state_->placed(tokens, 1, model.positions), {}));
}

torch::Tensor CausalLMImpl::log_probabilities(const torch::Tensor& tokens, const torch::Tensor& is_target) {
  return torch::constant_pad_nd(-state_->cross_entropy(tokens, is_target, Reduction::kNone), {1, 0});
}

torch::Tensor CausalLMImpl::loss(const torch::Tensor& tokens, const torch::Tensor& is_target) {
  return state_->cross_entropy(tokens, is_target, Reduction::kMean);
}

std::vector<Tokens> CausalLMImpl::generate(const std::vector<Tokens>& prompts, GenerationOptions options) {
  if (options.end_tokens.empty()) options.end_tokens = end_tokens_of(state_->generation_config());
  const AutocastGuard autocast(state_->device().type(), state_->float_type());
  return models::generate(*state_->model, prompts, options);
}

GenerationOptions CausalLMImpl::generation_options(double temperature) const {
  return read_generation_config(state_->generation_config(), temperature);
}

void CausalLMImpl::save_adapter(const std::filesystem::path& folder) const {
  TORCH_CHECK_VALUE(!std::filesystem::exists(folder / "config.json"), "CausalLM: ", folder.string(),
                    " holds a model, so the adapter needs another folder");
  nlohmann::json settings = state_->settings;
  if (state_->ties_embeddings && state_->model->trainable_tokens.size() > 1) settings["tie_embeddings"] = false;
  models::save_adapter(*state_->model, folder, state_->folder.string(), settings);
}

void CausalLMImpl::save_model(const std::filesystem::path& folder, std::optional<at::ScalarType> type) const {
  const State& state = *state_;
  std::error_code absent;
  TORCH_CHECK_VALUE(!state.model->lora || !std::filesystem::equivalent(folder, state.folder, absent),
                    "CausalLM: the merged model would replace ", folder.string(), ", which the adapter needs");
  TORCH_CHECK_VALUE(!is_adapter_folder(folder), "CausalLM: ", folder.string(),
                    " holds an adapter, so the model needs another folder");
  const LazyTensors weights = merged_weights(*state.model, type);
  nlohmann::json text = text_config_of(state.json);
  text.erase("torch_dtype");
  text.erase("transformers_weights");
  text["dtype"] = c10::getDtypeNames(type.value_or(state.model->form.type())).first;
  if (CheckpointForm::text_model_of(weights).contains("lm_head.weight")) text["tie_word_embeddings"] = false;
  if (!state.settings.empty()) text[kOwnKey]["model"].update(state.settings, /*merge_objects=*/true);
  const bool differs = !settings_that_differ(*read_config<LanguageModelConfig>(text), text).children().empty();
  nlohmann::json config = with_text_config(state.json, text);
  if (differs) seal(config);

  stream_safetensors(weights, folder / "model.safetensors");
  for (const auto& [name, content] : state.text_files) write_file(folder / name, content);
  write_file(folder / "config.json", config.dump(2) + "\n");
}

AdapterOffGuard::AdapterOffGuard(const CausalLM& model) : model_(model) {
  TORCH_CHECK_VALUE(model->state_->model->lora, "AdapterOffGuard: the model has no adapter");
  TORCH_CHECK_VALUE(model->state_->settings.empty(),
                    "AdapterOffGuard: the adapter also changes the model's settings, which cannot be turned off: ",
                    model->state_->settings.dump());
  const auto turn_off = [&](bool& is_enabled) {
    if (std::exchange(is_enabled, false)) switches_.push_back(&is_enabled);
  };
  for (const auto& module : model->modules(/*include_self=*/false)) {
    if (LoraImpl* const lora = module->as<Lora>()) turn_off(lora->is_enabled);
    if (auto* const rows = module->as<TrainableTokens>()) turn_off(rows->is_enabled);
  }
}

AdapterOffGuard::~AdapterOffGuard() {
  for (bool* const is_enabled : switches_) *is_enabled = true;
}

}  // namespace heddle::models
