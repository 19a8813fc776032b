#include <heddle/modules/block_sparse_attention.h>
#include <heddle/modules/factory.h>
#include <heddle/modules/fused_attention.h>
#include <heddle/modules/fused_softmax.h>
#include <heddle/modules/linear_cross_entropy.h>
#include <heddle/modules/spatial_attention.h>
#include <heddle/modules/support/slots.h>
#include <heddle/modules/transformer_block.h>

#include <map>

namespace heddle {
namespace {

std::map<std::string, modules::YamlModule>& yaml_modules() {
  static std::map<std::string, modules::YamlModule> by_type;
  return by_type;
}

template <typename... Modules>
bool add_yaml_modules() {
  return (add_yaml_module<Modules>() && ...);
}

const bool kBasicModulesAreInYaml =
    add_yaml_modules<FusedAttentionImpl, FusedAttentionWithLayerNormImpl, BlockSparseAttentionImpl,
                     SpatialAttentionImpl, FusedSoftmaxImpl, FusedNormImpl, FusedMlpImpl, TransformerBlockImpl,
                     LinearCrossEntropyImpl>();

}  // namespace

void modules::add_yaml_module(const std::string& type, const YamlModule& module) {
  const bool is_new = yaml_modules().emplace(type, module).second;
  TORCH_CHECK_VALUE(is_new, "add_yaml_module: another module has the type ", type);
}

torch::nn::AnyModule make_module(const yaml::Node& config) {
  std::vector<std::string> types;
  types.reserve(yaml_modules().size());
  for (const auto& [type, module] : yaml_modules()) types.push_back(type);
  return yaml_modules().at(yaml::read_choice(config, "type", types)).make(config);
}

std::vector<BlockSlot> modules::known_block_layers() {
  std::vector<BlockSlot> layers;
  for (const auto& [type, module] : yaml_modules()) {
    if (module.default_slot != nullptr) layers.push_back(module.default_slot());
  }
  return layers;
}

}  // namespace heddle
