#include <ATen/ops/from_blob.h>
#include <ATen/ops/scalar_tensor.h>
#include <heddle/training/sharded_optimizer.h>
#include <heddle/training/support/optimizer_state.h>
#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/lbfgs.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>
#include <torch/serialize/archive.h>

#include <sstream>
#include <typeinfo>

namespace heddle::training {
namespace {

namespace optim = torch::optim;
using StateFields = std::map<std::string, at::Tensor*>;

template <typename AdamOrAdamW>
StateFields fields_of(AdamOrAdamW& state) {
  return {
      {"exp_avg", &state.exp_avg()}, {"exp_avg_sq", &state.exp_avg_sq()}, {"max_exp_avg_sq", &state.max_exp_avg_sq()}};
}
StateFields fields_of(optim::SGDParamState& state) { return {{"momentum_buffer", &state.momentum_buffer()}}; }
StateFields fields_of(optim::AdagradParamState& state) { return {{"sum", &state.sum()}}; }
StateFields fields_of(optim::RMSpropParamState& state) {
  return {{"square_avg", &state.square_avg()},
          {"momentum_buffer", &state.momentum_buffer()},
          {"grad_avg", &state.grad_avg()}};
}

template <typename State>
TensorMap state_to_tensors(optim::OptimizerParamState& any_state) {
  auto& state = dynamic_cast<State&>(any_state);
  TensorMap tensors;
  if constexpr (requires { state.step(); }) tensors[kStepCount] = at::scalar_tensor(state.step(), at::kLong);
  for (const auto& [name, field] : fields_of(state)) {
    if (field->defined()) tensors[name] = *field;
  }
  return tensors;
}

template <typename State>
std::unique_ptr<optim::OptimizerParamState> state_from_tensors(const TensorMap& tensors) {
  auto state = std::make_unique<State>();
  if constexpr (requires { state->step(); }) state->step(tensors.at(kStepCount).item<int64_t>());
  for (const auto& [name, field] : fields_of(*state)) {
    if (tensors.contains(name)) *field = tensors.at(name);
  }
  return state;
}

template <typename Optimizer, typename State>
std::optional<StateFormat> format_if(const optim::Optimizer& optimizer, const char* name) {
  if (dynamic_cast<const Optimizer*>(&optimizer) == nullptr) return std::nullopt;
  return StateFormat{name, state_to_tensors<State>, state_from_tensors<State>};
}

torch::serialize::InputArchive open_archive(const at::Tensor& bytes, at::Device device) {
  torch::serialize::InputArchive archive;
  archive.load_from(static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes(), device);
  return archive;
}

}  // namespace

std::optional<StateFormat> inherited_format_of(const optim::Optimizer& optimizer) {
  for (const auto& format : {format_if<optim::AdamW, optim::AdamWParamState>(optimizer, "AdamW"),
                             format_if<optim::Adam, optim::AdamParamState>(optimizer, "Adam"),
                             format_if<optim::SGD, optim::SGDParamState>(optimizer, "SGD"),
                             format_if<optim::RMSprop, optim::RMSpropParamState>(optimizer, "RMSprop"),
                             format_if<optim::Adagrad, optim::AdagradParamState>(optimizer, "Adagrad")}) {
    if (format) return format;
  }
  return std::nullopt;
}

std::optional<StateFormat> state_format_of(const optim::Optimizer& optimizer) {
  for (const std::type_info* known :
       {&typeid(optim::AdamW), &typeid(FusedAdamW), &typeid(ShardedAdamW), &typeid(optim::Adam), &typeid(optim::SGD),
        &typeid(optim::RMSprop), &typeid(optim::Adagrad)}) {
    if (typeid(optimizer) == *known) return inherited_format_of(optimizer);
  }
  return std::nullopt;
}

at::Tensor archive_of(const optim::Optimizer& optimizer) {
  // LBFGS cannot save its scratch list `al` while that holds undefined tensors, and makes a new one when it has none.
  for (const auto& [parameter, state] : optimizer.state()) {
    if (auto* const lbfgs = dynamic_cast<optim::LBFGSParamState*>(state.get())) lbfgs->al().reset();
  }
  torch::serialize::OutputArchive archive;
  optimizer.save(archive);
  std::ostringstream stream;
  archive.save_to(stream);
  std::string text = std::move(stream).str();
  at::Tensor bytes = at::from_blob(text.data(), {std::ssize(text)}, at::kByte).clone();
  TORCH_CHECK_VALUE(optimizer.state().empty() || !open_archive(bytes, at::kCPU).keys().empty(),
                    "save_checkpoint: the optimizer has a state, but writes none; override its save and load");
  return bytes;
}

void load_archive(optim::Optimizer& optimizer, const at::Tensor& bytes) {
  const std::vector<optim::OptimizerParamGroup> before = optimizer.param_groups();
  at::Device device = at::kCPU;
  for (const optim::OptimizerParamGroup& group : before) {
    if (!group.params().empty()) device = group.params().front().device();
  }
  torch::serialize::InputArchive archive = open_archive(bytes, device);
  optimizer.load(archive);
  for (size_t i = 0; i < before.size(); ++i) optimizer.param_groups().at(i).set_options(before[i].options().clone());
}

}  // namespace heddle::training
