#include <heddle/examples/finetune/tasks/keys.h>
#include <heddle/examples/finetune/tasks/language_modelling.h>
#include <heddle/examples/finetune/tasks/new_tokens.h>
#include <heddle/examples/finetune/tasks/samples.h>
#include <heddle/examples/finetune/tasks/token_rows.h>
#include <heddle/examples/finetune/tasks/vocabulary.h>
#include <heddle/heddle.h>
#include <torch/torch.h>

#include <iostream>

namespace heddle::finetune {
namespace {

class LanguageModelling : public Task {
 public:
  explicit LanguageModelling(const yaml::Node& document)
      : Task(document),
        config_(model_source_.read_config<models::LanguageModelConfig>()),
        initial_weights_(path_at(document, "train.initial_weights").value_or("")),
        tokenizer_(model_source_.has_own_tokenizer() ? pretrained_tokenizer() : "bytes") {}

  void describe(yaml::Fields& root) override {
    model_source_.describe(root);
    root.section("data", [&](yaml::Fields& data) { describe_data(data); });
  }

  std::string read_data(const Setup& setup) override {
    model_source_.adopt_tokenizer(data_.file(""), tokenizer_ == "pretrained");
    model_source_.add_end_tokens(setup.resumed.end_tokens);
    vocabulary_ = Vocabulary(data_, setup.resumed.end_tokens);
    length_ = sequence_length();
    given_length_ = length_;  // The saved config holds the length that was used.
    if (vocabulary_.size() > config_.vocab_size) require_only_unused_excess();
    data_split_ = Split(data_, setup.resumed, model_source_);
    rows_ = load_token_rows(data_, data_split_, length_);
    TORCH_CHECK(!rows_.is_packed || !config_.is_sparse(),
                "rows of examples are packed, which block-sparse attention excludes; give the data as plain text");
    epochs_ = Epochs(rows_.training->size(), setup.seed);
    sample_ = Sample(*rows_.held_out, vocabulary_, config_.positions);
    return rows_.summary;
  }

  models::Model& load(const Setup& setup) override {
    device_ = setup.ranks.device();
    if (setup.sequence_split) split_sequences(setup.ranks, *setup.sequence_split);
    model_ = config_.build(model_source_.build_options(device_, setup.frozen_type));
    if (model_source_.is_pretrained()) model_->load_pretrained(open_safetensors(model_source_.folder()));
    train_new_tokens(*model_, model_source_, data_, setup);
    return *model_;
  }

  [[nodiscard]] DataNotes data_notes() const override {
    return {.tokenizer = model_source_.tokenizer(),
            .split = data_split_.note(),
            .end_tokens = model_source_.new_end_tokens()};
  }

  [[nodiscard]] StandIn stand_in(const models::BuildOptions& options, int64_t batch_size,
                                 int64_t parts) const override {
    const int64_t length = sequence_length();
    const std::shared_ptr<models::LanguageModel> model = config_.build(options);
    // Any number of trained rows costs a copy of each table, and that copy's gradient.
    if (model_ ? !model_->trainable_tokens.empty() : is_sure_of_new_tokens(model_source_, data_, initial_weights_)) {
      model->train_tokens({0});
    }
    const auto loss_at = [=](int64_t width) {
      const torch::Tensor tokens = torch::zeros({batch_size, width}, torch::kLong);
      return model->cross_entropy(model->hidden_states(tokens, {}), tokens);
    };
    return {model, std::bind_front(loss_at, (length + parts - 1) / parts), std::bind_front(loss_at, length)};
  }

  [[nodiscard]] bool can_split_sequences() const override { return true; }

  void check_split(int64_t ranks, const std::string& kind) const override {
    TORCH_CHECK(
        ranks == 1 || !config_.is_recurrent(),
        "train.context_parallel is not implemented for recurrent layers, such as this model's linear attention");
    const bool is_ring = takes_ring(ranks, kind);
    TORCH_CHECK(!is_ring || !config_.is_sparse(), "train.context_split: block-sparse attention needs all_to_all");
    TORCH_CHECK(is_ring || !rows_.is_packed, "train.context_split: rows of examples are packed, which needs the ring");
    TORCH_CHECK(is_ring || config_.heads() % ranks == 0, "train.context_parallel needs the ", ranks,
                " ranks to divide model.attention.num_heads for an all-to-all, but that is ", config_.heads());
    const int64_t runs = is_ring ? 2 * ranks : ranks;
    const int64_t length = sequence_length();
    TORCH_CHECK(length % runs == 0, "train.context_parallel needs data.sequence_length to be a multiple of ", runs,
                " on ", ranks, " ranks, but it is ", length);
    if (ranks == 1) return;
    const yaml::Node model = yaml::write([&](yaml::Fields& fields) { model_source_.config().describe(fields); });
    for (const char* key : {"attention.score", "attention.keep"}) {
      TORCH_CHECK(!text_at(model, key), "train.context_parallel takes no expressions, but model.", key, " is set");
    }
  }

