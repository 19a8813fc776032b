#pragma once

#include <heddle/core/api.h>
#include <heddle/core/block_pattern.h>
#include <heddle/core/yaml_fields.h>
#include <heddle/modules/attention_options.h>
#include <torch/arg.h>
#include <torch/nn/cloneable.h>
#include <torch/nn/modules/common.h>
#include <torch/nn/modules/container/any_value.h>
#include <torch/nn/pimpl.h>

#include <memory>

namespace heddle {

/// A pattern, its block size and the options of ModuleOptions. The causal mask and the windows apply to each token,
/// also inside a block.
struct BlockSparseAttentionOptions : ModuleOptions<BlockSparseAttentionOptions> {
  static constexpr const char* kType = "BlockSparseAttention";

  BlockSparseAttentionOptions() = default;
  explicit BlockSparseAttentionOptions(BlockPattern pattern, int64_t block_size = 16)
      : pattern_(std::move(pattern)), block_size_(block_size) {}
  /// Takes a fixed layout tensor, which becomes a patterns::Literal.
  explicit BlockSparseAttentionOptions(const at::Tensor& layout, int64_t block_size = 16)
      : BlockSparseAttentionOptions(BlockPattern{patterns::Literal{layout}}, block_size) {}

  TORCH_ARG(BlockPattern, pattern);
  /// The side of a block in tokens: 16, 32, 64 or 128.
  TORCH_ARG(int64_t, block_size) = 16;
};

/// Binds the options to YAML keys of the same names. `pattern` is required; any other that is left out keeps its value.
HEDDLE_API void describe(yaml::Fields& fields, BlockSparseAttentionOptions& options);

/// Binds only `block_size` and `pattern`, for a model that has the other options from elsewhere.
HEDDLE_API void describe_layout(yaml::Fields& fields, BlockSparseAttentionOptions& options);

/// heddle::block_sparse_attention under one pattern. It has no parameters, so layers can share it. It caches the
/// layouts of the last eight shapes, together with the kernels' index of their blocks. Bad options throw
/// c10::ValueError.
class HEDDLE_API BlockSparseAttentionImpl : public torch::nn::Cloneable<BlockSparseAttentionImpl> {
 public:
  explicit BlockSparseAttentionImpl(BlockPattern pattern, int64_t block_size = 16)
      : BlockSparseAttentionImpl(BlockSparseAttentionOptions(std::move(pattern), block_size)) {}
  explicit BlockSparseAttentionImpl(const at::Tensor& blocks, int64_t block_size = 16)
      : BlockSparseAttentionImpl(BlockSparseAttentionOptions(blocks, block_size)) {}
  explicit BlockSparseAttentionImpl(BlockSparseAttentionOptions settings);

  void reset() override;
  void pretty_print(std::ostream& stream) const override;

  /// `to` moves the layout, but leaves it bool.
  using torch::nn::Module::to;
  void to(torch::Device device, torch::Dtype dtype, bool non_blocking = false) override;
  void to(torch::Dtype dtype, bool non_blocking = false) override;

  /// `query` is [B, H, Sq, D]; `key` and `value` are [B, Hkv, Sk, .]. `mask` broadcasts to [B, H, Sq, Sk].
  at::Tensor forward(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                     const at::Tensor& mask = {});

  /// Returns the layout that the module uses for these numbers of heads and tokens. A literal layout stays on its own
  /// device. Throws c10::ValueError if the pattern depends on the input.
  at::Tensor layout_for(int64_t heads, int64_t queries, int64_t keys, at::Device device);
  /// Returns the layout for the options `call`, instead of the module's own. If they are causal, and align the first
  /// query with the first key, the pattern is made unidirectional.
  at::Tensor layout_for(int64_t heads, int64_t queries, int64_t keys, at::Device device, const SharedOptions& call);
  /// Returns the layout that the module uses for these arguments of `forward`, under any pattern.
  at::Tensor layout_for(const at::Tensor& query, const at::Tensor& key, const at::Tensor& mask = {});
  /// With as many queries as keys, `top_k` takes the keys' padding for the queries' too, unless `is_cross_attention`.
  at::Tensor layout_for(const at::Tensor& query, const at::Tensor& key, const at::Tensor& mask,
                        const SharedOptions& call, bool is_cross_attention = false);

  BlockSparseAttentionOptions options;
  /// The bool buffer that holds a literal pattern's layout, and is otherwise undefined. It is saved, and may be changed
  /// in place. It is no longer read once `options` has another pattern.
  at::Tensor layout;

 protected:
  FORWARD_HAS_DEFAULT_ARGS({3, torch::nn::AnyValue(at::Tensor())})

 private:
  struct Cache;

  at::Tensor cached_layout(BlockPattern pattern, int64_t heads, int64_t queries, int64_t keys, at::Device device,
                           const SharedOptions& call);

  std::shared_ptr<Cache> cache_;
};

TORCH_MODULE(BlockSparseAttention);

}  // namespace heddle
