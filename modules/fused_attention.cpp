#include <heddle/autograd/attention/fused.h>
#include <heddle/autograd/block_sparse.h>
#include <heddle/modules/fused_attention.h>
#include <heddle/modules/support/attention_members.h>
#include <heddle/modules/support/cached_attention.h>
#include <heddle/modules/support/options.h>

namespace heddle {
namespace {

/// One call of either module, as the fused attention takes it.
class ModuleCall {
 public:
  template <typename Module>
  ModuleCall(Module& module, const at::Tensor& input, const at::Tensor& given_mask, const at::Tensor& memory,
             const BatchLayout& batch)
      : arguments_{input, (module.qkv ? module.qkv : module.q)->weights(), module.options.num_heads(),
                   given_mask.defined() ? given_mask : batch.mask},
        options_(modules::call_options<FusedAttentionFuncOptions>(module)),
        check_(module.options.kType),
        members_(module) {
    check_.floats("input", input);
    check_(input.dim() == 2 || input.dim() == 3, "input must be [B, S, E] or [B * S, E], but is ", input.sizes());
    check_(!given_mask.defined() || !batch.mask.defined(), "both the call and its BatchLayout have a mask");
    check_(!batch.cache || !batch.split.attend, "a KV cache excludes context parallelism");
    options_.num_kv_heads(module.options.num_kv_heads()).memory(memory);
    options_.cu_seqlens(batch.cu_seqlens).max_seqlen(batch.max_seqlen);
    if (batch.key_lengths.defined()) options_.key_lengths(batch.key_lengths);
    if (members_.sinks.defined()) options_.sinks(members_.sinks);
    if (members_.alibi) options_.alibi_slopes(members_.alibi->slopes);
    for (const auto& [name, tensor] : members_.tensors) options_.tensor(name, tensor);
    for (const auto& [name, tensor] : batch.tensors) options_.tensor(name, tensor);
    if (batch.keep_cache) options_.keep_cache(batch.keep_cache);
    add_projections(module.options.projections());
    add_shared_keys(module.options.projections(), batch.shared_keys.get());

    // A flat input's mask says how long its sequences are.
    const at::Tensor& mask = arguments_.mask;
    const bool is_flat = input.dim() == 2 && !batch.cu_seqlens.defined() && mask.defined() && mask.dim() == 4;
    const at::IntArrayRef tokens = is_flat ? mask.sizes().slice(3) : input.sizes().slice(0, input.dim() - 1);
    add_rotary(batch, tokens, input.device());
    if (batch.block_layout.defined()) {
      options_.layout(batch.block_layout).block_size(batch.block_size);
    } else if (members_.sparse) {
      add_pattern(batch, module.options.num_heads(), tokens.back(), input.device());
    }
    if (batch.cache) add_cache(*batch.cache);
    if (batch.split.attend) add_split(batch.split);
  }

  /// Makes the call normalize its input first.
  ModuleCall& after(const FusedNorm& norm) {
    arguments_.norm_weight = norm->weight;
    arguments_.norm_bias = norm->bias;
    options_.norm_type(norm->options.norm_type()).eps(norm->options.eps());
    return *this;
  }

  /// Makes the call take its input from a norm, whose stand-in it was given.
  ModuleCall& after(autograd::PendingNorm& norm) {
    arguments_.pending_norm = &norm;
    return *this;
  }

  [[nodiscard]] FusedAttentionOutputs run() const { return run_fused_attention(check_, arguments_, options_); }

  [[nodiscard]] FusedAttentionOutputs run_with_weights() const {
    autograd::FusedAttentionArguments arguments = arguments_;
    FusedAttentionFuncOptions options = options_;
    if (chooser_ != nullptr && !has_cache_) {
      options.layout(chosen_layout());
      arguments.attend = nullptr;
    }
    return run_fused_attention_with_weights(check_, arguments, options.backend("auto"));
  }

 private:
  void add_projections(const modules::ProjectionSettings& settings) {
    options_.output_gate(settings.output_gate).keys_as_values(settings.keys_as_values).value_norm(settings.value_norm);
    options_.qk_norm_across_heads(settings.qk_norm_across_heads).qk_norm_eps(settings.qk_norm_eps);
    if (members_.out) arguments_.out = members_.out->weights();
    if (members_.kv) options_.memory_weights(members_.kv->weights());
    if (members_.k_norm) options_.key_norm_weight(members_.k_norm->weight);
    if (!members_.q_norm) return;
    options_.query_norm_weight(members_.q_norm->weight);
    options_.qk_norm_type(members_.q_norm->options.norm_type()).qk_norm_eps(members_.q_norm->options.eps());
  }

