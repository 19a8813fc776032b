#pragma once

// Moves weights between a module and the names and layouts of someone else's checkpoint.

#include <heddle/core/api.h>
#include <heddle/training/safetensors.h>

#include <cstdint>
#include <string>
#include <vector>

namespace torch::nn {
class Module;
}

namespace heddle {

/// How a checkpoint stores a projection's matrix.
enum class Orientation : uint8_t {
  kOutIn,  ///< as nn::Linear
  kInOut,  ///< as GPT-2 and TensorFlow
};

/// Where a checkpoint stores one of a module's tensors, or all of a submodule's. A `*` stands for one part of a name.
///
///   {"blocks.*.attention.qkv", {"layer.*.query", "layer.*.key", "layer.*.value"}, Orientation::kInOut}
struct WeightRule {
  std::string ours;
  std::vector<std::string> theirs;  ///< the checkpoint's names; several are concatenated along the output axis
  Orientation orientation = Orientation::kOutIn;
  std::vector<int64_t> shares;  ///< the relative sizes of `theirs`, such as {H, Hkv, Hkv}; equal when empty
};

/// The first rule that matches a name applies. Without one, both sides have the same name.
using WeightRules = std::vector<WeightRule>;

struct LoadReport {
  std::vector<std::string> missing;     ///< what the module needs and the checkpoint lacks, by the checkpoint's names
  std::vector<std::string> unexpected;  ///< what the checkpoint has and the module does not take
};

enum class Strictness : uint8_t { kStrict, kReport };

/// Copies a checkpoint into a module's parameters and buffers, converting types. A matrix fits a 1 x 1 convolution, and
/// the reverse. A quantized FusedLinear takes a float matrix, and quantizes it. Throws std::runtime_error for a wrong
/// shape, and when strict for any missing or unexpected name; the module is then unchanged.
HEDDLE_API LoadReport load_weights(torch::nn::Module& module, const TensorMap& checkpoint,
                                   const WeightRules& rules = {}, Strictness strictness = Strictness::kStrict);

/// `load_weights` with one tensor in memory at a time. If a tensor cannot be read, the earlier ones stay copied.
HEDDLE_API LoadReport stream_weights(torch::nn::Module& module, const LazyTensors& checkpoint,
                                     const WeightRules& rules = {}, Strictness strictness = Strictness::kStrict);

/// Loads a SpatialAttention from the attention block at `prefix`, such as "decoder.mid_block.attentions.0", in the
/// checkpoint of a Stable Diffusion autoencoder. The projections may be named `q`, `k`, `v` and `proj_out`; `to_q`,
/// `to_k`, `to_v` and `to_out.0`; or `query`, `key`, `value` and `proj_attn`. It is strict about the names under
/// `prefix`.
HEDDLE_API void load_spatial_attention(torch::nn::Module& module, const TensorMap& checkpoint,
                                       const std::string& prefix = "");

/// An additional base class for a model whose tensors an earlier release saved under other names.
struct HEDDLE_API RenamedTensors {
  virtual ~RenamedTensors() = default;

  /// Each rule's `theirs` is one former name. No former name is also a present one.
  WeightRules former_names;
};

/// Returns the name under which earlier releases saved a model's parameter or buffer. It is `name` if that is
/// unchanged.
HEDDLE_API std::string former_name(const torch::nn::Module& model, const std::string& name);

/// Reverses `load_weights`: it returns views of the module's tensors under the checkpoint's names. A quantized weight
/// and its scales have the module's own names, whatever the rules say.
HEDDLE_API TensorMap export_weights(const torch::nn::Module& module, const WeightRules& rules = {});

/// Like `export_weights`, but for files that other programs load. Each tensor is copied to the host when it is read,
/// and a quantized weight is dequantized. If a weight is still just the 16-bit or quantized copy of one of the
/// `originals`, that original is returned instead. The module must outlive the result.
HEDDLE_API LazyTensors unrounded_weights(const torch::nn::Module& module, const WeightRules& rules = {},
                                         const LazyTensors& originals = {});

/// `export_weights` for any tensors that have the module's names, such as its gradients.
HEDDLE_API TensorMap export_weights(const TensorMap& tensors, const WeightRules& rules);

}  // namespace heddle
