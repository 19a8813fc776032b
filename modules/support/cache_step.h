#pragma once

#include <heddle/autograd/attention_options.h>

#include <map>
#include <memory>

namespace heddle::modules {

/// One extension of a KvCache, as the attention modules see it. A `layer` is a module's address.
class CacheStep {
 public:
  /// Makes the state before the first extension.
  CacheStep(int64_t capacity, at::Device device) : capacity_(capacity), device_(device) {}

  /// Returns the step that puts `tokens` after each of `lengths`.
  [[nodiscard]] CacheStep next(const std::vector<int64_t>& lengths, int64_t tokens, bool is_padded) const;

  [[nodiscard]] int64_t capacity() const { return capacity_; }
  /// Int64 [B, S]: where each new token goes.
  [[nodiscard]] const at::Tensor& slots() const { return slots_; }

  /// Returns a block layout's rows for the new tokens, as a mask [B, H or 1, S, capacity].
  [[nodiscard]] at::Tensor mask_of(const at::Tensor& layout, int64_t block_size) const;

  /// Adds the new keys and values to the layer's, and attends to all of them.
  at::Tensor attend(const void* layer, const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                    const at::Tensor& mask, const SharedOptions& options) const;

  [[nodiscard]] bool has_memory_of(const void* layer) const { return layers_->contains(layer); }
  /// Attends to the keys and values that the layer gave at its first call.
  at::Tensor attend_to_memory(const void* layer, const at::Tensor& query, const at::Tensor& key,
                              const at::Tensor& value, const at::Tensor& mask, const SharedOptions& options) const;

 private:
  struct Layer {
    at::Tensor keys;  ///< [B, Hkv, capacity, D]
    at::Tensor values;
    int64_t steps = 0;  ///< how many it has been given
  };

  int64_t capacity_;
  at::Device device_;
  std::shared_ptr<std::map<const void*, Layer>> layers_ = std::make_shared<std::map<const void*, Layer>>();
  int64_t number_ = 0;
  bool is_padded_ = false;
  at::Tensor slots_;
  at::Tensor key_lengths_;  ///< int32 [B], with the new tokens and their padding
};

}  // namespace heddle::modules
