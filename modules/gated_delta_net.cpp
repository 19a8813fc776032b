#include <heddle/autograd/attention/options.h>
#include <heddle/autograd/layers/delta_mixer.h>
#include <heddle/autograd/layers/operations.h>
#include <heddle/autograd/layers/residual.h>
#include <heddle/autograd/support/autocast.h>
#include <heddle/modules/factory.h>
#include <heddle/modules/gated_delta_net.h>
#include <heddle/modules/kv_cache.h>
#include <heddle/modules/support/options.h>
#include <torch/types.h>

#include <algorithm>
#include <array>
#include <cmath>

namespace heddle {
namespace {

using backends::DeltaMixer;

const bool kGatedDeltaNetIsInYaml = add_yaml_module<GatedDeltaNetImpl>();

struct DeltaCarry : CacheEntry, DeltaMixer::Carry {};

/// Draws `dt_bias` as Mamba-2 does, so that softplus of it is log-uniform. Heads then start with all spans of memory.
at::Tensor initial_dt_bias(int64_t heads) {
  return torch::empty({heads}).uniform_(std::log(1e-3), std::log(0.1)).exp().expm1().log();
}

void check_delta_call(const autograd::Checks& check, const at::Tensor& input, int64_t width, const BatchLayout& batch) {
  const bool is_packed = batch.cu_seqlens.defined();
  check.floats("input", input);
  check((input.dim() == 3 || (is_packed && input.dim() == 2)) && input.size(-1) == width,
        "input must be [B, S, E], or [B * S, E] when it is packed, with E = ", width, ", but is ", input.sizes());
  check(!batch.split.attend && batch.split.parts == 1,
        "context parallelism is not implemented for a recurrent layer, whose state runs through the whole sequence");
  const std::array layouts{is_packed, batch.key_lengths.defined(), batch.mask.defined(), batch.cache != nullptr};
  check(std::ranges::count(layouts, true) <= 1,
        "the layout may have only one of cu_seqlens, key_lengths, a mask and a cache");
  if (!batch.cache) return;
  const at::Tensor& slots = batch.cache->slots;
  check(input.sizes().slice(0, 2) == slots.sizes(), "the cache was extended by [B, S] = ", slots.sizes(),
        ", but the input is ", input.sizes());
  check.same_device("the input", input, "the cache", slots);
}

/// Returns how many of each sequence's leading tokens are real, as int64 [B], if the layout has such counts.
at::Tensor real_token_counts(const autograd::Checks& check, const at::Tensor& input, const BatchLayout& batch) {
  if (batch.cache && std::ranges::min(batch.cache->real) < input.size(1)) {
    return torch::tensor(batch.cache->real).to(input.device());
  }
  if (!batch.key_lengths.defined()) return {};
  const at::Tensor counts = checked_lengths(check, "key_lengths", batch.key_lengths, input);
  check(counts.size(0) == input.size(0), "key_lengths must be [B] = [", input.size(0), "], but is ", counts.sizes());
  return counts.to(at::kLong);
}

/// Returns the input as [B, S, E], with B = 1 if it is packed, and with zeros in place of the padding. Zeros before a
/// sequence leave the state and the convolution as they start, and a token of zeros closes its own gate z.
at::Tensor delta_sequences(const autograd::Checks& check, const at::Tensor& input, const at::Tensor& real,
                           const BatchLayout& batch) {
  if (batch.cu_seqlens.defined()) return input.flatten(0, -2).unsqueeze(0);
  if (real.defined()) {
    return input.masked_fill(at::arange(input.size(1), real.options()).unsqueeze(1) >= real.view({-1, 1, 1}), 0);
  }
  const at::Tensor& mask = batch.mask;
  if (!mask.defined()) return input;
  check.same_device("mask", mask, "the input", input);
  check(mask.scalar_type() == at::kBool && mask.sizes().equals({input.size(0), 1, 1, input.size(1)}),
        "a recurrent layer takes no mask but a padding mask, which is bool [B, 1, 1, S]; this one is ",
        mask.scalar_type(), " ", mask.sizes());
  return input.masked_fill(mask.logical_not().squeeze(1).mT(), 0);
}

at::Tensor extend_delta_carry(const CacheExtension& cache, const void* layer, const DeltaMixer::Call& call,
                              const at::Tensor& real) {
  const autograd::Checks check("KvCache");
  const DeltaMixer::Inputs& inputs = call;
  backends::for_each_tensor(inputs, [&](const at::Tensor& input) {
    check(!input.requires_grad() || !at::GradMode::is_enabled(),
          "it has no gradient; run the model under torch::NoGradGuard");
  });
  const autograd::NoAutocast no_autocast;
  return cache.extend<DeltaCarry>(layer, [&](DeltaCarry& own) {
    DeltaMixer::Carry& carry = own;
    if (own.extensions == 0) carry = DeltaMixer::first_carry(call);
    check.same_kind("the new tokens", call.qkvz, "the cache", carry.tail);
    return DeltaMixer::extend(call, carry, real);
  });
}

}  // namespace

void describe(yaml::Fields& fields, GatedDeltaNetOptions& options) {
  modules::describe_type(fields, GatedDeltaNetOptions::kType);
  modules::describe_heads(fields, options.embed_dim(), options.num_heads(), "num_key_heads", options.num_key_heads(),
                          options.head_dim());
  modules::describe_size(fields, "value_head_dim", options.value_head_dim());
  modules::describe_size(fields, "convolution_size", options.convolution_size());
  fields.optional("eps", options.eps());
  fields.check(options.eps() > 0, "eps", "must be positive");
  fields.optional_section("lora", options.lora());
}

GatedDeltaNetImpl::GatedDeltaNetImpl(GatedDeltaNetOptions settings) : options(std::move(settings)) {
  GatedDeltaNetImpl::reset();
}

void GatedDeltaNetImpl::reset() {
  modules::validate(options);
  const int64_t width = options.embed_dim();
  const int64_t heads = options.num_heads();
  const int64_t key_dim = options.head_dim().value_or(width / heads);
  const int64_t value_dim = options.value_head_dim().value_or(key_dim);
  const int64_t values = heads * value_dim;
  const int64_t channels = (2 * options.num_key_heads().value_or(heads) * key_dim) + values;
  const auto linear = [&](const char* name, int64_t inputs, const std::vector<LinearPart>& parts) {
    return register_module(name,
                           FusedLinear(FusedLinearOptions(inputs, parts).bias(false).placement(options.placement())));
  };
  // With b and a in the same weight, the rows of its result would lose their alignment for most numbers of heads.
  qkvz = linear("qkvz", width, {{"qkv", channels}, {"z", values}});
  ba = linear("ba", width, {{"b", heads}, {"a", heads}});
  const double bound = 1 / std::sqrt(static_cast<double>(options.convolution_size()));
  convolution = register_parameter("convolution",
                                   torch::empty({channels, 1, options.convolution_size()}).uniform_(-bound, bound));
  a_log = register_parameter("A_log", torch::empty({heads}).uniform_(1, 16).log());
  dt_bias = register_parameter("dt_bias", initial_dt_bias(heads));
  norm = register_module("norm", FusedNorm(FusedNormOptions(value_dim).norm_type(NormType::kRms).eps(options.eps())));
  out = linear("out", values, {{"out", width}});
  if (const std::optional<LoraOptions>& lora = options.lora())
    register_module("lora", add_lora(*lora, {qkvz, ba, out}));
}

void GatedDeltaNetImpl::pretty_print(std::ostream& stream) const { modules::print(stream, options); }

at::Tensor GatedDeltaNetImpl::forward(const at::Tensor& input, const BatchLayout& batch) {
  return mix(input, batch, nullptr);
}

at::Tensor GatedDeltaNetImpl::mix(const at::Tensor& input, const BatchLayout& batch, autograd::PendingNorm* pending) {
  const autograd::Checks check(GatedDeltaNetOptions::kType);
  check_delta_call(check, input, options.embed_dim(), batch);
  const at::Tensor real = real_token_counts(check, input, batch);
  at::Tensor tokens = autograd::stand_in_with_width(input, options.embed_dim());
  if (batch.cu_seqlens.defined()) tokens = tokens.flatten(0, -2).unsqueeze(0);
  backends::Linear::Layer first = checked_linear(check, "qkvz.", tokens, qkvz->weights());
  if (pending == nullptr) {
    tokens = autograd::autocast(input);
  } else {
    // Padding is cleared after the norm, so only a batch without any can have the norm's FP8 copies. `ba` reads floats.
    tokens = real.defined() || batch.mask.defined() ? pending->run() : pending->run_for(first, /*keeps_floats=*/true);
  }
  tokens = delta_sequences(check, tokens, real, batch);
  const auto widened = [&](const char* name, const at::Tensor& parameter) {
    check.same_device(name, parameter, "the input", input);
    return parameter.to(accumulation_type(tokens));
  };
  DeltaMixer::Call call{{autograd::run_linear(tokens, first), ba(tokens), widened("convolution", convolution),
                         widened("A_log", a_log), widened("dt_bias", dt_bias), widened("norm.weight", norm->weight)},
                        {options.num_key_heads().value_or(options.num_heads()), options.eps()}};
  if (batch.cu_seqlens.defined()) {
    call.cu_seqlens = checked_lengths(check, "cu_seqlens", batch.cu_seqlens, input);
    check(call.cu_seqlens.size(0) > 1, "cu_seqlens must be [sequences + 1], with at least one sequence, but is ",
          call.cu_seqlens.sizes());
  }
  if (batch.cache) return out(extend_delta_carry(*batch.cache, this, call, real));
  const at::Tensor like = autograd::stand_in_with_width(input, call.a_log.size(0) * call.norm.size(0));
  const backends::Linear::Layer projection = checked_linear(check, "out.", like, out->weights());
  call.forms = projection.input_forms();
  const DeltaMixer::Outputs mixed = autograd::run_delta_mixer(call);
  return autograd::run_linear(mixed.output.view(like.sizes()), projection.with_input(mixed.float8));
}

}  // namespace heddle
