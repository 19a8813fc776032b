// docs/training.md describes the format.

#include <c10/util/ScopeExit.h>
#include <heddle/training/checkpoint.h>
#include <heddle/training/sharded_optimizer.h>
#include <heddle/training/support/checkpoint_file.h>
#include <heddle/training/support/frozen.h>
#include <heddle/training/support/optimizer_state.h>
#include <heddle/training/support/random_state.h>
#include <heddle/training/weights.h>
#include <torch/nn/module.h>

#include <optional>
#include <unordered_set>

namespace heddle {
namespace {

constexpr const char* kOptimizerKey = "optimizer";
constexpr const char* kArchiveName = "optimizer_archive";

template <typename Map>
Map under(const std::string& prefix, const Map& all) {
  Map part;
  for (auto entry = all.lower_bound(prefix); entry != all.end() && entry->first.starts_with(prefix); ++entry) {
    part[entry->first.substr(prefix.size())] = entry->second;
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

ShardedAdamW* sharded_optimizer_of(const TrainingState& state) { return dynamic_cast<ShardedAdamW*>(&state.optimizer); }

/// Returns what the optimizer holds of a parameter: the parameter itself, or this rank's part of it.
at::Tensor held_of(const TrainingState& state, const at::Tensor& parameter) {
  const ShardedAdamW* const sharded = sharded_optimizer_of(state);
  return sharded != nullptr ? sharded->part_of(parameter) : parameter;
}

/// A tensor of a parameter's shape, or this rank's part of one.
struct Trained {
  at::Tensor parameter;
  at::Tensor values;
  bool is_part = false;
};

std::string kind_of(const torch::optim::Optimizer& optimizer) {
  const std::optional<training::StateFormat> format = training::state_format_of(optimizer);
  return format ? format->optimizer : "custom";
}

/// Returns the parameters that may have trained. SGD or a caller's optimizer may train one and keep no state for it.
std::unordered_set<const void*> possibly_trained(const torch::optim::Optimizer& optimizer) {
  std::unordered_set<const void*> parameters;
  for (const auto& [parameter, state] : optimizer.state()) parameters.insert(parameter);
  const std::optional<training::StateFormat> format = training::inherited_format_of(optimizer);
  if (format && format->optimizer != "SGD") return parameters;
  for (const torch::optim::OptimizerParamGroup& group : optimizer.param_groups()) {
    for (const at::Tensor& parameter : group.params()) parameters.insert(parameter.unsafeGetTensorImpl());
  }
  return parameters;
}

std::map<std::string, Trained> weights_and_optimizer_state(const TrainingState& state) {
  const std::optional<training::StateFormat> format = training::state_format_of(state.optimizer);
  std::map<std::string, Trained> tensors;
  std::unordered_set<const void*> seen;
  const std::unordered_set<const void*> trained = possibly_trained(state.optimizer);
  for (const auto& [name, parameter] : state.model.named_parameters().pairs()) {
    const at::Tensor held = held_of(state, parameter);
    const bool is_part = held.defined() && !held.is_same(parameter);
    const auto slot = state.optimizer.state().find(held.unsafeGetTensorImpl());
    // A parameter that has trained before it was frozen exists nowhere else.
    if (state.omits_frozen && !parameter.requires_grad() && !trained.contains(held.unsafeGetTensorImpl())) {
      for (const auto& [key, values] : training::fingerprint_of(name, parameter)) tensors[key] = {parameter, values};
    } else {
      tensors["model/" + name] = {parameter, is_part ? held : parameter, is_part};
    }
    if (!format || slot == state.optimizer.state().end() || !seen.insert(slot->first).second) continue;
    for (const auto& [field, values] : format->to_tensors(*slot->second)) {
      tensors[c10::str("optimizer/", name, "/", field)] = {parameter, values, is_part && field != training::kStepCount};
    }
  }
  TORCH_CHECK_VALUE(!format || seen.size() == state.optimizer.state().size(),
                    "save_checkpoint: the optimizer has a parameter that is not the model's");
  return tensors;
}

/// Rank 0 names a tensor, and all ranks join their parts of it. An empty name ends that, and gives an undefined tensor.
at::Tensor gather_named(const TrainingState& state, const std::map<std::string, Trained>& tensors,
                        const std::string& own_name) {
  const std::string name = state.ranks.gather(own_name).front();
  return name.empty() ? at::Tensor()
                      : sharded_optimizer_of(state)->gather(tensors.at(name).parameter, tensors.at(name).values);
}

void load_optimizer(const TrainingState& state, const LazyTensors& tensors) {
  const std::optional<training::StateFormat> format = training::inherited_format_of(state.optimizer);
  if (!format || tensors.contains(kArchiveName))
    return training::load_archive(state.optimizer, tensors.at(kArchiveName).read());
  const ShardedAdamW* const sharded = sharded_optimizer_of(state);
  state.optimizer.state().clear();
  for (const auto& [name, parameter] : state.model.named_parameters().pairs()) {
    const at::Tensor held = held_of(state, parameter);
    if (!held.defined()) continue;
    if (sharded != nullptr && tensors.contains("model/" + name))
      sharded->set_master(parameter, tensors.at("model/" + name).read().reshape_as(parameter));
    TensorMap fields;
    for (const auto& [field, saved] : under("optimizer/" + name + "/", tensors)) {
      const at::Tensor whole = saved.read();
      fields[field] = field == training::kStepCount
                          ? whole
                          : at::empty_like(held.detach()).copy_(sharded != nullptr ? sharded->cut(whole) : whole);
    }
    if (!fields.empty()) state.optimizer.state()[held.unsafeGetTensorImpl()] = format->from_tensors(fields);
  }
}

void require_same_optimizer(const torch::optim::Optimizer& optimizer, const Metadata& metadata) {
  const std::string saved = metadata.contains(kOptimizerKey) ? metadata.at(kOptimizerKey) : "AdamW";
  const std::optional<training::StateFormat> inherited = training::inherited_format_of(optimizer);
  if (saved == kind_of(optimizer) || (inherited && saved == inherited->optimizer)) return;
  throw std::runtime_error("its optimizer is " + saved + ", but this run's is " + kind_of(optimizer) +
                           "; resume with the same kind, or give its tensors under model/ to load_weights");
}

void require_own_tensors(const TensorMap& own, const LazyTensors& checkpoint) {
  for (const auto& [name, tensor] : own) {
    const auto saved = checkpoint.find("tensors/" + name);
    if (saved == checkpoint.end()) {
      throw std::runtime_error("it lacks the tensor " + name + "; leave that out of TrainingState::tensors to load it");
    }
    if (saved->second.like.sizes() != tensor.sizes()) {
      throw std::runtime_error(
          c10::str("its tensor ", name, " is ", saved->second.like.sizes(), " for ", tensor.sizes()));
    }
  }
}

// Returns the checkpoint's weights, with the model's own for those that it has left out.
LazyTensors with_frozen(const torch::nn::Module& model, const LazyTensors& checkpoint) {
  LazyTensors weights = under("model/", checkpoint);
  const TensorMap own = export_weights(model);
  for (const auto& [name, sample] : under("frozen/", checkpoint)) {
    if (!own.contains(name) || !training::has_fingerprint(name, own.at(name), checkpoint)) {
      throw std::runtime_error("it holds only what trains, and the frozen " + name +
                               " is not the one that it was trained with; load it over the same base model");
    }
    weights[name] = own.at(name);
  }
  return weights;
}

}  // namespace

void save_checkpoint(const std::filesystem::path& file, const TrainingState& state, const Progress& progress) {
  TensorMap tensors = gather_random_states(state);
  const bool is_sharded = sharded_optimizer_of(state) != nullptr;
  if (state.ranks.rank() != 0 && !is_sharded) return;
  const std::map<std::string, Trained> trained = weights_and_optimizer_state(state);
  if (state.ranks.rank() != 0) {
    while (gather_named(state, trained, "").defined()) {
    }
    return;
  }
  const auto dismiss_the_others = c10::make_scope_exit([&] {
    if (is_sharded) gather_named(state, trained, "");
  });
  LazyTensors all;
  for (const auto& [key, tensor] : trained) {
    const auto read = [&, name = key, own = tensor] {
      const at::Tensor whole = own.is_part ? gather_named(state, trained, name) : own.values.detach();
      if (!whole.isfinite().all().item<bool>())
        throw std::runtime_error(file.string() + " is not written, since " + name + " is not finite");
      return whole.cpu().contiguous();
    };
    // The checksum reads each tensor before the file does. Parts are gathered twice, to bound the memory.
    all[key] =
        tensor.is_part ? LazyTensor(tensor.parameter.sizes(), tensor.values.scalar_type(), read) : LazyTensor(read());
  }
  // A buffer may be a mask of infinities.
  for (const auto& buffer : state.model.named_buffers()) tensors["model/" + buffer.key()] = *buffer;
  for (const auto& [name, tensor] : state.tensors) tensors["tensors/" + name] = tensor;
  if (!training::state_format_of(state.optimizer)) tensors[kArchiveName] = training::archive_of(state.optimizer);
  tensors["progress/step"] = at::scalar_tensor(progress.step, at::kLong);
  tensors["progress/data_position"] = at::scalar_tensor(progress.data_position, at::kLong);
  if (state.scaler != nullptr) {
    tensors["scaler/factor"] = at::scalar_tensor(state.scaler->factor, at::kDouble);
    tensors["scaler/good_steps"] = at::scalar_tensor(state.scaler->good_steps, at::kLong);
  }
  for (const auto& [name, tensor] : tensors) all[name] = tensor.detach().cpu().contiguous();

  Metadata metadata{{kOptimizerKey, kind_of(state.optimizer)}};
  for (const auto& [key, note] : progress.notes) metadata["notes/" + key] = note;
  training::write_checkpoint(all, file, metadata);
}

Progress load_checkpoint(const std::filesystem::path& file, const TrainingState& state) {
  const Metadata metadata = load_safetensors_metadata(file);
  const LazyTensors tensors = training::open_checkpoint(file, metadata, state.model);
  try {
    require_same_optimizer(state.optimizer, metadata);
    require_own_tensors(state.tensors, tensors);
    stream_weights(state.model, with_frozen(state.model, tensors));
  } catch (const std::runtime_error& error) {
    throw std::runtime_error(file.string() + ": " + error.what());
  }
  load_optimizer(state, tensors);
  for (const auto& [name, own] : state.tensors) own.detach().copy_(tensors.at("tensors/" + name).read());
  if (state.scaler != nullptr && tensors.contains("scaler/factor")) {
    state.scaler->factor = tensors.at("scaler/factor").read().item<double>();
    state.scaler->good_steps = tensors.at("scaler/good_steps").read().item<int64_t>();
  }
  for (const at::Device device : generator_devices(state)) {
    const auto found = tensors.find(random_name(state.ranks.rank(), device));
    if (found != tensors.end()) training::set_random_state(device, found->second.read());
  }
  return {tensors.at("progress/step").read().item<int64_t>(),
          tensors.at("progress/data_position").read().item<int64_t>(), under("notes/", metadata)};
}

LoadReport load_checkpoint_weights(const std::filesystem::path& file, torch::nn::Module& model, Strictness strictness) {
  const LazyTensors tensors = training::open_checkpoint(file, load_safetensors_metadata(file), model);
  try {
    return stream_weights(model, with_frozen(model, tensors), {}, strictness);
  } catch (const std::runtime_error& error) {
    throw std::runtime_error(file.string() + ": " + error.what());
  }
}

uint64_t checksum_of(const at::Tensor& tensor) {
  training::Checksum checksum;
  checksum.add_tensor(tensor.cpu().contiguous());
  return checksum.sum();
}

}  // namespace heddle
