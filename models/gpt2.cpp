// GPT-2 (Radford et al., 2019), with the names of Hugging Face's GPT2LMHeadModel in its checkpoints.

#include <heddle/heddle.h>
#include <heddle/models/layers.h>
#include <heddle/models/registry.h>
#include <heddle/models/settings.h>
#include <torch/torch.h>

#include <set>

namespace heddle::models {
namespace {

/// The defaults are those of GPT-2 124M.
struct Gpt2Config : LanguageModelConfig {
  explicit Gpt2Config(const nlohmann::json& json) {
    require_setting(json, "activation_function", {"gelu_new", "gelu_pytorch_tanh", "gelu_fast"});
    for (const char* key : {"scale_attn_weights", "tie_word_embeddings"}) require_setting(json, key, {true});
    for (const char* key : {"scale_attn_by_inverse_layer_idx", "add_cross_attention"}) {
      require_setting(json, key, {false});
    }
    // Where transformers has two names for a size, its generic one wins.
    layers = read_size(json, "num_hidden_layers", read_size(json, "n_layer", 12));
    vocab_size = read_size(json, "vocab_size", 50257);
    positions = read_size(json, "max_position_embeddings", read_size(json, "n_positions", 1024));
    mlp_width = read_setting<int64_t>(json, "n_inner");
    dropout = read_real(json, "resid_pdrop", 0.1);
    embedding_dropout = read_real(json, "embd_pdrop", 0.1);
    attention.embed_dim(read_size(json, "hidden_size", read_size(json, "n_embd", 768)))
        .num_heads(read_size(json, "num_attention_heads", read_size(json, "n_head", 12)))
        .dropout(read_real(json, "attn_pdrop", 0.1))
        .eps(read_real(json, "layer_norm_epsilon", 1e-5))
        .causal(true)
        .output_projection(true);
  }

  [[nodiscard]] nlohmann::json to_json() const override {
    return {{"model_type", "gpt2"},
            {"architectures", {"GPT2LMHeadModel"}},
            {"n_layer", layers},
            {"vocab_size", vocab_size},
            {"n_positions", positions},
            {"n_inner", mlp_width ? nlohmann::json(*mlp_width) : nlohmann::json()},
            {"n_embd", attention.embed_dim()},
            {"n_head", attention.num_heads()},
            {"embd_pdrop", embedding_dropout.value_or(dropout)},
            {"resid_pdrop", dropout},
            {"attn_pdrop", attention.dropout()},
            {"layer_norm_epsilon", attention.eps()}};
  }

  void describe(yaml::Fields& model) override {
    describe_size(model, "layers", layers, kMaxLayers);
    describe_size(model, "vocab_size", vocab_size);
    describe_size(model, "positions", positions);
    model.optional("mlp_width", mlp_width);
    check_size(model, "mlp_width", mlp_width.value_or(1));
    describe_dropout(model, dropout, "embedding_dropout", embedding_dropout);
    describe_attention(model, attention);
    describe_sparse(model);
  }

  void describe_sparse(yaml::Fields& model) {
    BlockSparseAttentionOptions options = sparse.value_or(BlockSparseAttentionOptions());
    const yaml::Description keys = [&](yaml::Fields& fields) { describe_layout(fields, options); };
    yaml::Node section = sparse ? yaml::write(keys) : yaml::Node();
    model.optional("sparse", section);
    if (!model.is_reading()) return;
    sparse.reset();
    if (section.kind() == yaml::Node::Kind::kNull) return;
    yaml::read(section, keys);
    sparse = options;
    const std::string lost = options_lost_outside_the_module({});
    model.check(lost.empty(), "sparse", "excludes attention's " + lost);
    model.check(options.pattern().serves_any_length(), "sparse",
                "needs a pattern that serves any length, which literal and token_mask do not");
  }

