#include <fnmatch.h>
#include <heddle/training/freeze.h>
#include <torch/nn/module.h>

namespace heddle {

void freeze(torch::nn::Module& module, const std::vector<std::string>& patterns) {
  constexpr size_t kShown = 12;
  const auto parameters = module.named_parameters();
  std::vector<at::Tensor> matches;
  for (const std::string& pattern : patterns) {
    const size_t before = matches.size();
    for (const auto& parameter : parameters) {
      const auto fits = [&](const std::string& glob) { return fnmatch(glob.c_str(), parameter.key().c_str(), 0) == 0; };
      if (fits(pattern) || fits(pattern + ".*")) matches.push_back(*parameter);
    }
    std::vector<std::string> names = parameters.keys();
    names.resize(std::min(names.size(), kShown));
    TORCH_CHECK_VALUE(matches.size() > before, "freeze: no parameter matches '", pattern, "'; the first are ",
                      c10::Join(", ", names));
  }
  for (at::Tensor& parameter : matches) parameter.requires_grad_(false).mutable_grad().reset();
}

}  // namespace heddle
