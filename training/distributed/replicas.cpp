#include <heddle/training/distributed/replicas.h>
#include <torch/nn/module.h>

namespace heddle::training {

void copy_from_rank_0(const std::string& caller, const torch::nn::Module& model, const Ranks& ranks) {
  for (const auto& tensors : {model.named_parameters(), model.named_buffers()}) {
    ranks.require_same(caller + ": the number of the model's tensors", std::to_string(tensors.size()));
    for (const auto& tensor : tensors) {
      if (!tensor->defined()) continue;
      ranks.require_same(caller + ": the model",
                         c10::str(tensor.key(), " ", tensor->sizes(), " ", tensor->scalar_type(),
                                  tensor->requires_grad() ? "" : " (frozen)"));
      ranks.broadcast(*tensor);
    }
  }
}

}  // namespace heddle::training
