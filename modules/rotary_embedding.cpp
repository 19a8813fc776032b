#include <heddle/modules/kv_cache.h>
#include <heddle/modules/rotary_embedding.h>
#include <heddle/modules/support/options.h>
#include <torch/types.h>

#include <cmath>
#include <numbers>

namespace heddle {
namespace {

constexpr double kFullTurn = 2 * std::numbers::pi;

// The arithmetic is in float32 and in the order of `transformers`, since a far position magnifies each rounding.
at::Tensor pair_exponents(int64_t channels, at::Device device = at::kCPU) {
  return at::arange(0, channels, 2, at::dtype(at::kFloat).device(device)) / channels;
}

// YaRN (Peng et al., 2023) keeps the pairs that turn often within the original length, and stretches those that do not.
at::Tensor yarn_share_stretched(const RotaryOptions& options, int64_t channels) {
  const auto pair_that_turns = [&](double times) {
    const double period = static_cast<double>(options.original_positions()) / (times * kFullTurn);
    return static_cast<double>(channels) * std::log(period) / (2 * std::log(options.theta()));
  };
  double first = pair_that_turns(options.beta_fast());
  double last = pair_that_turns(options.beta_slow());
  first = std::max(options.truncate() ? std::floor(first) : first, 0.0);
  last = std::min(options.truncate() ? std::ceil(last) : last, static_cast<double>(channels - 1));
  return ((at::arange(channels / 2, at::kFloat) - first) / (first == last ? 0.001 : last - first)).clamp(0, 1);
}

at::Tensor llama3_share_stretched(const RotaryOptions& options, const at::Tensor& frequencies) {
  const at::Tensor turns = frequencies * (static_cast<double>(options.original_positions()) / kFullTurn);
  return ((options.high_freq_factor() - turns) / (options.high_freq_factor() - options.low_freq_factor())).clamp(0, 1);
}

at::Tensor scaled_frequencies(const RotaryOptions& options, int64_t channels) {
  const at::Tensor periods = at::pow(options.theta(), pair_exponents(channels));
  at::Tensor plain = periods.reciprocal();
  const auto stretched = [&](const at::Tensor& share) {
    return plain / options.factor() * share + plain * (1 - share);
  };
  switch (options.scaling()) {
    case RotaryScaling::kLinear:
      return plain / options.factor();
    case RotaryScaling::kProportional:
      plain.slice(0, static_cast<int64_t>(options.fraction() * static_cast<double>(channels) / 2)).zero_();
      return plain / options.factor();
    case RotaryScaling::kYarn:
      return stretched(yarn_share_stretched(options, channels));
    case RotaryScaling::kLlama3:
      return stretched(llama3_share_stretched(options, plain));
    case RotaryScaling::kLongRope:
      return (at::stack({at::tensor(options.short_factor()), at::tensor(options.long_factor())}).to(at::kFloat) *
              periods)
          .reciprocal();
    case RotaryScaling::kNone:
    case RotaryScaling::kDynamic:  // Dynamic scaling stretches the angles for each batch.
      break;
  }
  return plain;
}

double table_factor(const RotaryOptions& options) {
  const double growth = std::log(std::max(options.factor(), 1.0));
  if (options.scaling() == RotaryScaling::kYarn) return options.attention_factor().value_or(1 + (growth / 10));
  if (options.scaling() != RotaryScaling::kLongRope) return 1;
  return options.attention_factor().value_or(std::sqrt(1 + (growth / std::log(options.original_positions()))));
}

at::Tensor longest_length(const at::Tensor& positions) {
  return positions.numel() > 0 ? positions.max() + 1 : positions.new_zeros({});
}

// Returns the length of each token's sequence, for sequences that lie end to end and each count from 0.
at::Tensor lengths_of_sequences(const at::Tensor& positions) {
  const at::Tensor flat = positions.flatten();
  const at::Tensor first_tokens = at::arange(flat.size(0), flat.options()) - flat;
  return flat.scatter_reduce(0, first_tokens, flat + 1, "amax").gather(0, first_tokens).view_as(positions);
}

// Returns [B, 1]: each sequence's length with its new tokens, but not their padding.
at::Tensor lengths_in_cache(const CacheExtension& cache) {
  const at::Tensor before = cache.slots.slice(1, 0, 1);
  if (std::ranges::min(cache.real) == cache.slots.size(1)) return before + cache.slots.size(1);
  return before + at::tensor(cache.real).to(before.device()).unsqueeze(1);
}

}  // namespace

void describe(yaml::Fields& fields, RotaryOptions& options) {
  using enum RotaryScaling;
  const auto positive = [&](const char* key, double& value) {
    fields.optional(key, value);
    fields.check(value > 0, key, "must be positive");
  };
  positive("theta", options.theta());
  fields.optional("fraction", options.fraction());
  fields.check(options.fraction() > 0 && options.fraction() <= 1, "fraction", "must be in (0, 1]");
  fields.optional("interleaved", options.interleaved());
  fields.choice("scaling", options.scaling(),
                {"none", "linear", "dynamic", "yarn", "longrope", "llama3", "proportional"});
  const RotaryScaling scaling = options.scaling();
  if (scaling == kNone && fields.has("scaling") && !fields.has("factor")) options.factor(1);
  positive("factor", options.factor());
  fields.check(scaling != kNone || options.factor() == 1, "factor", "needs a scaling");
  if (scaling == kNone || scaling == kLinear || scaling == kProportional) return;

  fields.optional("original_positions", options.original_positions());
  fields.check(options.original_positions() > 1, "original_positions",
               "must be the length of the model's first training");
  if (scaling == kDynamic || scaling == kLongRope) fields.optional("per_sequence", options.per_sequence());
  if (scaling == kYarn || scaling == kLongRope) fields.optional("attention_factor", options.attention_factor());
  if (scaling == kYarn) {
    fields.check(options.theta() > 1, "theta", "must be above 1 under yarn");
    positive("beta_fast", options.beta_fast());
    positive("beta_slow", options.beta_slow());
    fields.optional("truncate", options.truncate());
  } else if (scaling == kLongRope) {
    for (const auto& [key, divisors] :
         {std::pair{"short_factor", &options.short_factor()}, {"long_factor", &options.long_factor()}}) {
      fields.optional(key, *divisors);
      fields.check(!divisors->empty() && std::ranges::min(*divisors) > 0, key, "must be a list of positive numbers");
    }
  } else if (scaling == kLlama3) {
    positive("low_freq_factor", options.low_freq_factor());
    fields.optional("high_freq_factor", options.high_freq_factor());
    fields.check(options.high_freq_factor() > options.low_freq_factor(), "high_freq_factor",
                 "must be above low_freq_factor");
  }
}

RotaryEmbeddingImpl::RotaryEmbeddingImpl(int64_t head_dim, RotaryOptions settings)
    : options(std::move(settings)), head_dim_(head_dim) {
  RotaryEmbeddingImpl::reset();
}

void RotaryEmbeddingImpl::reset() {
  modules::validate(options);
  const double paired = options.scaling() == RotaryScaling::kProportional ? 1 : options.fraction();
  const auto channels = static_cast<int64_t>(static_cast<double>(head_dim_) * paired);
  TORCH_CHECK_VALUE(channels > 0 && channels % 2 == 0, "RotaryEmbedding: it rotates pairs, but a fraction of ", paired,
                    " of a head of ", head_dim_, " is ", channels, " channels");
  TORCH_CHECK_VALUE(
      options.scaling() != RotaryScaling::kLongRope ||
          (std::ssize(options.short_factor()) == channels / 2 && std::ssize(options.long_factor()) == channels / 2),
      "RotaryEmbedding: short_factor and long_factor must each have ", channels / 2, " entries");
  frequencies_ = scaled_frequencies(options, channels);
}

void RotaryEmbeddingImpl::pretty_print(std::ostream& stream) const { modules::print(stream, options); }

void RotaryEmbeddingImpl::to(torch::Device device, torch::Dtype /*dtype*/, bool non_blocking) {
  to(device, non_blocking);
}

void RotaryEmbeddingImpl::to(torch::Dtype /*dtype*/, bool /*non_blocking*/) {}

void RotaryEmbeddingImpl::to(torch::Device device, bool non_blocking) {
  frequencies_ = frequencies_.to(device, non_blocking);
}

bool RotaryEmbeddingImpl::depends_on_length() const {
  return options.scaling() == RotaryScaling::kDynamic || options.scaling() == RotaryScaling::kLongRope;
}

// The length stays on the device, so that the host does not wait for it.
at::Tensor RotaryEmbeddingImpl::frequencies_for(const at::Tensor& positions, const at::Tensor& lengths) const {
  at::Tensor frequencies = frequencies_.to(positions.device());
  if (!depends_on_length()) return frequencies;
  const at::Tensor length = lengths.defined() ? lengths.unsqueeze(-1) : longest_length(positions);
  const int64_t original = options.original_positions();
  if (options.scaling() == RotaryScaling::kLongRope)
    return at::where(length > original, frequencies[1], frequencies[0]);
  const int64_t channels = 2 * frequencies.size(0);
  const at::Tensor growth = options.factor() * length.clamp_min(original) / original - (options.factor() - 1);
  const double power = static_cast<double>(channels) / static_cast<double>(std::max<int64_t>(channels - 2, 1));
  return (options.theta() * growth.pow(power)).pow(pair_exponents(channels, positions.device())).reciprocal();
}

RotaryTables RotaryEmbeddingImpl::forward(const at::Tensor& positions) const {
  TORCH_CHECK_VALUE(positions.defined() && (positions.dim() == 1 || positions.dim() == 2),
                    "RotaryEmbedding: positions must be [S] or [B, S], but are ", positions.sizes());
  return tables_at(positions, {});
}

RotaryTables RotaryEmbeddingImpl::tables_at(const at::Tensor& positions, const at::Tensor& lengths) const {
  const at::Tensor angles = positions.to(at::kFloat).unsqueeze(-1) * frequencies_for(positions, lengths);
  const double factor = table_factor(options);
  const auto scaled = [&](const at::Tensor& table) { return factor == 1 ? table : table * factor; };
  return {scaled(angles.cos()), scaled(angles.sin()), options.interleaved()};
}

RotaryTables RotaryEmbeddingImpl::tables_of(const BatchLayout& batch, at::IntArrayRef tokens, at::Device device) const {
  const bool is_per_sequence = options.per_sequence() && depends_on_length();
  if (batch.positions.defined()) {
    return is_per_sequence && batch.cache ? tables_at(batch.positions, lengths_in_cache(*batch.cache))
                                          : forward(batch.positions);
  }
  const at::Tensor positions = batch.whole_positions_of(tokens, device);
  const RotaryTables whole = tables_at(positions, is_per_sequence ? lengths_of_sequences(positions) : at::Tensor());
  return {batch.split.own(whole.cos, -2), batch.split.own(whole.sin, -2), whole.interleaved};
}

}  // namespace heddle
