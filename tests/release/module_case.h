#pragma once

// What is recorded of a case in module_cases.yaml. The release that records it and the code under test both run this.

#include <heddle/tests/release/released.h>

namespace released {

/// The config with every key filled in.
inline heddle::yaml::Node resolved(const heddle::yaml::Node& config) {
  heddle::yaml::Node result;
  const auto try_each = [&]<typename... Options>(const Options&... /*types*/) {
    const std::string type = config.find("type")->as_string();
    ((type == Options::kType ? void(result = heddle::to_yaml(heddle::options_from_yaml<Options>(config))) : void()),
     ...);
  };
  try_each(heddle::FusedAttentionOptions(), heddle::FusedAttentionWithLayerNormOptions(), heddle::FusedSoftmaxOptions(),
           heddle::SpatialAttentionOptions(), heddle::BlockSparseAttentionOptions(), heddle::FusedNormOptions(),
           heddle::FusedMlpOptions(), heddle::TransformerBlockOptions(), heddle::LinearCrossEntropyOptions());
  return result;
}

/// About a hundred values from all over the module's output, in evaluation mode.
inline Tensor sample_output(torch::nn::AnyModule& module, const heddle::yaml::Node& example) {
  const auto input = [&](const char* key, double frequency = 1) {
    std::vector<int64_t> sizes;
    for (const heddle::yaml::Node& size : example.find(key)->children()) sizes.push_back(size.as_integer());
    return wave(sizes, frequency);
  };
  module.ptr()->eval();
  const std::string type = example.find("config")->find("type")->as_string();
  Tensor output;
  if (type == "BlockSparseAttention") {
    output = module.forward(input("input"), input("input", 2), input("input", 0.1));
  } else if (type == "FusedAttentionWithLayerNorm") {
    output = std::get<0>(module.forward<std::tuple<Tensor, Tensor>>(input("input")));
  } else if (type == "LinearCrossEntropy") {
    output = module.forward(input("input"), torch::arange(input("input").size(0)));
  } else if (example.find("context") != nullptr) {
    output = module.forward(input("input"), Tensor(), input("context", 2));
  } else {
    output = module.forward(input("input"));
  }
  return output.detach().flatten().slice(0, 0, output.numel(), (output.numel() / 128) + 1).contiguous();
}

}  // namespace released
