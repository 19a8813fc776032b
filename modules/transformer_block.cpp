#include <heddle/autograd/layers/residual.h>
#include <heddle/modules/gated_delta_net.h>
#include <heddle/modules/support/options.h>
#include <heddle/modules/support/slots.h>
#include <heddle/modules/transformer_block.h>

#include <typeinfo>

namespace heddle {
namespace {

FusedAttentionOptions* attention_in(BlockSlot& slot) {
  return slot.type() == FusedAttentionOptions::kType ? &slot.as<FusedAttentionOptions>() : nullptr;
}

// Sets what follows from the block: the layers' width, cross-attention's heads, and attention's output projection.
void complete_layers(TransformerBlockOptions& options) {
  const int64_t width = options.attention_slot().embed_dim();
  for (BlockSlot* slot : {&options.attention_slot(), &options.mlp_slot()}) {
    if (slot->embed_dim() == 0) slot->embed_dim() = width;
    if (FusedAttentionOptions* attention = attention_in(*slot)) attention->output_projection(true);
  }
  if (std::optional<FusedAttentionOptions>& cross = options.cross_attention()) {
    const FusedAttentionOptions* const own = attention_in(options.attention_slot());
    cross->output_projection(true);
    if (cross->embed_dim() == 0) cross->embed_dim(width);
    if (cross->num_heads() == 0 && own != nullptr) cross->num_heads(own->num_heads());
  }
}

// Reads a slot's `type`. Another type than the slot has starts from that type's defaults.
void choose_layer(yaml::Fields& section, BlockSlot& slot) {
  const std::vector<BlockSlot> known = modules::known_block_layers();
  std::vector<std::string> types{slot.type()};
  for (const BlockSlot& layer : known) {
    if (layer.type() != slot.type()) types.push_back(layer.type());
  }
  std::string type = slot.type();
  section.choice("type", type, types);
  if (type != slot.type()) slot = *std::ranges::find(known, type, &BlockSlot::type);
}

void check_layer(yaml::Fields& section, TransformerBlockOptions& options, int64_t width,
                 const FusedAttentionOptions* attention) {
  section.check(width == options.attention_slot().embed_dim(), "embed_dim", "must be that of attention");
  section.check(attention == nullptr || attention->output_projection(), "output_projection", "must be true in a block");
}

void describe_slot(yaml::Fields& fields, const char* key, TransformerBlockOptions& options, BlockSlot& slot) {
  fields.section(key, [&](yaml::Fields& section) {
    choose_layer(section, slot);
    complete_layers(options);
    slot.describe_layer(section);
    check_layer(section, options, slot.embed_dim(), attention_in(slot));
  });
}

// Runs the post-norm that a layer has left, if there is one.
Residual after_post_norm(const Residual& residual, const std::optional<NormWeights>& post_norm) {
  return post_norm ? autograd::run_post_norm(residual, *post_norm) : residual;
}

}  // namespace

/// One of the block's layers, and what it is called with besides its input.
struct TransformerBlockImpl::LayerCall {
  [[nodiscard]] at::Tensor run(const at::Tensor& input) const {
    return memory.defined() ? layer.as<FusedAttention>()->forward(input, memory_mask, memory, batch)
                            : dynamic_cast<BlockLayer&>(layer).forward_in_block(input, batch);
  }

  // The types must match exactly, since a subclass may have its own `forward_in_block`.
  [[nodiscard]] at::Tensor run_after(autograd::PendingNorm norm) const {
    if (typeid(layer) == typeid(FusedMlpImpl)) {
      const FusedMlpImpl& own = *layer.as<FusedMlp>();
      return run_mlp_after(norm, own.expand->weights(), own.contract->weights(), own.options.activation(),
                           own.options.gated());
    }
    if (typeid(layer) == typeid(FusedAttentionImpl))
      return layer.as<FusedAttention>()->forward_after(norm, memory_mask, memory, batch);
    if (typeid(layer) == typeid(GatedDeltaNetImpl))
      return layer.as<GatedDeltaNet>()->mix(norm.stand_in(), batch, &norm);
    return run(norm.run());
  }

