// docs/checkpoints.md describes the format.

#include <heddle/training/checkpoint.h>
#include <heddle/training/support/random_state.h>
#include <heddle/training/weights.h>
#include <torch/nn/module.h>
#include <torch/optim/adamw.h>

#include <bit>
#include <cstring>
#include <optional>

namespace heddle {
namespace {

using torch::optim::AdamWParamState;

constexpr const char* kVersionKey = "heddle_checkpoint";
constexpr const char* kVersion = "2";
constexpr const char* kVersionWithUncheckedTypes = "1";
constexpr const char* kChecksumKey = "checksum";

std::string type_and_shape(const at::Tensor& tensor) {
  std::string text(c10::getDtypeNames(tensor.scalar_type()).first);
  for (const int64_t size : tensor.sizes()) text += c10::str(" ", size);
  return text;
}

/// Each step is a bijection of the sum, so a change to any one word changes the result.
class Checksum {
 public:
  Checksum(const TensorMap& tensors, const Metadata& metadata) {
    for (const auto& [name, tensor] : tensors) {
      add(name);
      if (metadata.at(kVersionKey) != kVersionWithUncheckedTypes) add(type_and_shape(tensor));
      add({static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes()});
    }
    for (const auto& [key, value] : metadata) {
      if (key == kChecksumKey || key == "format") continue;
      add(key);
      add(value);
    }
  }

  [[nodiscard]] std::string text() const { return std::to_string(sum_); }

 private:
  void add(std::string_view bytes) {
    for (size_t start = 0; start < bytes.size(); start += sizeof(uint64_t)) {
      uint64_t word = 0;
      std::memcpy(&word, bytes.data() + start, std::min(sizeof(word), bytes.size() - start));
      sum_ = std::rotl(sum_ ^ word, 29) * 0x9E3779B97F4A7C15U;
    }
  }