  /// Sparse and split attention go around the fused module, and honour only the options that they pass on. This names
  /// every other one that is not at its default, so an option that the module gains is refused until they take it.
  [[nodiscard]] std::string options_lost_outside_the_module(std::set<std::string> honoured) const {
    // A causal model has no use for `window_right`.
    honoured.insert({"embed_dim", "num_heads", "num_kv_heads", "head_dim", "bias", "output_projection", "eps", "causal",
                     "dropout", "scale", "backend", "window_right"});
    const yaml::Node defaults = to_yaml(FusedAttentionWithLayerNormOptions());
    const yaml::Node options = to_yaml(attention);
    std::vector<std::string> lost;
    for (const yaml::Node& option : options.children()) {
      const yaml::Node* unset = defaults.find(option.key());
      const bool is_default = unset != nullptr && unset->dump() == option.dump();
      if (!is_default && !honoured.contains(option.key())) lost.push_back(option.key());
    }
    return c10::Join(" and ", lost);
  }

  [[nodiscard]] std::vector<std::string> fixed_keys() const override {
    return with_attention_shapes({"layers", "vocab_size", "positions", "mlp_width", "attention.eps"});
  }

  [[nodiscard]] Footprint footprint(double tokens) const override {
    Footprint least = blocks_footprint(attention, layers, mlp_width.value_or(4 * attention.embed_dim()), tokens);
    least.parameters += static_cast<double>((vocab_size + positions) * attention.embed_dim());
    least.activations += 2 * tokens * static_cast<double>(vocab_size);  // These are the logits and their log-softmax.
    least.size_keys = "model.attention.embed_dim, model.layers, model.mlp_width, model.vocab_size or model.positions";
    return least;
  }

  [[nodiscard]] std::shared_ptr<LanguageModel> build() const override;

  int64_t layers;
  std::optional<int64_t> mlp_width;  ///< four times the width by default
  double dropout;                    ///< applies to what each block adds
  std::optional<double> embedding_dropout;
  FusedAttentionWithLayerNormOptions attention;
  /// Block-sparse attention takes its pattern and block size from this, and its other options from `attention`.
  std::optional<BlockSparseAttentionOptions> sparse;
};

/// Maps queries, keys and values [B, H, S, D] to the output. An empty one leaves that to the fused module.
using Attend = std::function<torch::Tensor(const torch::Tensor&, const torch::Tensor&, const torch::Tensor&)>;

class Gpt2Block : public torch::nn::Module {
 public:
  explicit Gpt2Block(const Gpt2Config& config)
      : dropout_(config.dropout),
        attention_(register_module("attention", FusedAttentionWithLayerNorm(config.attention))),
        norm_(register_module("norm", layer_norm(config.attention.embed_dim(), config.attention.eps()))) {
    const int64_t width = config.attention.embed_dim();
    const int64_t mlp_width = config.mlp_width.value_or(4 * width);
    expand_ = register_module("expand", torch::nn::Linear(width, mlp_width));
    contract_ = register_module("contract", torch::nn::Linear(mlp_width, width));
  }

  torch::Tensor forward(torch::Tensor x, const Attend& attend) {
    x = x + torch::dropout(attend ? attend_with(attend, x) : std::get<0>(attention_(x)), dropout_, is_training());
    return x + torch::dropout(contract_(torch::gelu(expand_(norm_(x)), "tanh")), dropout_, is_training());
  }

 private:
  /// This uses the weights of `attention_`, so that a dense model can go on training as a sparse one.
  torch::Tensor attend_with(const Attend& attend, const torch::Tensor& x) {
    const int64_t heads = attention_->options.num_heads();
    const int64_t key_heads = attention_->options.num_kv_heads().value_or(heads);
    const torch::Tensor projected = attention_->qkv(attention_->norm(x)).unflatten(2, {heads + (2 * key_heads), -1});
    const std::vector<torch::Tensor> parts = projected.split_with_sizes({heads, key_heads, key_heads}, 2);
    const torch::Tensor context = attend(parts[0].transpose(1, 2), parts[1].transpose(1, 2), parts[2].transpose(1, 2));
    return attention_->out(context.transpose(1, 2).flatten(2));
  }

