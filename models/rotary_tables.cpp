#include <heddle/models/rotary_tables.h>
#include <heddle/modules/transformer_block.h>

#include <algorithm>

namespace heddle::models {

std::vector<BatchLayout> with_rotary_tables(const BatchLayout& batch, const at::Tensor& tokens,
                                            const torch::nn::ModuleListImpl& blocks) {
  std::vector<BatchLayout> layouts(blocks.size(), batch);
  std::vector<std::pair<RotaryEmbedding, RotaryTables>> made;
  for (size_t layer = 0; layer < blocks.size() && !batch.rotary.cos.defined(); ++layer) {
    const auto* const attention = blocks[layer]->as<TransformerBlock>()->attention->as<FusedAttention>();
    if (attention == nullptr || !attention->rotary) continue;
    const RotaryEmbedding& own = attention->rotary;
    auto same = std::ranges::find_if(made, [&](const auto& entry) { return own->has_tables_of(*entry.first); });
    if (same == made.end()) same = made.emplace(same, own, own->tables_of(batch, tokens.sizes(), tokens.device()));
    layouts[layer].rotary = same->second;
  }
  return layouts;
}

}  // namespace heddle::models
