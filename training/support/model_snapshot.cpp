#include <heddle/training/support/model_snapshot.h>
#include <torch/nn/module.h>

#include <unordered_set>

namespace heddle::training {

ModelSnapshot::ModelSnapshot(std::vector<at::Tensor> parameters) : parameters_(std::move(parameters)) {
  for (const at::Tensor& parameter : parameters_) add_facts_of(parameter);
}

ModelSnapshot::ModelSnapshot(const torch::nn::Module& model) : ModelSnapshot(model.parameters()) {
  for (const at::Tensor& buffer : model.buffers()) add_facts_of(buffer);
  model.apply([&](const torch::nn::Module& module) { facts_.push_back(module.is_training() ? 1 : 0); });
}

std::vector<at::Tensor> ModelSnapshot::trained() const {
  std::vector<at::Tensor> trained;
  std::unordered_set<const void*> seen;
  for (const at::Tensor& parameter : parameters_) {
    if (parameter.requires_grad() && seen.insert(parameter.unsafeGetTensorImpl()).second) trained.push_back(parameter);
  }
  return trained;
}

void ModelSnapshot::add_facts_of(const at::Tensor& tensor) {
  facts_.push_back(reinterpret_cast<intptr_t>(tensor.unsafeGetTensorImpl()));
  if (!tensor.has_storage()) return;
  facts_.insert(facts_.end(),
                {reinterpret_cast<intptr_t>(tensor.const_data_ptr()), tensor.get_device(),
                 static_cast<int64_t>(tensor.scalar_type()), tensor.requires_grad() ? 1 : 0, tensor.dim()});
  for (const at::IntArrayRef extents : {tensor.sizes(), tensor.strides()}) {
    facts_.insert(facts_.end(), extents.begin(), extents.end());
  }
}

}  // namespace heddle::training