  double dropout_;
  FusedAttentionWithLayerNorm attention_;
  torch::nn::LayerNorm norm_;
  torch::nn::Linear expand_{nullptr};
  torch::nn::Linear contract_{nullptr};
};

class Gpt2 : public LanguageModel {
 public:
  explicit Gpt2(const Gpt2Config& config)
      : config_(config),
        tokens_(register_module("tokens", torch::nn::Embedding(config.vocab_size, config.attention.embed_dim()))),
        positions_(register_module("positions", torch::nn::Embedding(config.positions, config.attention.embed_dim()))),
        blocks_(register_module("blocks", torch::nn::ModuleList())),
        norm_(register_module("norm", layer_norm(config.attention.embed_dim(), config.attention.eps()))) {
    for (int64_t layer = 0; layer < config.layers; ++layer) blocks_->push_back(std::make_shared<Gpt2Block>(config));
    if (config.sparse) {
      const auto& attention = config.attention;
      auto options = *config.sparse;
      options.causal(true).dropout(attention.dropout()).scale(attention.scale()).backend(attention.backend());
      sparse_ = register_module("sparse", BlockSparseAttention(options));
    }
    initialize(*this);
    // What the blocks add to the residual stream starts smaller in a deeper model.
    for (const auto& parameter : named_parameters()) {
      if (parameter.key().ends_with("out.weight") || parameter.key().ends_with("contract.weight")) {
        parameter->detach().div_(std::sqrt(2.0 * static_cast<double>(config.layers)));
      }
    }
  }

  torch::Tensor hidden_states(const torch::Tensor& tokens) override {
    const torch::Tensor positions =
        positions_->weight.narrow(0, is_split() ? ranks_.rank() * tokens.size(1) : 0, tokens.size(1));
    const double rate = config_.embedding_dropout.value_or(config_.dropout);
    torch::Tensor x = torch::dropout(tokens_(tokens) + positions, rate, is_training());
    const Attend unfused = sparse_ || is_split() ? std::bind_front(&Gpt2::attend, this) : Attend();
    for (const auto& block : *blocks_) {
      x = run_block(
          checkpoints_activations,
          [block, unfused](const torch::Tensor& input) { return block->as<Gpt2Block>()->forward(input, unfused); }, x);
    }
    return norm_(x);
  }

  torch::Tensor logits(const torch::Tensor& hidden) override {
    return padded_logits(hidden).narrow(-1, 0, config_.vocab_size);
  }

  torch::Tensor loss(const torch::Tensor& tokens, bool exact) override {
    const auto own = [&](const torch::Tensor& all) {
      return is_split() ? all.chunk(ranks_.size(), 1)[ranks_.rank()] : all;
    };
    const torch::Tensor padded = padded_logits(hidden_states(own(tokens.slice(1, 0, -1))));
    const torch::Tensor is_real = torch::arange(padded.size(-1), tokens.options()) < config_.vocab_size;
    const torch::Tensor log_probabilities = heddle::log_softmax(exact ? padded.to(torch::kFloat) : padded, is_real);
    return -log_probabilities.gather(-1, own(tokens.slice(1, 1)).unsqueeze(-1)).mean(torch::kFloat);
  }

  void split_sequences(const Ranks& ranks, int64_t sequence_length) override {
    const int64_t heads = config_.attention.num_heads();
    TORCH_CHECK(sequence_length % ranks.size() == 0 && heads % ranks.size() == 0, "train.context_parallel needs the ",
                ranks.size(), " ranks to divide data.sequence_length and model.attention.num_heads, but they are ",
                sequence_length, " and ", heads);
    const std::string lost = config_.options_lost_outside_the_module({"window_left", "softcap"});
    TORCH_CHECK(lost.empty(), "train.context_parallel excludes model.attention's ", lost);
    ranks_ = ranks;
  }

