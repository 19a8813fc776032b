#include <fnmatch.h>
#include <heddle/training/freeze.h>
#include <heddle/training/weights.h>
#include <torch/nn/module.h>

namespace heddle {

void freeze(torch::nn::Module& module, const std::vector<std::string>& patterns) {
  constexpr size_t kShown = 12;
  const auto parameters = module.named_parameters();
  std::vector<at::Tensor> matches;
  for (const std::string& pattern : patterns) {
    const size_t before = matches.size();
    for (const auto& parameter : parameters) {
      const auto fits = [&](const std::string& name) {
        return fnmatch(pattern.c_str(), name.c_str(), 0) == 0 ||
               fnmatch((pattern + ".*").c_str(), name.c_str(), 0) == 0;
      };
      // A saved config freezes the same parameters as when it was written.
      if (fits(parameter.key()) || fits(former_name(module, parameter.key()))) matches.push_back(*parameter);
    }
    std::vector<std::string> names = parameters.keys();
    names.resize(std::min(names.size(), kShown));
    TORCH_CHECK_VALUE(matches.size() > before, "freeze: no parameter matches '", pattern, "'; the first are ",
                      c10::Join(", ", names));
  }
  for (at::Tensor& parameter : matches) parameter.requires_grad_(false).mutable_grad().reset();
}

}  // namespace heddle
