#include <ATen/TensorOperators.h>
#include <c10/core/InferenceMode.h>
#include <heddle/autograd/attention/block_choice.h>
#include <heddle/autograd/attention/prepass.h>
#include <heddle/autograd/block_sparse.h>
#include <heddle/autograd/support/checks.h>
#include <heddle/backends/runtime/stream_origin.h>
#include <heddle/core/attention/blocks.h>
#include <heddle/modules/block_sparse_attention.h>
#include <heddle/modules/support/options.h>

#include <algorithm>
#include <list>
#include <mutex>

namespace heddle {

namespace {

/// Appends the versions of the tensors that a pattern holds.
void add_versions(const BlockPattern& pattern, std::vector<int64_t>& key) {
  if (const auto* literal = std::get_if<patterns::Literal>(&pattern.rule)) {
    key.push_back(autograd::version_of(literal->layout));
  } else if (const auto* tokens = std::get_if<patterns::TokenMask>(&pattern.rule)) {
    key.push_back(autograd::version_of(tokens->mask));
  } else if (const auto* members = std::get_if<patterns::Union>(&pattern.rule)) {
    for (const BlockPattern& member : members->patterns) add_versions(member, key);
  }
}

bool hides_later_keys(const SharedOptions& call) { return call.is_causal || call.window_right == 0; }

/// Appends a pattern's top_k rules to `choices`, and returns the rest of it, if there is any.
std::optional<BlockPattern> without_top_k(BlockPattern pattern, autograd::BlockChoice choice,
                                          std::vector<autograd::BlockChoice>& choices) {
  choice.is_causal |= pattern.unidirectional;
  if (const auto* top_k = std::get_if<patterns::TopK>(&pattern.rule)) {
    choice.k = top_k->k;
    choices.push_back(std::move(choice));
    return std::nullopt;
  }
  if (auto* members = std::get_if<patterns::Union>(&pattern.rule)) {
    for (const BlockPattern& member : std::exchange(members->patterns, {})) {
      if (auto rest = without_top_k(member, choice, choices)) members->patterns.push_back(std::move(*rest));
    }
    if (members->patterns.empty()) return std::nullopt;
  }
  return pattern;
}

}  // namespace

struct BlockSparseAttentionImpl::Cache {
  static constexpr size_t kCapacity = 8;

  struct Entry {
    BlockPattern pattern;
    std::vector<int64_t> key;  ///< sizes, and the versions of the tensors that the layout was made of
    at::Tensor layout;
    backends::StreamOrigin origin;
  };

