#include <heddle/modules/block_sparse_attention.h>
#include <heddle/modules/factory.h>
#include <heddle/modules/fused_attention.h>
#include <heddle/modules/fused_softmax.h>
#include <heddle/modules/linear_cross_entropy.h>
#include <heddle/modules/spatial_attention.h>
#include <heddle/modules/support/slots.h>
#include <heddle/modules/transformer_block.h>

namespace heddle {
namespace {

template <typename... Modules>
struct ModuleTable {
  static torch::nn::AnyModule make(const yaml::Node& config) {
    const std::string type = yaml::read_choice(config, "type", {decltype(Modules::options)::kType...});
    torch::nn::AnyModule made;
    const auto make_if_named = [&]<typename Module> {
      using Options = decltype(Module::options);
      if (type == Options::kType) {
        made = torch::nn::AnyModule(std::make_shared<Module>(options_from_yaml<Options>(config)));
      }
    };
    (make_if_named.template operator()<Modules>(), ...);
    return made;
  }

  static std::vector<BlockSlot> block_layers() {
    std::vector<BlockSlot> layers;
    const auto add_if_layer = [&]<typename Module> {
      if constexpr (std::is_base_of_v<BlockLayer, Module>) layers.emplace_back(decltype(Module::options)());
    };
    (add_if_layer.template operator()<Modules>(), ...);
    return layers;
  }
};

// The modules that a YAML `type` can name. Those that are a BlockLayer also fit a block's slots.
using YamlModules =
    ModuleTable<FusedAttentionImpl, FusedAttentionWithLayerNormImpl, BlockSparseAttentionImpl, SpatialAttentionImpl,
                FusedSoftmaxImpl, FusedNormImpl, FusedMlpImpl, TransformerBlockImpl, LinearCrossEntropyImpl>;

}  // namespace

torch::nn::AnyModule make_module(const yaml::Node& config) { return YamlModules::make(config); }

std::vector<BlockSlot> modules::known_block_layers() { return YamlModules::block_layers(); }

}  // namespace heddle
