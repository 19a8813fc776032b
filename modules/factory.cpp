#include <heddle/modules/block_sparse_attention.h>
#include <heddle/modules/factory.h>
#include <heddle/modules/fused_attention.h>
#include <heddle/modules/fused_softmax.h>
#include <heddle/modules/linear_cross_entropy.h>
#include <heddle/modules/spatial_attention.h>
#include <heddle/modules/transformer_block.h>

namespace heddle {
namespace {

template <typename... Modules>
torch::nn::AnyModule make_one_of(const yaml::Node& config) {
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

}  // namespace

torch::nn::AnyModule make_module(const yaml::Node& config) {
  return make_one_of<FusedAttentionImpl, FusedAttentionWithLayerNormImpl, BlockSparseAttentionImpl,
                     SpatialAttentionImpl, FusedSoftmaxImpl, FusedNormImpl, FusedMlpImpl, TransformerBlockImpl,
                     LinearCrossEntropyImpl>(config);
}

}  // namespace heddle
