#include <heddle/training/batch.h>

#include <algorithm>

namespace heddle {

Batch::Batch(std::initializer_list<std::pair<std::string, at::Tensor>> members) {
  for (const auto& [name, tensor] : members) {
    TORCH_CHECK_VALUE(std::ranges::count(names_, name) == 0, "Batch: two members are named '", name, "'");
    names_.push_back(name);
    tensors_.push_back(tensor);
  }
}

const at::Tensor& Batch::operator[](const std::string& name) const {
  const auto found = std::ranges::find(names_, name);
  TORCH_CHECK_VALUE(found != names_.end(), "Batch: no member is named '", name, "'; the names are [",
                    c10::Join(", ", names_), "]");
  return tensors_[found - names_.begin()];
}

Batch Batch::map(const std::function<at::Tensor(const at::Tensor&)>& function) const {
  Batch result = *this;
  for (at::Tensor& tensor : result.tensors_) {
    if (tensor.defined()) tensor = function(tensor);
  }
  return result;
}

Batch Batch::to(at::Device device) const {
  // A copy to the host has to wait, or the host would read it too soon.
  return map(
      [&](const at::Tensor& tensor) { return tensor.contiguous().to(device, /*non_blocking=*/!device.is_cpu()); });
}

}  // namespace heddle