  /// This takes the checkpoints of both GPT2Model and GPT2LMHeadModel.
  void load_pretrained(const TensorMap& checkpoint) override {
    TensorMap renamed;
    for (const auto& [name, tensor] : checkpoint) {
      // Older checkpoints also hold the causal mask.
      if (name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias") || name == "lm_head.weight") continue;
      renamed[name.starts_with("transformer.") ? name : "transformer." + name] = tensor;
    }
    // A checkpoint may hold the tied embedding under either name, or under both.
    if (const auto head = checkpoint.find("lm_head.weight"); head != checkpoint.end()) {
      const torch::Tensor& embedding = renamed.emplace("transformer.wte.weight", head->second).first->second;
      TORCH_CHECK(embedding.equal(head->second.to(embedding.scalar_type())),
                  "the pretrained model's lm_head.weight differs from its wte.weight, but GPT-2 ties them");
    }
    load_weights(*this, renamed, weight_rules());
  }

  [[nodiscard]] WeightRules weight_rules() const override {
    return {
        {"tokens", {"transformer.wte"}},
        {"positions", {"transformer.wpe"}},
        {"blocks.*.attention.norm", {"transformer.h.*.ln_1"}},
        {"blocks.*.attention.qkv", {"transformer.h.*.attn.c_attn"}, Orientation::kInOut},
        {"blocks.*.attention.out", {"transformer.h.*.attn.c_proj"}, Orientation::kInOut},
        {"blocks.*.attention", {"transformer.h.*.attn"}},  // for parameters that an option adds
        {"blocks.*.norm", {"transformer.h.*.ln_2"}},
        {"blocks.*.expand", {"transformer.h.*.mlp.c_fc"}, Orientation::kInOut},
        {"blocks.*.contract", {"transformer.h.*.mlp.c_proj"}, Orientation::kInOut},
        {"norm", {"transformer.ln_f"}},
    };
  }

 private:
  [[nodiscard]] bool is_split() const { return is_training() && ranks_.size() > 1; }

  /// Computes the attention that the fused module does not cover: block-sparse, or across ranks.
  torch::Tensor attend(const torch::Tensor& query, const torch::Tensor& key, const torch::Tensor& value) {
    if (!is_split()) return sparse_(query, key, value);
    const auto& attention = config_.attention;
    const auto common = [&](auto options) {
      return options.is_causal(true)
          .dropout_p(attention.dropout())
          .scale(attention.scale())
          .backend(attention.backend());
    };
    if (!sparse_) {
      return context_parallel_attention(
          ranks_, query, key, value, {},
          common(
              AttentionOptions().enable_gqa(true).window_left(attention.window_left()).softcap(attention.softcap())));
    }
    const int64_t length = query.size(2) * ranks_.size();
    const int64_t size = sparse_->options.block_size();
    if (!split_layout_.defined() || split_layout_.size(-1) != (length + size - 1) / size) {
      split_layout_ = sparse_->options.pattern().layout(query.size(1), length, length, size).to(query.device());
    }
    return context_parallel_block_sparse_attention(ranks_, query, key, value, split_layout_, size, {},
                                                   common(BlockSparseAttentionFuncOptions()));
  }

  /// A GPU's GEMM is faster on a vocabulary that is padded. Only the first `vocab_size` logits are real.
  torch::Tensor padded_logits(const torch::Tensor& hidden) {
    constexpr int64_t kMultiple = 64;
    const int64_t padding = hidden.is_cuda() ? (kMultiple - (config_.vocab_size % kMultiple)) % kMultiple : 0;
    return torch::linear(hidden,
                         padding > 0 ? torch::constant_pad_nd(tokens_->weight, {0, 0, 0, padding}) : tokens_->weight);
  }

  Gpt2Config config_;
  torch::nn::Embedding tokens_;
  torch::nn::Embedding positions_;
  torch::nn::ModuleList blocks_;
  torch::nn::LayerNorm norm_;
  BlockSparseAttention sparse_{nullptr};  ///< The blocks share it, and so its layouts.
  Ranks ranks_;
  torch::Tensor split_layout_;  ///< It covers all heads and the whole sequence.
};

std::shared_ptr<LanguageModel> Gpt2Config::build() const { return std::make_shared<Gpt2>(*this); }

}  // namespace

std::unique_ptr<Config> read_gpt2_config(const nlohmann::json& json) { return std::make_unique<Gpt2Config>(json); }

}  // namespace heddle::models