  torch::nn::Module& layer;
  const BatchLayout& batch;
  at::Tensor memory;  ///< only cross-attention has one
  at::Tensor memory_mask;
};

BlockModulation BlockModulation::of_chunks(const at::Tensor& chunks) {
  constexpr int64_t kCount = 6;
  TORCH_CHECK_VALUE(chunks.dim() == 2 ? chunks.size(1) % kCount == 0 : chunks.dim() == 3 && chunks.size(1) == kCount,
                    "BlockModulation: chunks must be [B, 6 * E] or [B, 6, E], but is ", chunks.sizes());
  const std::vector<at::Tensor> parts = chunks.chunk(kCount, 1);
  return {.attention = {parts[0], parts[1], parts[2]}, .mlp = {parts[3], parts[4], parts[5]}};
}

void describe(yaml::Fields& fields, TransformerBlockOptions& options) {
  modules::describe_type(fields, TransformerBlockOptions::kType);
  describe_slot(fields, "attention", options, options.attention_slot());
  fields.optional_section("cross_attention", options.cross_attention(),
                          [&](yaml::Fields& section, FusedAttentionOptions& cross) {
                            complete_layers(options);
                            describe(section, cross);
                            check_layer(section, options, cross.embed_dim(), &cross);
                          });
  describe_slot(fields, "mlp", options, options.mlp_slot());
  modules::describe_norm(fields, options.norm_type(), options.eps());
  fields.optional("norm_bias", options.norm_bias());
  fields.optional("elementwise_affine", options.elementwise_affine());
  fields.choice("norm_placement", options.norm_placement(), {"pre", "post", "sandwich", "output"});
  fields.optional("attention_norm", options.attention_norm());
  modules::describe_dropout(fields, options.dropout());
  fields.optional("attention_output_dropout", options.attention_output_dropout());
  const double rate = options.attention_output_dropout().value_or(0);
  fields.check(rate >= 0 && rate <= 1, "attention_output_dropout", "must be in [0, 1]");
}

TransformerBlockImpl::TransformerBlockImpl(TransformerBlockOptions settings) : options(std::move(settings)) {
  TransformerBlockImpl::reset();
}

void TransformerBlockImpl::reset() {
  complete_layers(options);
  modules::validate(options);
  attention_norms_ = register_norms("attention");
  attention = register_module("attention", options.attention_slot().make_layer());
  if (const std::optional<FusedAttentionOptions>& cross = options.cross_attention()) {
    cross_attention_norms_ = register_norms("cross_attention");
    cross_attention = register_module("cross_attention", FusedAttention(*cross));
  }
  mlp_norms_ = register_norms("mlp");
  mlp = register_module("mlp", options.mlp_slot().make_layer());
}

TransformerBlockImpl::Norms TransformerBlockImpl::register_norms(const std::string& layer) {
  const auto norm = FusedNormOptions(options.attention_slot().embed_dim())
                        .norm_type(options.norm_type())
                        .eps(options.eps())
                        .bias(options.norm_bias())
                        .elementwise_affine(options.elementwise_affine());
  const NormPlacement placement = options.norm_placement();
  Norms norms;
  if (placement != NormPlacement::kOutput && (layer != "attention" || options.attention_norm())) {
    norms.main = register_module(layer + "_norm", FusedNorm(norm));
  }
  if (placement == NormPlacement::kSandwich || placement == NormPlacement::kOutput) {
    norms.of_output = register_module(layer + "_output_norm", FusedNorm(norm));
  }
  return norms;
}

void TransformerBlockImpl::pretty_print(std::ostream& stream) const { modules::print(stream, options); }

void TransformerBlockImpl::add_layer(Residual& residual, std::optional<NormWeights>& post_norm, Norms& norms,
                                     const Modulation& modulation, double dropout, const LayerCall& call) const {
  const auto& [shift, scale, gate] = modulation;
  TORCH_CHECK_VALUE(norms.main || (!scale.defined() && !shift.defined()),
                    "TransformerBlock: a layer has a scale or a shift, but norm_placement or attention_norm leaves it "
                    "no norm for them");
  const bool is_post = options.norm_placement() == NormPlacement::kPost;
  std::optional<NormWeights> own;
  if (norms.main) own = norms.main->weights(scale, shift);
  if (!is_post) residual = after_post_norm(residual, std::exchange(post_norm, {}));
  const std::optional<NormWeights> before = is_post ? std::exchange(post_norm, own) : own;
  if (!before && residual.update.defined()) residual = {residual.sum()};
  at::Tensor update =
      before ? call.run_after({autograd::Checks(TransformerBlockOptions::kType), residual, *before, is_post})
             : call.run(residual.layer_input());
  if (norms.of_output) update = norms.of_output->forward(update);
  residual = {.stream = residual.stream, .update = update, .dropout_p = is_training() ? dropout : 0, .gate = gate};
}

at::Tensor TransformerBlockImpl::forward(const at::Tensor& input, const at::Tensor& mask, const at::Tensor& memory,
                                         const BatchLayout& batch, const at::Tensor& memory_mask) {
  return forward_residual({input}, mask, memory, batch, memory_mask).sum();
}

Residual TransformerBlockImpl::forward_residual(Residual residual, const at::Tensor& mask, const at::Tensor& memory,
                                                const BatchLayout& batch, const at::Tensor& memory_mask) {
  return forward_modulated(std::move(residual), {}, mask, memory, batch, memory_mask);
}

Residual TransformerBlockImpl::forward_modulated(Residual residual, const BlockModulation& modulation,
                                                 const at::Tensor& mask, const at::Tensor& memory,
                                                 const BatchLayout& batch, const at::Tensor& memory_mask) {
  std::optional<NormWeights> post_norm;
  add_layers(residual, post_norm, modulation, mask, memory, batch, memory_mask);
  return after_post_norm(residual, post_norm);
}

Residual forward_blocks(const torch::nn::ModuleList& blocks, Residual residual, const at::Tensor& mask,
                        const at::Tensor& memory, const BatchLayout& batch, const at::Tensor& memory_mask) {
  std::optional<NormWeights> post_norm;
  for (const auto& module : *blocks) {
    TransformerBlockImpl* const block = module->as<TransformerBlock>();
    TORCH_CHECK_VALUE(block != nullptr, "forward_blocks: the list must hold only TransformerBlocks, but has a ",
                      module->name());
    block->add_layers(residual, post_norm, {}, mask, memory, batch, memory_mask);
  }
  return after_post_norm(residual, post_norm);
}

void TransformerBlockImpl::add_layers(Residual& residual, std::optional<NormWeights>& post_norm,
                                      const BlockModulation& modulation, const at::Tensor& mask,
                                      const at::Tensor& memory, const BatchLayout& batch,
                                      const at::Tensor& memory_mask) {
  const auto& [shift, scale, gate] = modulation.cross_attention;
  TORCH_CHECK_VALUE(cross_attention || (!shift.defined() && !scale.defined() && !gate.defined()),
                    "TransformerBlock: it has no cross_attention to modulate");
  TORCH_CHECK_VALUE(memory.defined() == !cross_attention.is_empty() && (memory.defined() || !memory_mask.defined()),
                    "TransformerBlock: ",
                    cross_attention ? "its cross_attention needs a memory"
                                    : "it has no cross_attention to read a memory or its mask");
  TORCH_CHECK_VALUE(!mask.defined() || !batch.mask.defined(),
                    "TransformerBlock: both the call and its BatchLayout have a mask");
  BatchLayout masked = batch;
  if (mask.defined()) masked.mask = mask;
  add_layer(residual, post_norm, attention_norms_, modulation.attention,
            options.attention_output_dropout().value_or(options.dropout()), {*attention, masked});
  if (cross_attention) {
    TORCH_CHECK_VALUE(!batch.cu_seqlens.defined(), "TransformerBlock: cross_attention excludes packed sequences");
    add_layer(residual, post_norm, cross_attention_norms_, modulation.cross_attention, options.dropout(),
              {*cross_attention, {.cache = batch.cache, .tensors = batch.tensors}, memory, memory_mask});
  }
  add_layer(residual, post_norm, mlp_norms_, modulation.mlp, options.dropout(), {*mlp, masked});
}

}  // namespace heddle