  uint64_t sum_ = 1;
};

template <typename Map>
Map under(const std::string& prefix, const Map& all) {
  Map part;
  for (const auto& [name, value] : all) {
    if (name.starts_with(prefix)) part[name.substr(prefix.size())] = value;
  }
  return part;
}

std::vector<at::Device> generator_devices(const TrainingState& state) {
  const std::vector<at::Tensor> parameters = state.model.parameters();
  const auto on_gpu = std::ranges::find_if(parameters, [](const at::Tensor& parameter) { return parameter.is_cuda(); });
  if (on_gpu == parameters.end()) return {at::kCPU};
  return {at::kCPU, on_gpu->device()};
}

std::string random_name(size_t rank, at::Device device) {
  return c10::str("random/", rank, device.is_cpu() ? "/cpu" : "/cuda");
}

TensorMap gather_random_states(const TrainingState& state) {
  TensorMap tensors;
  for (const at::Device device : generator_devices(state)) {
    const at::Tensor own = training::random_state(device);
    std::vector<std::string> all = state.ranks.gather({static_cast<const char*>(own.const_data_ptr()), own.nbytes()});
    for (size_t rank = 0; rank < all.size(); ++rank) {
      tensors[random_name(rank, device)] = at::from_blob(all[rank].data(), {std::ssize(all[rank])}, at::kByte).clone();
    }
  }
  return tensors;
}

void add_moments(const TrainingState& state, TensorMap& tensors) {
  std::unordered_map<const void*, std::string> names;
  for (const auto& parameter : state.model.named_parameters()) {
    names.emplace(parameter->unsafeGetTensorImpl(), parameter.key());
  }
  for (const auto& [parameter, slot] : state.optimizer.state()) {
    TORCH_CHECK_VALUE(names.contains(parameter),
                      "save_checkpoint: the optimizer has a parameter that is not the model's");
    const std::string prefix = "optimizer/" + names[parameter] + "/";
    const auto& moments = dynamic_cast<const AdamWParamState&>(*slot);
    tensors[prefix + "step"] = at::scalar_tensor(moments.step(), at::kLong);
    tensors[prefix + "exp_avg"] = moments.exp_avg();
    tensors[prefix + "exp_avg_sq"] = moments.exp_avg_sq();
    if (moments.max_exp_avg_sq().defined()) tensors[prefix + "max_exp_avg_sq"] = moments.max_exp_avg_sq();
  }
}

void load_moments(const TrainingState& state, const TensorMap& saved) {
  state.optimizer.state().clear();
  for (const auto& parameter : state.model.named_parameters()) {
    const std::string prefix = parameter.key() + "/";
    if (!saved.contains(prefix + "step")) continue;
    const auto moment = [&](const char* name) {
      return saved.contains(prefix + name) ? at::empty_like(parameter->detach()).copy_(saved.at(prefix + name))
                                           : at::Tensor();
    };
    auto moments = std::make_unique<AdamWParamState>();
    moments->step(saved.at(prefix + "step").item<int64_t>());
    moments->exp_avg(moment("exp_avg")).exp_avg_sq(moment("exp_avg_sq")).max_exp_avg_sq(moment("max_exp_avg_sq"));
    state.optimizer.state()[parameter->unsafeGetTensorImpl()] = std::move(moments);
  }
}

// These few values stand for a frozen parameter, to tell it from another model's.
at::Tensor sample_of(const at::Tensor& parameter) {
  constexpr int64_t kValues = 64;
  const int64_t step = (parameter.numel() / kValues) + 1;
  return parameter.detach().flatten().slice(0, 0, std::nullopt, step).to(at::kCPU, at::kFloat);
}

// Adds the model's own tensors for those that the checkpoint has left out.
void add_frozen(const torch::nn::Module& model, const TensorMap& samples, TensorMap& weights) {
  const TensorMap own = export_weights(model);
  for (const auto& [name, saved] : samples) {
    const at::Tensor now = own.contains(name) ? sample_of(own.at(name)) : at::Tensor();
    // The tolerance covers rounding to bfloat16.
    if (!now.defined() || now.sizes() != saved.sizes() || !now.allclose(saved, 1.0 / 64, 1e-6)) {
      throw std::runtime_error("it holds only what trains, and the frozen " + name +
                               " is not the one that it was trained with");
    }
    weights[name] = own.at(name);
  }
}

// Version 1's checksum leaves out types and shapes, so they are compared with what `save_checkpoint` writes. This
// returns the name of a tensor that differs, if there is one. `load_weights` checks the shapes of the model's own.
std::optional<std::string> find_mistyped(const TensorMap& tensors, const torch::nn::Module& model) {
  const TensorMap own = export_weights(model);
  const auto is_as_written = [&](const std::string& name, const at::Tensor& tensor) {
    const std::string path = name.substr(name.find('/') + 1);
    if (name.starts_with("model/")) {
      return !own.contains(path) || own.at(path).is_floating_point() == tensor.is_floating_point();
    }
    if (name.starts_with("random/")) return tensor.scalar_type() == at::kByte;
    if (name.starts_with("optimizer/") && !name.ends_with("/step")) {
      const auto parameter = tensors.find("model/" + path.substr(0, path.rfind('/')));
      return parameter == tensors.end() || type_and_shape(parameter->second) == type_and_shape(tensor);
    }
    return tensor.scalar_type() == (name == "scaler/factor" ? at::kDouble : at::kLong);
  };
  for (const auto& [name, tensor] : tensors) {
    if (!is_as_written(name, tensor)) return name;
  }
  return std::nullopt;
}

}  // namespace

void save_checkpoint(const std::filesystem::path& file, const TrainingState& state, const Progress& progress) {
  TensorMap tensors = gather_random_states(state);
  if (state.ranks.rank() != 0) return;
  for (const auto& parameter : state.model.named_parameters()) {
    const bool is_omitted = state.omits_frozen && !parameter->requires_grad();
    tensors[(is_omitted ? "frozen/" : "model/") + parameter.key()] = is_omitted ? sample_of(*parameter) : *parameter;
  }
  add_moments(state, tensors);
  for (const auto& [name, tensor] : tensors) {
    if (!tensor.isfinite().all().item<bool>()) {
      throw std::runtime_error(file.string() + " is not written, since " + name + " is not finite");
    }
  }
  // A buffer may be a mask of infinities.
  for (const auto& buffer : state.model.named_buffers()) tensors["model/" + buffer.key()] = *buffer;
  tensors["progress/step"] = at::scalar_tensor(progress.step, at::kLong);
  tensors["progress/data_position"] = at::scalar_tensor(progress.data_position, at::kLong);
  if (state.scaler != nullptr) {
    tensors["scaler/factor"] = at::scalar_tensor(state.scaler->factor, at::kDouble);
    tensors["scaler/good_steps"] = at::scalar_tensor(state.scaler->good_steps, at::kLong);
  }
  for (auto& [name, tensor] : tensors) tensor = tensor.detach().cpu().contiguous();

  Metadata metadata{{kVersionKey, kVersion}};
  for (const auto& [key, note] : progress.notes) metadata["notes/" + key] = note;
  metadata[kChecksumKey] = Checksum(tensors, metadata).text();
  save_safetensors(tensors, file, metadata);
}

Progress load_checkpoint(const std::filesystem::path& file, const TrainingState& state) {
  const auto fault = [&](const std::string& cause) { return std::runtime_error(file.string() + ": " + cause); };
  const Metadata metadata = load_safetensors_metadata(file);
  if (!metadata.contains(kVersionKey)) throw fault("it is no checkpoint; weights alone go through load_weights");
  const std::string& version = metadata.at(kVersionKey);
  if (version != kVersion && version != kVersionWithUncheckedTypes) {
    throw fault("its format is version " + version + ", but this release reads those up to " + kVersion);
  }
  const TensorMap tensors = load_safetensors(file);
  if (!metadata.contains(kChecksumKey) || metadata.at(kChecksumKey) != Checksum(tensors, metadata).text()) {
    throw fault("it is damaged: its contents do not match its checksum");
  }
  if (const auto name = version == kVersion ? std::nullopt : find_mistyped(tensors, state.model)) {
    throw fault("it is damaged: its header has a wrong type or shape for " + *name);
  }
  try {
    TensorMap weights = under("model/", tensors);
    add_frozen(state.model, under("frozen/", tensors), weights);
    load_weights(state.model, weights);
  } catch (const std::runtime_error& error) {
    throw fault(error.what());
  }
  load_moments(state, under("optimizer/", tensors));
  if (state.scaler != nullptr && tensors.contains("scaler/factor")) {
    state.scaler->factor = tensors.at("scaler/factor").item<double>();
    state.scaler->good_steps = tensors.at("scaler/good_steps").item<int64_t>();
  }
  for (const at::Device device : generator_devices(state)) {
    const auto found = tensors.find(random_name(state.ranks.rank(), device));
    if (found != tensors.end()) training::set_random_state(device, found->second);
  }
  return {tensors.at("progress/step").item<int64_t>(), tensors.at("progress/data_position").item<int64_t>(),
          under("notes/", metadata)};
}

}  // namespace heddle