  int64_t count_targets(int64_t first, int64_t count) override {
    return rows_.training->count_targets(epochs_.batch(first, count));
  }

  Batch batch(int64_t first, int64_t count, int64_t& tokens) override {
    TokenBatch batch = rows_.training->batch(epochs_.batch(first, count));
    tokens += batch.tokens.numel();
    if (split_.parts > 1) return part_of(batch, count * length_);
    if (device_.is_cuda() && !batch.lengths.empty()) pad_examples(batch, count * length_);
    return members_of(batch);
  }

  StepResult loss(const Batch& batch) override {
    return split_.parts > 1 ? loss_of_part(batch) : cross_entropy(batch, Reduction::kMean);
  }

  Scores evaluate(int64_t batch_size, int64_t batches) override {
    // The rows come from all over the held-out data.
    const int64_t all = rows_.held_out->size();
    const int64_t count = data_.scored_of(all, batch_size, batches);
    double sum = 0;
    int64_t targets = 0;
    for (const torch::Tensor& part : torch::arange(count).mul(all).floor_divide(count).split(batch_size)) {
      const TokenBatch batch = rows_.held_out->batch(tokens_in(part));
      sum += cross_entropy(members_of(batch).to(device_), Reduction::kSum).item<double>();
      targets += batch.targets.numel();
    }
    const double mean = sum / static_cast<double>(targets);
    return {{"loss", mean}, {"perplexity", std::exp(mean)}};
  }

  /// What fresh weights write is noise.
  std::string preview() override { return model_source_.is_pretrained() ? sample_.before(*model_) : ""; }

  std::string demonstrate(const std::filesystem::path& /*folder*/) override { return sample_.after(*model_); }

  void save(const std::filesystem::path& folder, std::optional<at::ScalarType> type) override {
    model_source_.save(folder, *model_, nlohmann::json::object(), type);
  }

 private:
  [[nodiscard]] const char* pretrained_tokenizer() const {
    return model_source_.tokenizer_kind() == "bytes" ? "bytes" : "pretrained";
  }

  [[nodiscard]] int64_t sequence_length() const {
    if (!given_length_) return std::min(fitting_length(data_), config_.positions);
    require_positions(*given_length_, config_.positions);
    return *given_length_;
  }

  void describe_data(yaml::Fields& data) {
    data_.describe_text(data);
    data.choice("builtin", builtin_, {"python_docs", "python_source", "python_questions"});
    data.choice("tokenizer", tokenizer_, {"pretrained", "bytes", "bpe"});
    if (!model_source_.is_pretrained()) {
      data.check(
          tokenizer_ != "pretrained" || model_source_.has_own_tokenizer(), "tokenizer",
          "must be 'bytes' or 'bpe' unless model.pretrained is set, or a tokenizer.json lies beside model.config");
    } else if (model_source_.is_at_hand()) {
      // The config that trained a model may go on from it, and then means the tokenizer that the model has.
      data.check(tokenizer_ == "pretrained" || tokenizer_ == model_source_.tokenizer_kind(), "tokenizer",
                 "must be 'pretrained', since the weights of model.pretrained belong to its own tokenizer");
      tokenizer_ = pretrained_tokenizer();
    }
    data.optional("sequence_length", given_length_);
    if (!given_length_ && data_.is_builtin()) given_length_ = kDefaultLength;
    length_ = given_length_.value_or(kDefaultLength);
    data.check(length_ > 0, "sequence_length", "must be positive");
  }