  void add_shared_keys(const modules::ProjectionSettings& settings, SharedKeys* shared) {
    check_(shared != nullptr || (!settings.share_keys && !settings.keys_from),
           "share_keys and keys_from need a BatchLayout that has `shared_keys`");
    if (const std::optional<std::string>& name = settings.share_keys) {
      arguments_.share_keys = [shared, own = *name, layer = &members_](const at::Tensor& key, const at::Tensor& value) {
        (*shared)[own] = {key, value, layer};
      };
    } else if (const std::optional<std::string>& source = settings.keys_from) {
      const auto earlier = shared->find(*source);
      check_(earlier != shared->end() && earlier->second.key.defined(), "keys_from is '", *source,
             "', but no earlier module has that as its share_keys");
      arguments_.earlier_key = earlier->second.key;
      arguments_.earlier_value = earlier->second.value;
      earlier_layer_ = earlier->second.layer;
    }
  }

  void add_rotary(const BatchLayout& batch, at::IntArrayRef tokens, at::Device device) {
    const RotaryEmbedding& own = members_.rotary;
    if (batch.rotary.cos.defined() || batch.rotary.sin.defined()) {
      check_(!own || own->options.interleaved() == batch.rotary.interleaved,
             "its rotary option and the BatchLayout's tables differ in `interleaved`");
      options_.rotary(batch.rotary);
    } else if (own) {
      options_.rotary(own->tables_of(batch, tokens, device));
    }
  }

  void add_pattern(const BatchLayout& batch, int64_t heads, int64_t tokens, at::Device device) {
    const at::Tensor& memory = options_.memory();
    const int64_t queries = batch.cache ? batch.cache->capacity : tokens * batch.split.parts;
    const int64_t keys = memory.defined() ? memory.size(-2) * batch.split.parts : queries;
    const BlockSparseAttentionOptions& sparse = members_.sparse->options;
    check_(
        !options_.bottom_right() || queries == keys || !sparse.pattern().serves_any_length(),
        "`sparse` counts its rows from the first key, so with bottom_right it needs as many queries as keys, but has ",
        queries, " and ", keys, "; decode with a KvCache");
    options_.block_size(sparse.block_size());
    if (sparse.pattern().depends_on_input()) return add_choice(batch);
    options_.layout(members_.sparse->layout_for(heads, queries, keys, device, options_.shared()));
  }

  void add_choice(const BatchLayout& batch) {
    check_(!batch.cu_seqlens.defined(), "packed sequences exclude `sparse`");
    check_(!batch.split.attend, "top_k needs all of a sequence's keys, so it excludes context parallelism");
    check_(!batch.cache || (options_.is_causal() && options_.window_left() < 0),
           "with a KV cache, top_k needs `causal` and no window_left");
    chooser_ = members_.sparse.get();
    if (batch.cache) return;
    arguments_.attend = [chooser = chooser_, is_cross = options_.memory().defined()](
                            const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                            const at::Tensor& mask, const SharedOptions& options) {
      return block_sparse_attention(query, key, value, chooser->layout_for(query, key, mask, options, is_cross),
                                    chooser->options.block_size(), mask,
                                    BlockSparseAttentionFuncOptions().shared(options));
    };
  }

  /// Runs the call as far as Q and K, and returns the layout that the pattern chooses from those.
  [[nodiscard]] at::Tensor chosen_layout() const {
    const at::NoGradGuard no_grad;
    at::Tensor layout;
    autograd::FusedAttentionArguments choosing = arguments_;
    choosing.out.reset();
    choosing.attend = [&](const at::Tensor& query, const at::Tensor& key, const at::Tensor& /*value*/,
                          const auto&... rest) {
      layout = chooser_->layout_for(query, key, rest..., options_.memory().defined());
      return query;
    };
    run_fused_attention(check_, choosing, options_);
    return layout;
  }

  void add_cache(const CacheExtension& cache) {
    const void* const layer = &members_;
    const at::Tensor memory = options_.memory();
    const at::Tensor layout = std::exchange(options_.layout(), {});
    check_((!layout.defined() && chooser_ == nullptr) || (!arguments_.mask.defined() && !memory.defined()),
           "with a KV cache, `sparse` excludes a mask and a memory");
    if (layout.defined()) arguments_.mask = modules::mask_of_new_tokens(cache, layout, options_.block_size());
    has_cache_ = true;
    if (earlier_layer_ != nullptr) {
      arguments_.attend = [&cache, earlier = earlier_layer_, chooser = chooser_](
                              const at::Tensor& query, const auto& /*key*/, const auto& /*value*/,
                              const auto&... rest) {
        return modules::attend_to_cached_keys(cache, earlier, chooser, query, rest...);
      };
      return;
    }
    if (!memory.defined()) {
      arguments_.attend = std::bind_front(modules::attend_to_cache, std::cref(cache), layer, chooser_);
      return;
    }
    if (modules::has_cached_memory(cache, layer)) options_.memory(memory.slice(-2, 0, 0));
    arguments_.attend = std::bind_front(modules::attend_to_cached_memory, std::cref(cache), layer);
  }

