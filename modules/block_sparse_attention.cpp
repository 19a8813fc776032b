#include <c10/core/InferenceMode.h>
#include <heddle/autograd/attention/prepass.h>
#include <heddle/autograd/block_sparse.h>
#include <heddle/autograd/support/checks.h>
#include <heddle/backends/runtime/stream_origin.h>
#include <heddle/core/attention/blocks.h>
#include <heddle/modules/block_sparse_attention.h>
#include <heddle/modules/support/options.h>

#include <algorithm>
#include <array>
#include <list>
#include <mutex>

namespace heddle {

struct BlockSparseAttentionImpl::Cache {
  static constexpr size_t kCapacity = 8;

  struct Entry {
    std::array<int64_t, 4> key;
    at::Tensor layout;
    backends::StreamOrigin origin;
  };

  std::mutex mutex;
  std::list<Entry> entries;  // the latest first
  /// A CUDA graph reads these whenever it is replayed, so they are never dropped.
  std::vector<at::Tensor> captured;
};

void describe_layout(yaml::Fields& fields, BlockSparseAttentionOptions& options) {
  fields.optional("block_size", options.block_size());
  fields.check(is_block_size(options.block_size()), "block_size",
               c10::str("must be ", kBlockSizes, ", but is ", options.block_size()));
  fields.section("pattern", [&](yaml::Fields& pattern) { describe(pattern, options.pattern()); });
}

void describe(yaml::Fields& fields, BlockSparseAttentionOptions& options) {
  modules::describe_type(fields, BlockSparseAttentionOptions::kType);
  describe_layout(fields, options);
  modules::describe_shared(fields, options.shared());
}

BlockSparseAttentionImpl::BlockSparseAttentionImpl(BlockSparseAttentionOptions settings)
    : options(std::move(settings)) {
  BlockSparseAttentionImpl::reset();
}

void BlockSparseAttentionImpl::reset() {
  modules::validate(options);
  cache_ = std::make_shared<Cache>();
  if (const auto* literal = std::get_if<patterns::Literal>(&options.pattern().rule)) {
    const at::Tensor blocks = literal->layout.ne(0);
    layout = register_buffer("layout", options.pattern().unidirectional ? blocks.tril() : blocks);
  }
}

void BlockSparseAttentionImpl::pretty_print(std::ostream& stream) const { modules::print(stream, options); }

void BlockSparseAttentionImpl::to(torch::Device device, torch::Dtype /*dtype*/, bool non_blocking) {
  to(device, non_blocking);
}

void BlockSparseAttentionImpl::to(torch::Dtype /*dtype*/, bool /*non_blocking*/) {}

at::Tensor BlockSparseAttentionImpl::layout_for(int64_t heads, int64_t queries, int64_t keys, at::Device device) {
  const autograd::Checks check(BlockSparseAttentionOptions::kType);
  const int64_t size = options.block_size();
  const bool is_given = layout.defined();
  const std::array wanted =
      is_given ? std::array<int64_t, 4>{size, autograd::version_of(layout)} : std::array{size, heads, queries, keys};
  const std::scoped_lock lock(cache_->mutex);
  auto& entries = cache_->entries;
  const auto found = std::ranges::find_if(entries, [&](const Cache::Entry& entry) {
    const bool is_there = entry.layout.device() == (is_given ? layout.device() : device);
    return entry.key == wanted && is_there && (!is_given || entry.layout.is_set_to(layout)) &&
           entry.origin.is_readable();
  });
  if (found != entries.end()) {
    entries.splice(entries.begin(), entries, found);
  } else {
    // What is kept may serve a later call that trains.
    const c10::InferenceMode outside_inference(false);
    const at::Tensor blocks = is_given ? layout : options.pattern().layout(heads, queries, keys, size).to(device);
    check(is_block_size(size), "block_size must be ", kBlockSizes, ", but is ", size);
    entries.push_front({wanted, autograd::with_prepass_result(blocks, size), backends::StreamOrigin(blocks.device())});
    if (entries.size() > (is_given ? 1 : Cache::kCapacity)) entries.pop_back();
  }
  const Cache::Entry& entry = entries.front();
  entry.origin.share_with_current_stream({entry.layout});
  const auto is_entry = [&](const at::Tensor& kept) { return kept.is_same(entry.layout); };
  if (backends::capture_id(entry.layout.device()) != 0 && std::ranges::none_of(cache_->captured, is_entry)) {
    cache_->captured.push_back(entry.layout);
  }
  return entry.layout;
}

at::Tensor BlockSparseAttentionImpl::forward(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                                             const at::Tensor& mask) {
  const autograd::Checks check(BlockSparseAttentionOptions::kType);
  for (const auto& [name, tensor] : {std::pair{"query", query}, {"key", key}}) {
    check.floats(name, tensor);
    check(tensor.dim() >= 3, name, " must be [B, H, S, D], but is ", tensor.sym_sizes());
  }
  const at::Tensor blocks = layout_for(query.size(-3), query.size(-2), key.size(-2), query.device());
  return block_sparse_attention(query, key, value, blocks, options.block_size(), mask,
                                modules::call_options<BlockSparseAttentionFuncOptions>(*this));
}

}  // namespace heddle
