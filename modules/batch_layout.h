#pragma once

#include <heddle/autograd/attention_options.h>
#include <heddle/autograd/rotary.h>
#include <heddle/core/api.h>

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

namespace heddle {

/// For context parallelism: says that a batch holds only part `index` of each sequence, out of `parts` equal ones.
/// `split_over` and `ring_over` make it.
struct HEDDLE_API SequenceSplit {
  int64_t parts = 1;
  int64_t index = 0;
  /// Computes this part's rows of attention over the whole sequences, under a block layout if that is defined.
  std::function<at::Tensor(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                           const at::Tensor& mask, const SharedOptions& options, const at::Tensor& layout,
                           int64_t block_size)>
      attend;
  /// Whether a part is two spans of tokens, the `index`-th from the start and the `index`-th from the end, instead of
  /// one contiguous span.
  bool is_zigzag = false;
  /// The cumulative lengths of the packed sequences in the whole sequence, if it holds any.
  at::Tensor cu_seqlens;

  /// Returns this part of a tensor that has the whole sequence along `axis`. Throws c10::ValueError unless its length
  /// is a multiple of the number of spans.
  [[nodiscard]] at::Tensor own(const at::Tensor& whole, int64_t axis) const;
};

/// The keys and values that an attention module offers to later ones.
struct LayerKeys {
  at::Tensor key;  ///< [B, Hkv, S, D], normalized and rotated
  at::Tensor value;
  const void* layer = nullptr;  ///< identifies the module in a KV cache
};

/// The keys and values that layers share, by the names in their options `share_keys` and `keys_from`.
using SharedKeys = std::map<std::string, LayerKeys>;

class CacheExtension;

/// What every layer must know about one batch, such as its padding, packing, positions and KV cache. Make it once, and
/// give it to every layer. Each member is optional.
struct HEDDLE_API BatchLayout {
  /// Integer [B]: each batch entry sees only that many leading keys.
  at::Tensor key_lengths;
  /// The attention mask, used instead of `forward`'s own argument.
  at::Tensor mask;

  /// The cumulative lengths, integer [sequences + 1], of the sequences that are packed into the B * S tokens. Those
  /// sequences do not attend to each other.
  at::Tensor cu_seqlens;
  int64_t max_seqlen = 0;

  /// Integer [S] or [B, S], for rotary positions. By default each sequence counts from 0.
  at::Tensor positions;
  /// The rotary tables of self-attention, used instead of those that a module's `rotary` option would make.
  RotaryTables rotary;

  /// The layers' view of a KV cache, which KvCache::extend sets.
  std::shared_ptr<CacheExtension> cache;
  SequenceSplit split;
  /// Named tensors that the modules' `score` and `keep` can index, in addition to a module's own.
  std::map<std::string, at::Tensor> tensors;
  /// A cache through which the layers share the prepass of their `keep`.
  std::optional<KeepCache> keep_cache;
  /// Where modules with `share_keys` put their keys and values, and those with `keys_from` find them. Each forward
  /// pass needs a map of its own, and so does a function under `checkpoint_activations`.
  std::shared_ptr<SharedKeys> shared_keys;

  /// A layout as in `block_sparse_attention`, used instead of a module's `sparse`. With context parallelism it must
  /// cover the whole sequence, and with a KV cache the cache's whole capacity.
  at::Tensor block_layout;
  int64_t block_size = 0;  ///< the block size of `block_layout`: 16, 32, 64 or 128

  /// Returns the BatchLayout of packed sequences with these lengths. Throws c10::ValueError for a negative length.
  static BatchLayout packed(const std::vector<int64_t>& lengths, at::Device device = at::kCPU);

  /// Returns `positions` or their default, for tokens of the shape [S] or [B, S].
  [[nodiscard]] at::Tensor positions_of(at::IntArrayRef tokens, at::Device device) const;
  /// Returns the default positions for all parts of a split sequence. `tokens` is still this part's shape.
  [[nodiscard]] at::Tensor whole_positions_of(at::IntArrayRef tokens, at::Device device) const;
};

}  // namespace heddle