  void add_split(const SequenceSplit& split) {
    arguments_.attend = [&split, layout = std::exchange(options_.layout(), {}), size = options_.block_size()](
                            const auto&... call) { return split.attend(call..., layout, size); };
  }

  autograd::FusedAttentionArguments arguments_;
  FusedAttentionFuncOptions options_;
  autograd::Checks check_;
  AttentionMembers& members_;
  const void* earlier_layer_ = nullptr;          ///< the module that `keys_from` names
  BlockSparseAttentionImpl* chooser_ = nullptr;  ///< `sparse`, if its pattern depends on the input
  bool has_cache_ = false;
};

template <typename Module>
at::Tensor attend_after_norm(Module& module, Residual& residual, const NormWeights& norm, const at::Tensor& mask,
                             const at::Tensor& memory, const BatchLayout& batch) {
  autograd::PendingNorm pending(autograd::Checks(module.options.kType), residual, norm);
  return ModuleCall(module, pending.stand_in(), mask, memory, batch).after(pending).run().context;
}

}  // namespace

FusedAttentionImpl::FusedAttentionImpl(FusedAttentionOptions settings) : options(std::move(settings)) {
  FusedAttentionImpl::reset();
}

void FusedAttentionImpl::reset() {
  modules::validate(options);
  modules::register_members(*this, *this, options.projections(), options.kType);
}

void FusedAttentionImpl::pretty_print(std::ostream& stream) const { modules::print(stream, options); }

at::Tensor FusedAttentionImpl::forward(const at::Tensor& input, const at::Tensor& mask, const at::Tensor& memory,
                                       const BatchLayout& batch) {
  return ModuleCall(*this, input, mask, memory, batch).run().context;
}

at::Tensor FusedAttentionImpl::forward_pre_norm(Residual& residual, const NormWeights& norm, const at::Tensor& mask,
                                                const at::Tensor& memory, const BatchLayout& batch) {
  return attend_after_norm(*this, residual, norm, mask, memory, batch);
}

at::Tensor FusedAttentionImpl::forward_after(autograd::PendingNorm& norm, const at::Tensor& mask,
                                             const at::Tensor& memory, const BatchLayout& batch) {
  return ModuleCall(*this, norm.stand_in(), mask, memory, batch).after(norm).run().context;
}

FusedAttentionOutputs FusedAttentionImpl::forward_with_weights(const at::Tensor& input, const at::Tensor& mask,
                                                               const at::Tensor& memory, const BatchLayout& batch) {
  return ModuleCall(*this, input, mask, memory, batch).run_with_weights();
}

FusedAttentionWithLayerNormImpl::FusedAttentionWithLayerNormImpl(FusedAttentionWithLayerNormOptions settings)
    : options(std::move(settings)) {
  FusedAttentionWithLayerNormImpl::reset();
}

void FusedAttentionWithLayerNormImpl::reset() {
  modules::validate(options);
  norm = register_module(
      "norm", FusedNorm(FusedNormOptions(options.embed_dim()).norm_type(options.norm_type()).eps(options.eps())));
  modules::register_members(*this, *this, options.projections(), options.kType);
}

void FusedAttentionWithLayerNormImpl::pretty_print(std::ostream& stream) const { modules::print(stream, options); }

std::tuple<at::Tensor, at::Tensor> FusedAttentionWithLayerNormImpl::forward(const at::Tensor& input,
                                                                            const at::Tensor& mask,
                                                                            const at::Tensor& memory,
                                                                            const BatchLayout& batch) {
  const FusedAttentionOutputs outputs = ModuleCall(*this, input, mask, memory, batch).after(norm).run();
  return {outputs.context, outputs.normed};
}

at::Tensor FusedAttentionWithLayerNormImpl::forward_pre_norm(Residual& residual, const at::Tensor& mask,
                                                             const at::Tensor& memory, const BatchLayout& batch) {
  return attend_after_norm(*this, residual, norm->weights(), mask, memory, batch);
}

FusedAttentionOutputs FusedAttentionWithLayerNormImpl::forward_with_weights(const at::Tensor& input,
                                                                            const at::Tensor& mask,
                                                                            const at::Tensor& memory,
                                                                            const BatchLayout& batch) {
  return ModuleCall(*this, input, mask, memory, batch).after(norm).run_with_weights();
}

}  // namespace heddle
