#include <heddle/modules/support/options.h>
#include <heddle/modules/transformer_block.h>

namespace heddle {
namespace {

void describe_block_attention(yaml::Fields& fields, FusedAttentionOptions& options) {
  describe(fields, options.output_projection(true));
  fields.check(options.output_projection(), "output_projection", "must be true in a block");
}

// Fills in the sizes that the other layers take from self-attention.
void inherit_sizes(TransformerBlockOptions& options) {
  const FusedAttentionOptions& attention = options.attention().output_projection(true);
  if (options.mlp().embed_dim() == 0) options.mlp().embed_dim(attention.embed_dim());
  if (std::optional<FusedAttentionOptions>& cross = options.cross_attention()) {
    cross->output_projection(true);
    if (cross->embed_dim() == 0) cross->embed_dim(attention.embed_dim());
    if (cross->num_heads() == 0) cross->num_heads(attention.num_heads());
  }
}

}  // namespace

void describe(yaml::Fields& fields, TransformerBlockOptions& options) {
  modules::describe_type(fields, TransformerBlockOptions::kType);
  fields.section("attention", [&](yaml::Fields& section) { describe_block_attention(section, options.attention()); });
  inherit_sizes(options);
  const auto check_width = [&](yaml::Fields& section, int64_t width) {
    section.check(width == options.attention().embed_dim(), "embed_dim", "must be that of attention");
  };
  fields.optional_section("cross_attention", options.cross_attention(),
                          [&](yaml::Fields& section, FusedAttentionOptions& cross) {
                            inherit_sizes(options);
                            describe_block_attention(section, cross);
                            check_width(section, cross.embed_dim());
                          });
  fields.section("mlp", [&](yaml::Fields& section) {
    describe(section, options.mlp());
    check_width(section, options.mlp().embed_dim());
  });
  modules::describe_norm(fields, options.norm_type(), options.eps());
  fields.choice("norm_placement", options.norm_placement(), {"pre", "post", "sandwich"});
  modules::describe_dropout(fields, options.dropout());
}

TransformerBlockImpl::TransformerBlockImpl(TransformerBlockOptions settings) : options(std::move(settings)) {
  TransformerBlockImpl::reset();
}

void TransformerBlockImpl::reset() {
  inherit_sizes(options);
  modules::validate(options);
  attention_norms = register_norms("attention");
  attention = register_module("attention", FusedAttention(options.attention()));
  if (const std::optional<FusedAttentionOptions>& cross = options.cross_attention()) {
    cross_attention_norms = register_norms("cross_attention");
    cross_attention = register_module("cross_attention", FusedAttention(*cross));
  }
  mlp_norms = register_norms("mlp");
  mlp = register_module("mlp", FusedMlp(options.mlp()));
}

TransformerBlockImpl::Norms TransformerBlockImpl::register_norms(const std::string& layer) {
  const auto norm = FusedNormOptions(options.attention().embed_dim()).norm_type(options.norm_type()).eps(options.eps());
  Norms norms{register_module(layer + "_norm", FusedNorm(norm))};
  if (options.norm_placement() == NormPlacement::kSandwich) {
    norms.of_output = register_module(layer + "_output_norm", FusedNorm(norm));
  }
  return norms;
}

void TransformerBlockImpl::pretty_print(std::ostream& stream) const { modules::print(stream, options); }

void TransformerBlockImpl::add_layer(Residual& residual, Norms& norms,
                                     const std::function<at::Tensor(const at::Tensor&)>& layer) const {
  const bool is_post = options.norm_placement() == NormPlacement::kPost;
  if (is_post && residual.update.defined()) residual = {residual.sum()};
  at::Tensor update = layer(is_post ? residual.layer_input() : norms.main->forward_to_projection(residual));
  if (norms.of_output) update = norms.of_output->forward(update);
  residual = {residual.stream, update, is_training() ? options.dropout() : 0};
  if (is_post) residual = norms.main->forward_residual(residual);
}

at::Tensor TransformerBlockImpl::forward(const at::Tensor& input, const at::Tensor& mask, const at::Tensor& memory,
                                         const BatchLayout& batch, const at::Tensor& memory_mask) {
  return forward_residual({input}, mask, memory, batch, memory_mask).sum();
}

Residual TransformerBlockImpl::forward_residual(Residual residual, const at::Tensor& mask, const at::Tensor& memory,
                                                const BatchLayout& batch, const at::Tensor& memory_mask) {
  TORCH_CHECK_VALUE(memory.defined() == !cross_attention.is_empty() && (memory.defined() || !memory_mask.defined()),
                    "TransformerBlock: ",
                    cross_attention ? "its cross_attention needs a memory"
                                    : "it has no cross_attention to read a memory or its mask");
  add_layer(residual, attention_norms, [&](const at::Tensor& in) { return attention->forward(in, mask, {}, batch); });
  if (cross_attention) {
    TORCH_CHECK_VALUE(!batch.cu_seqlens.defined(), "TransformerBlock: cross_attention excludes packed sequences");
    add_layer(residual, cross_attention_norms, [&](const at::Tensor& in) {
      return cross_attention->forward(in, memory_mask, memory, {.cache = batch.cache});
    });
  }
  add_layer(residual, mlp_norms, [&](const at::Tensor& in) { return mlp->forward(in); });
  return residual;
}

}  // namespace heddle
