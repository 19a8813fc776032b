// Between a module's inputs and its output, tokens are [B, S, E].

#include <ATen/TensorOperators.h>
#include <heddle/autograd/attention.h>
#include <heddle/autograd/fused_attention.h>
#include <heddle/autograd/mask.h>
#include <heddle/autograd/mlp.h>
#include <heddle/autograd/residual_norm.h>
#include <heddle/autograd/support/checks.h>
#include <heddle/core/attention/heads.h>
#include <heddle/modules/drop_in.h>

namespace heddle {
namespace drop_in {
namespace {

namespace nn = torch::nn;
using at::Tensor;
using autograd::Checks;

Tensor swap_batch_and_sequence(const Tensor& tokens) { return tokens.transpose(0, 1).contiguous(); }

Tensor batch_first(const Checks& check, const char* name, const Tensor& tokens, int64_t width) {
  check.floats(name, tokens);
  check(tokens.dim() == 3 && tokens.size(2) == width, name, " must be [S, B, ", width, "], but is ", tokens.sizes());
  return swap_batch_and_sequence(tokens);
}

/// Joins LibTorch's two masks into one of Heddle's, which all layers share.
Tensor joined_mask(const Checks& check, Tensor mask, const Tensor& padding, const Tensor& query, const Tensor& key) {
  if (mask.defined()) {
    check(mask.dim() <= 2, "an attention mask must be [Sq, Sk], but is ", mask.sizes());
    check(mask.is_floating_point() || mask.scalar_type() == at::kBool,
          "an attention mask must be bool, with true where a score is hidden, or float, but is ", mask.scalar_type());
    mask = (mask.is_floating_point() ? mask.to(query.scalar_type()) : ~mask).expand({query.size(1), key.size(1)});
  }
  if (!padding.defined()) return mask.defined() ? PreparedMask(mask).tensor() : mask;
  check(padding.scalar_type() == at::kBool && padding.sizes() == key.sizes().slice(0, 2),
        "a key padding mask must be bool [B, Sk] = ", key.sizes().slice(0, 2), ", but is ", padding.scalar_type(), " ",
        padding.sizes());
  const Tensor is_real = ~padding.unsqueeze(1).unsqueeze(2);
  if (!mask.defined()) return PreparedMask(is_real).tensor();
  return PreparedMask(mask.is_floating_point() ? at::where(is_real, mask, -INFINITY) : is_real & mask).tensor();
}

LinearWeights weights_of(const nn::Linear& linear) { return {linear->weight, linear->bias}; }

double rate_of(const nn::Dropout& dropout) { return dropout->is_training() ? dropout->options.p() : 0; }
double rate_of(const nn::MultiheadAttentionImpl& module) { return module.is_training() ? module.options.dropout() : 0; }

/// Projects Q, K and V apart, and appends the keys that the options ask for. Returns the context, and any weights.
std::pair<Tensor, Tensor> attend_unpacked(const nn::MultiheadAttentionImpl& module, std::array<Tensor, 3> tokens,
                                          Tensor mask, bool needs_weights) {
  const int64_t width = module.options.embed_dim();
  const std::array own_weights{module.q_proj_weight, module.k_proj_weight, module.v_proj_weight};
  for (int64_t i = 0; i < 3; ++i) {
    const auto part = [&](const Tensor& packed) {
      return packed.defined() ? packed.narrow(0, i * width, width) : packed;
    };
    const Tensor weight = module._qkv_same_embed_dim ? part(module.in_proj_weight) : own_weights.at(i);
    tokens.at(i) = fused_linear(tokens.at(i), {weight, part(module.in_proj_bias)});
  }
  const auto append = [&](const Tensor& key, const Tensor& value) {
    tokens[1] = at::cat({tokens[1], key.to(tokens[1].scalar_type()).expand({tokens[1].size(0), 1, width})}, 1);
    tokens[2] = at::cat({tokens[2], value.to(tokens[2].scalar_type()).expand({tokens[2].size(0), 1, width})}, 1);
    if (mask.defined()) mask = at::constant_pad_nd(mask, {0, 1}, mask.is_floating_point() ? 0 : 1);
  };
  if (module.bias_k.defined()) append(module.bias_k, module.bias_v);
  if (module.options.add_zero_attn()) append(tokens[1].new_zeros({}), tokens[2].new_zeros({}));

  for (Tensor& merged : tokens) merged = split_heads(merged, module.options.num_heads());
  const double rate = rate_of(module);
  const auto options = AttentionOptions().dropout_p(rate);
  if (!needs_weights) return {merge_heads(attention(tokens[0], tokens[1], tokens[2], mask, options)), Tensor()};
  const auto [output, weights, dropout_mask] = attention_with_weights(tokens[0], tokens[1], tokens[2], mask, options);
  return {merge_heads(output), rate == 0 ? weights : weights * dropout_mask * (rate < 1 ? 1 / (1 - rate) : 0)};
}

/// Keys and values come from `memory`, which may be the input itself.
Tensor attend(const nn::MultiheadAttentionImpl& module, const Tensor& input, const Tensor& memory, const Tensor& mask) {
  const bool is_plain = module._qkv_same_embed_dim && !module.bias_k.defined() && !module.options.add_zero_attn();
  const auto options =
      FusedAttentionFuncOptions().dropout_p(rate_of(module)).memory(memory.is_same(input) ? Tensor() : memory);
  const Tensor context = is_plain
                             ? fused_attention(input, module.in_proj_weight, module.in_proj_bias,
                                               module.options.num_heads(), mask, options)
                             : attend_unpacked(module, {input, memory, memory}, mask, /*needs_weights=*/false).first;
  return fused_linear(context, weights_of(module.out_proj));
}

template <typename Layer>
Tensor feed_forward(const Layer& layer, const Tensor& input) {
  const nn::activation_t& activation = layer.options.activation();
  const auto* const custom = std::get_if<std::function<Tensor(const Tensor&)>>(&activation);
  const bool is_gelu = std::holds_alternative<torch::enumtype::kGELU>(activation);
  const double rate = rate_of(layer.dropout);
  if (custom == nullptr && rate == 0) {
    return fused_mlp(input, weights_of(layer.linear1), weights_of(layer.linear2),
                     is_gelu ? Activation::kGelu : Activation::kRelu);
  }
  Tensor hidden = fused_linear(input, weights_of(layer.linear1));
  if (custom != nullptr) {
    hidden = (*custom)(swap_batch_and_sequence(hidden)).transpose(0, 1);
  } else {
    hidden = is_gelu ? at::gelu(hidden) : hidden.relu();
  }
  return fused_linear(at::dropout(hidden, rate, /*train=*/true), weights_of(layer.linear2));
}

Tensor add_and_norm(const Tensor& stream, const Tensor& update, const nn::Dropout& dropout, const nn::LayerNorm& norm) {
  const Tensor weight = norm->weight.defined() ? norm->weight : stream.new_ones({stream.size(2)});
  return fused_residual_norm({stream, update, rate_of(dropout)},
                             {weight, norm->bias, NormType::kLayer, norm->options.eps()})
      .normed;
}

template <typename Layer>
using Layers = std::vector<const Layer*>;

Tensor encode(const Checks& check, const Layers<nn::TransformerEncoderLayerImpl>& layers, const Tensor& source,
              const Tensor& source_mask, const Tensor& padding) {
  if (layers.empty()) return source;
  Tensor x = batch_first(check, "src", source, layers[0]->options.d_model());
  const Tensor mask = joined_mask(check, source_mask, padding, x, x);
  for (const auto* layer : layers) {
    x = add_and_norm(x, attend(*layer->self_attn, x, x, mask), layer->dropout1, layer->norm1);
    x = add_and_norm(x, feed_forward(*layer, x), layer->dropout2, layer->norm2);
  }
  return swap_batch_and_sequence(x);
}

/// `masks` are in the order of `forward`'s arguments.
Tensor decode(const Checks& check, const Layers<nn::TransformerDecoderLayerImpl>& layers, const Tensor& target,
              const Tensor& given_memory, const std::array<Tensor, 4>& masks) {
  if (layers.empty()) return target;
  Tensor x = batch_first(check, "tgt", target, layers[0]->options.d_model());
  const Tensor memory = batch_first(check, "memory", given_memory, layers[0]->multihead_attn->options.kdim());
  const Tensor own_mask = joined_mask(check, masks[0], masks[2], x, x);
  const Tensor memory_mask = joined_mask(check, masks[1], masks[3], x, memory);
  for (const auto* layer : layers) {
    x = add_and_norm(x, attend(*layer->self_attn, x, x, own_mask), layer->dropout1, layer->norm1);
    x = add_and_norm(x, attend(*layer->multihead_attn, x, memory, memory_mask), layer->dropout2, layer->norm2);
    x = add_and_norm(x, feed_forward(*layer, x), layer->dropout3, layer->norm3);
  }
  return swap_batch_and_sequence(x);
}

template <typename Layer>
Layers<Layer> layers_in(const nn::ModuleList& list) {
  Layers<Layer> layers(list->size());
  for (size_t i = 0; i < layers.size(); ++i) layers[i] = &list->at<Layer>(i);
  return layers;
}

}  // namespace
}  // namespace drop_in

std::tuple<at::Tensor, at::Tensor> MultiheadAttentionImpl::forward(const at::Tensor& query, const at::Tensor& key,
                                                                   const at::Tensor& value,
                                                                   const at::Tensor& key_padding_mask,
                                                                   bool need_weights, const at::Tensor& attn_mask,
                                                                   bool average_attn_weights) {
  const autograd::Checks check("MultiheadAttention");
  const at::Tensor queries = drop_in::batch_first(check, "query", query, options.embed_dim());
  const at::Tensor keys = key.is_same(query) ? queries : drop_in::batch_first(check, "key", key, options.kdim());
  const at::Tensor values = value.is_same(key) ? keys : drop_in::batch_first(check, "value", value, options.vdim());
  check(key.size(1) == query.size(1) && value.size(1) == query.size(1),
        "query, key and value must have one B, but are ", query.sizes(), ", ", key.sizes(), " and ", value.sizes());
  const at::Tensor mask = drop_in::joined_mask(check, attn_mask, key_padding_mask, queries, keys);
  if (!need_weights && values.is_same(keys)) {
    return {drop_in::swap_batch_and_sequence(drop_in::attend(*this, queries, keys, mask)), at::Tensor()};
  }
  const auto [context, weights] = drop_in::attend_unpacked(*this, {queries, keys, values}, mask, need_weights);
  return {fused_linear(drop_in::swap_batch_and_sequence(context), drop_in::weights_of(out_proj)),
          need_weights && average_attn_weights ? weights.mean(1) : weights};
}

at::Tensor TransformerEncoderLayerImpl::forward(const at::Tensor& src, const at::Tensor& src_mask,
                                                const at::Tensor& src_key_padding_mask) {
  return drop_in::encode(autograd::Checks("TransformerEncoderLayer"), {this}, src, src_mask, src_key_padding_mask);
}

at::Tensor TransformerDecoderLayerImpl::forward(const at::Tensor& tgt, const at::Tensor& memory,
                                                const at::Tensor& tgt_mask, const at::Tensor& memory_mask,
                                                const at::Tensor& tgt_key_padding_mask,
                                                const at::Tensor& memory_key_padding_mask) {
  return drop_in::decode(autograd::Checks("TransformerDecoderLayer"), {this}, tgt, memory,
                         {tgt_mask, memory_mask, tgt_key_padding_mask, memory_key_padding_mask});
}

at::Tensor TransformerEncoderImpl::forward(const at::Tensor& src, const at::Tensor& src_mask,
                                           const at::Tensor& src_key_padding_mask) {
  const at::Tensor output = drop_in::encode(autograd::Checks("TransformerEncoder"),
                                            drop_in::layers_in<torch::nn::TransformerEncoderLayerImpl>(layers), src,
                                            src_mask, src_key_padding_mask);
  return norm.is_empty() ? output : norm.forward(output);
}

at::Tensor TransformerDecoderImpl::forward(const at::Tensor& tgt, const at::Tensor& memory, const at::Tensor& tgt_mask,
                                           const at::Tensor& memory_mask, const at::Tensor& tgt_key_padding_mask,
                                           const at::Tensor& memory_key_padding_mask) {
  const at::Tensor output = drop_in::decode(
      autograd::Checks("TransformerDecoder"), drop_in::layers_in<torch::nn::TransformerDecoderLayerImpl>(layers), tgt,
      memory, {tgt_mask, memory_mask, tgt_key_padding_mask, memory_key_padding_mask});
  return norm.is_empty() ? output : norm.forward(output);
}

}  // namespace heddle