  /// A model's own tokenizer may have tokens that it has no embedding for, as Gemma 3's has for images.
  void require_only_unused_excess() const {
    const auto fits = [&](const DataSource& data) {
      const torch::Tensor tokens = data.map("tokens.bin", torch::kInt);
      return tokens.numel() == 0 || tokens.max().item<int64_t>() < config_.vocab_size;
    };
    const bool is_own = tokenizer_ == "pretrained";
    TORCH_CHECK(is_own && fits(data_) && fits(data_.evaluation().value_or(data_)), "the tokenizer has ",
                vocabulary_.size(), " tokens, but model.vocab_size is ", config_.vocab_size,
                is_own ? ", and the data holds one past that" : "");
  }

  /// The all-to-all moves less, so `auto` takes the ring only where that cannot serve.
  [[nodiscard]] bool takes_ring(int64_t ranks, const std::string& kind) const {
    const bool divides_heads = config_.heads() % ranks == 0;
    return kind == "ring" || (kind == "auto" && !config_.is_sparse() && (rows_.is_packed || !divides_heads));
  }

  void split_sequences(const Ranks& ranks, const std::string& kind) {
    check_split(ranks.size(), kind);
    if (ranks.size() == 1) return;
    const bool is_ring = takes_ring(ranks.size(), kind);
    ranks_ = ranks;
    split_ = is_ring ? ring_over(ranks) : split_over(ranks);
    std::cout << "Each sequence is split over " << ranks.size() << " ranks, by "
              << (is_ring ? "a ring" : "an all-to-all") << '\n';
  }

  /// Returns this rank's tokens and targets, the number of all ranks' targets, and the lengths of any examples.
  [[nodiscard]] Batch part_of(const TokenBatch& batch, int64_t tokens) const {
    const torch::Tensor whole = torch::constant_pad_nd(batch.tokens, {0, tokens - batch.tokens.numel()});
    torch::Tensor targets = batch.targets;
    if (batch.places.defined())
      targets = targets.new_full({tokens}, models::LanguageModel::kIgnored).index_put_({batch.places}, targets);
    return {{"tokens", split_.own(whole, 1)},
            {"targets", split_.own(targets.view_as(whole), 1)},
            {"target_count", torch::tensor(batch.targets.numel())},
            {"lengths", batch.lengths.empty() ? torch::Tensor() : torch::tensor(batch.lengths)}};
  }

  /// The mean of the ranks' losses is that of the whole batch.
  torch::Tensor loss_of_part(const Batch& batch) {
    BatchLayout layout;
    layout.split = batch["lengths"].defined() ? ring_over(ranks_, tokens_in(batch["lengths"].cpu())) : split_;
    const torch::Tensor hidden = model_->hidden_states(batch["tokens"], layout);
    return model_->cross_entropy(hidden, batch["targets"], Reduction::kSum) * split_.parts / batch["target_count"];
  }

  static Batch members_of(const TokenBatch& batch) {
    return {{"tokens", batch.tokens},
            {"targets", batch.targets},
            {"places", batch.places},
            {"cu_seqlens", batch.lengths.empty() ? torch::Tensor() : BatchLayout::packed(batch.lengths).cu_seqlens}};
  }

  torch::Tensor cross_entropy(const Batch& batch, Reduction reduction) {
    const torch::Tensor& places = batch["places"];
    const torch::Tensor& starts = batch["cu_seqlens"];
    const BatchLayout layout{.cu_seqlens = starts, .max_seqlen = starts.defined() ? length_ : 0};
    const torch::Tensor hidden = model_->hidden_states(batch["tokens"], layout).flatten(0, 1);
    return model_->cross_entropy(places.defined() ? hidden.index_select(0, places) : hidden, batch["targets"],
                                 reduction);
  }

  const models::LanguageModelConfig& config_;
  std::filesystem::path initial_weights_;
  DataSource data_;
  std::string builtin_ = "python_docs";
  std::string tokenizer_;
  std::optional<int64_t> given_length_;
  int64_t length_ = kDefaultLength;

  torch::Device device_ = torch::kCPU;
  Vocabulary vocabulary_;
  Split data_split_;
  TokenData rows_;
  Sample sample_;
  Ranks ranks_;
  SequenceSplit split_;
  std::shared_ptr<models::LanguageModel> model_;
};

}  // namespace

std::unique_ptr<Task> make_language_modelling(const yaml::Node& document) {
  return std::make_unique<LanguageModelling>(document);
}

}  // namespace heddle::finetune