  BlockPattern buffered;  ///< the pattern that the buffer `layout` was made of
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
  cache_->buffered = options.pattern();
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
  return layout_for(heads, queries, keys, device, options.shared());
}

at::Tensor BlockSparseAttentionImpl::layout_for(int64_t heads, int64_t queries, int64_t keys, at::Device device,
                                                const SharedOptions& call) {
  return cached_layout(options.pattern(), heads, queries, keys, device, call);
}

at::Tensor BlockSparseAttentionImpl::layout_for(const at::Tensor& query, const at::Tensor& key,
                                                const at::Tensor& mask) {
  return layout_for(query, key, mask, options.shared());
}

at::Tensor BlockSparseAttentionImpl::layout_for(const at::Tensor& query, const at::Tensor& key, const at::Tensor& mask,
                                                const SharedOptions& call, bool is_cross_attention) {
  const autograd::Checks check(BlockSparseAttentionOptions::kType);
  for (const auto& [name, tensor] : {std::pair{"query", query}, {"key", key}}) {
    check.floats(name, tensor);
    check(tensor.dim() >= 3, name, " must be [B, H, S, D], but is ", tensor.sym_sizes());
  }
  const auto drawn = [&](const BlockPattern& pattern) {
    return cached_layout(pattern, query.size(-3), query.size(-2), key.size(-2), query.device(), call);
  };
  if (!options.pattern().depends_on_input()) return drawn(options.pattern());

  const bool is_causal = hides_later_keys(call);
  check(call.window_left < 0 && (is_causal || call.window_right < 0),
        "top_k would choose blocks that window_left or window_right hides; use a union with a sliding_window");
  check(!is_causal || !call.bottom_right || (query.size(-2) == key.size(-2) && !call.key_lengths.defined()),
        "a causal top_k lines the first query up with the first key, so with bottom_right it needs as many queries as "
        "keys, and no key_lengths");
  std::vector<autograd::BlockChoice> choices;
  const autograd::BlockChoice common{.block_size = options.block_size(),
                                     .is_causal = is_causal,
                                     .mask = mask,
                                     .key_lengths = call.key_lengths,
                                     .is_cross_attention = is_cross_attention};
  const std::optional<BlockPattern> rest = without_top_k(options.pattern(), common, choices);
  at::Tensor blocks = rest ? drawn(*rest) : at::Tensor();
  // The host cannot tell what a mask or an expression hides, so the choice could leak the future or another document.
  check(!call.keep.has_value() && (!mask.defined() || mask.dim() < 2 || mask.size(-2) == 1),
        "top_k chooses blocks from all tokens, also from those that `keep` or a mask with a row for each query hides; "
        "set `causal`, mask only the padding, or give a layout from top_k_layout");
  for (const autograd::BlockChoice& choice : choices) {
    const at::Tensor chosen = choose_blocks(check, query, key, choice);
    blocks = blocks.defined() ? blocks | chosen : chosen;
  }
  return blocks;
}

at::Tensor BlockSparseAttentionImpl::cached_layout(BlockPattern pattern, int64_t heads, int64_t queries, int64_t keys,
                                                   at::Device device, const SharedOptions& call) {
  const autograd::Checks check(BlockSparseAttentionOptions::kType);
  const int64_t size = options.block_size();
  const bool is_given = layout.defined() && pattern == cache_->buffered;
  std::vector wanted =
      is_given ? std::vector{size, autograd::version_of(layout)} : std::vector{size, heads, queries, keys};
  if (!is_given) {
    // A bidirectional row's blocks depend on how many rows follow it, which a causal output must not.
    pattern.unidirectional |= hides_later_keys(call) && (!call.bottom_right || queries == keys);
    add_versions(pattern, wanted);
  }
  const std::scoped_lock lock(cache_->mutex);
  auto& entries = cache_->entries;
  const auto found = std::ranges::find_if(entries, [&](const Cache::Entry& entry) {
    const bool is_there = entry.layout.device() == (is_given ? layout.device() : device);
    return entry.key == wanted && entry.pattern == pattern && is_there &&
           (!is_given || entry.layout.is_set_to(layout)) && entry.origin.is_readable();
  });
  if (found != entries.end()) {
    entries.splice(entries.begin(), entries, found);
  } else {
    // What is kept may serve a later call that trains.
    const c10::InferenceMode outside_inference(false);
    const at::Tensor blocks = is_given ? layout : pattern.layout(heads, queries, keys, size).to(device);
    check(is_block_size(size), "block_size must be ", kBlockSizes, ", but is ", size);
    entries.push_front(
        {pattern, wanted, autograd::with_prepass_result(blocks, size), backends::StreamOrigin(blocks.device())});
    if (entries.size() > (is_given ? 1 : Cache::kCapacity)) entries.pop_back();
  }
  const Cache::Entry& entry = entries.front();
  entry.origin.share_with_current_stream({entry.layout});
  const auto is_entry = [&](const at::Tensor& held) { return held.is_same(entry.layout); };
  if (backends::capture_id(entry.layout.device()) != 0 && std::ranges::none_of(cache_->captured, is_entry)) {
    cache_->captured.push_back(entry.layout);
  }
  return entry.layout;
}

at::Tensor BlockSparseAttentionImpl::forward(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                                             const at::Tensor& mask) {
  return block_sparse_attention(query, key, value, layout_for(query, key, mask), options.block_size(), mask,
                                modules::call_options<BlockSparseAttentionFuncOptions>(*this));
}

}  // namespace heddle
