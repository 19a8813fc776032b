#include <heddle/heddle.h>
#include <heddle/models/adapter.h>
#include <heddle/models/adapter_files.h>
#include <heddle/models/causal_lm.h>
#include <heddle/models/generation.h>
#include <heddle/models/generation_config.h>
#include <heddle/models/registry.h>
#include <heddle/models/saving.h>
#include <torch/torch.h>

namespace heddle::models {

struct CausalLMImpl::State {
  [[nodiscard]] at::Device device() const { return first_parameter.device(); }
  /// FP8 is for the GEMMs of training alone, and the rest is bfloat16.
  [[nodiscard]] at::ScalarType float_type() const { return c10::isFloat8Type(precision) ? at::kBFloat16 : precision; }

  /// Returns tokens as int64 on the model's device.
  [[nodiscard]] torch::Tensor placed(const torch::Tensor& tokens, int64_t least, int64_t most) const {
    TORCH_CHECK_VALUE(tokens.defined() && at::isIntegralType(tokens.scalar_type(), /*includeBool=*/false) &&
                          tokens.dim() == 2 && tokens.size(1) >= least && tokens.size(1) <= most,
                      "CausalLM: tokens must be integers [B, S] with S from ", least, " to ", most, ", but are ",
                      tokens.toString(), " ", tokens.sizes());
    // On a GPU the embedding's kernel checks the range, with no wait.
    if (tokens.is_cpu()) {
      const torch::Tensor strays = tokens.masked_select((tokens < 0) | (tokens.to(torch::kLong) >= config->vocab_size));
      TORCH_CHECK_VALUE(strays.numel() == 0, "CausalLM: tokens, padding too, must be from 0 to ",
                        config->vocab_size - 1, ", but one is ", strays[0].item());
    }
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
  ModelFiles files;
  nlohmann::json generation_config;
  std::unique_ptr<LanguageModelConfig> config;
  nlohmann::json changed_settings;  ///< the `model` keys of a loaded adapter, if they differ from its base model's
  Tokens adapter_end_tokens;
  std::string base_checksum;  ///< Taken at loading, since the base model's files may change while an adapter trains.
  at::ScalarType precision = at::kFloat;
  std::shared_ptr<LanguageModel> model;
  torch::Tensor first_parameter;
};

CausalLMImpl::CausalLMImpl(const CausalLMOptions& options) : state_(std::make_shared<State>()) {
  State& state = *state_;
  state.folder = std::filesystem::absolute(options.folder());
  TORCH_CHECK(!std::filesystem::exists(state.folder / kAdapterConfigFile), "CausalLM: ", state.folder.string(),
              " holds an adapter; give its base model's folder, and the adapter's as the option `adapter`");
  state.files = {read_model_config(state.folder), read_text_files(state.folder)};
  state.generation_config = state.files.text_files.contains(kGenerationConfigFile)
                                ? read_config_file(state.folder / kGenerationConfigFile)
                                : generation_config_in(state.files.source);
  state.config = read_config<LanguageModelConfig>(state.files.source);
  LanguageModelConfig& config = *state.config;
  const auto describe = [&](yaml::Fields& model) { config.describe(model); };
  yaml::read({}, describe);  // Reading a section settles the sizes that follow from others.
  config.lora = options.lora();
  config.quantize = options.quantize();
  const std::optional<std::filesystem::path>& adapter = options.adapter();
  AdapterNotes notes;
  if (adapter) {
    const AdapterConfig saved = read_adapter_config(*adapter);
    notes = saved.notes;
    config.positions = notes.positions.value_or(config.positions);
    const std::string of_base = settings_of(config).dump();
    config.lora = options.lora().value_or(saved.lora);
    yaml::read(yaml::parse(saved.settings.dump(), adapter->string()), describe);
    if (settings_of(config).dump() != of_base) state.changed_settings = saved.settings;
  }
  state.adapter_end_tokens = notes.end_tokens;
  if (!notes.end_tokens.empty()) {
    state.generation_config = with_end_tokens(state.generation_config, notes.end_tokens);
    state.files.text_files[kGenerationConfigFile] = state.generation_config.dump(2) + "\n";
  }

  const at::Device device = options.device().value_or(torch::cuda::is_available() ? at::kCUDA : at::kCPU);
  state.precision = options.precision().value_or(device.is_cuda() ? at::kBFloat16 : at::kFloat);
  state.model = register_module("model", config.build({device, state.float_type(), /*is_fresh=*/false}));
  state.model->load_pretrained(open_safetensors(state.folder));
  if (adapter) {
    unfreeze_saved_modules(*state.model, *adapter);
    load_adapter(*state.model, state.folder, *adapter);
  }
  if (config.lora) state.base_checksum = notes.base_checksum ? *notes.base_checksum : checksum_of_weights(state.folder);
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
  if (options.end_tokens.empty()) options.end_tokens = end_tokens_of(state_->generation_config);
  const AutocastGuard autocast(state_->device().type(), state_->float_type());
  return models::generate(*state_->model, prompts, options);
}

GenerationOptions CausalLMImpl::generation_options(double temperature) const {
  return read_generation_config(state_->generation_config, temperature);
}

void CausalLMImpl::save_adapter(const std::filesystem::path& folder) const {
  TORCH_CHECK_VALUE(!std::filesystem::exists(folder / kConfigFile), "CausalLM: ", folder.string(),
                    " holds a model, so the adapter needs another folder");
  models::save_adapter(*state_->model, *state_->config, state_->files.source, state_->folder.string(),
                       state_->base_checksum, state_->adapter_end_tokens, folder);
}

void CausalLMImpl::save_model(const std::filesystem::path& folder, std::optional<at::ScalarType> type) const {
  const State& state = *state_;
  std::error_code absent;
  TORCH_CHECK_VALUE(!state.model->lora || !std::filesystem::equivalent(folder, state.folder, absent),
                    "CausalLM: the merged model would replace ", folder.string(), ", which the adapter needs");
  TORCH_CHECK_VALUE(!is_adapter_folder(folder), "CausalLM: ", folder.string(),
                    " holds an adapter, so the model needs another folder");
  for (const auto& [name, text] : read_text_files(folder)) {
    TORCH_CHECK_VALUE(state.files.text_files.contains(name), "CausalLM: ", (folder / name).string(),
                      " belongs to another model, and would be loaded with this one; remove it or name another folder");
  }
  const at::ScalarType saved = type.value_or(at::kFloat);
  TORCH_CHECK_VALUE(saved == at::kFloat || saved == at::kBFloat16 || saved == at::kHalf,
                    "CausalLM: a model is saved in float32, bfloat16 or float16, but type is ", saved);
  models::save_model(*state.model, *state.config, state.files, type, folder);
}

AdapterOffGuard::AdapterOffGuard(const CausalLM& model) : model_(model) {
  TORCH_CHECK_VALUE(model->state_->model->lora, "AdapterOffGuard: the model has no adapter");
  TORCH_CHECK_VALUE(model->state_->changed_settings.empty(),
                    "AdapterOffGuard: the adapter also changes the model's settings, which cannot be turned off: ",
                    model->state_->changed_settings.dump());
  for (const auto& parameter : model->state_->model->named_parameters()) {
    TORCH_CHECK_VALUE(
        !parameter->requires_grad() || is_adapter_weight(parameter.key()) || is_token_row(parameter.key()),
        "AdapterOffGuard: the base model's ", parameter.key(), " trains too, which cannot be turned off");
  }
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
