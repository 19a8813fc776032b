#include <heddle/examples/finetune/tasks/data_source.h>
#include <heddle/examples/finetune/tasks/epochs.h>
#include <heddle/examples/finetune/tasks/keys.h>
#include <heddle/examples/finetune/tasks/language_modelling.h>
#include <heddle/examples/support/printable.h>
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
        tokenizer_(model_source_.is_pretrained() ? pretrained_tokenizer() : "bytes") {}

  void describe(yaml::Fields& root) override {
    model_source_.describe(root);
    root.section("data", [&](yaml::Fields& data) { describe_data(data); });
  }

  torch::nn::Module& load(const Setup& setup) override {
    device_ = setup.ranks.device();
    if (!model_source_.is_pretrained()) model_source_.adopt_tokenizer(data_.file("tokenizer.json"));
    pieces_ = read_json(data_.file("pieces.json")).get<decltype(pieces_)>();
    const torch::Tensor tokens = data_.map("tokens.bin", torch::kInt);
    TORCH_CHECK(length_ <= config_.positions, "data.sequence_length is ", length_, ", but the model has ",
                config_.positions, " positions");
    TORCH_CHECK(std::ssize(pieces_) <= config_.vocab_size, "the tokenizer has ", pieces_.size(),
                " tokens, but model.vocab_size is ", config_.vocab_size);
    // Neighbouring windows share a token: one's last target is the next one's first input.
    const int64_t count = (tokens.numel() - 1) / length_;
    const int64_t held_out = data_.held_out_of(count);
    TORCH_CHECK(count > held_out, "the text has ", tokens.numel(), " tokens, but data.sequence_length = ", length_,
                " needs at least ", (2 * length_) + 1, ": one window to train on and one to hold out");
    const torch::Tensor windows = tokens.unfold(0, length_ + 1, length_);
    training_ = windows.slice(0, 0, -held_out);
    held_out_ = windows.slice(0, -held_out);
    epochs_ = Epochs(training_.size(0), setup.seed);
    std::cout << training_.size(0) * length_ << " tokens to train on, " << held_out * length_ << " held out\n";

    model_ = config_.build();
    if (model_source_.is_pretrained()) model_->load_pretrained(load_safetensors(model_source_.folder()));
    model_->checkpoints_activations = setup.checkpoints_activations;
    if (setup.splits_sequences) model_->split_sequences(setup.ranks, length_);
    model_->to(device_);
    return *model_;
  }

  [[nodiscard]] Meaning meaning() const override { return {.tokenizer = model_source_.tokenizer()}; }
  [[nodiscard]] Extent extent() const override {
    return {"data.sequence_length", std::min(length_, config_.positions)};
  }
  [[nodiscard]] bool can_split_sequences() const override { return true; }

  torch::Tensor loss(int64_t first, int64_t count, int64_t& tokens) override {
    tokens += count * length_;
    const torch::Tensor batch = training_.index({torch::tensor(epochs_.batch(first, count))}).to(torch::kLong);
    return model_->loss(batch.to(device_, /*non_blocking=*/true), /*exact=*/false);
  }

  Scores evaluate(int64_t batch_size, int64_t batches) override {
    // The windows come from all over the held-out text.
    const int64_t count = std::min(held_out_.size(0), batch_size * std::min(batches, held_out_.size(0)));
    const torch::Tensor chosen = torch::arange(count).mul(held_out_.size(0)).floor_divide(count);
    double mean = 0;
    for (const torch::Tensor& part : chosen.split(batch_size)) {
      const torch::Tensor batch = held_out_.index({part}).to(device_, torch::kLong);
      mean += model_->loss(batch, /*exact=*/true).item<double>() * static_cast<double>(batch.size(0)) /
              static_cast<double>(count);
    }
    return {{"loss", mean}, {"perplexity", std::exp(mean)}};
  }

  std::string demonstrate(const std::filesystem::path& /*folder*/) override {
    constexpr int64_t kPrompt = 12;
    constexpr int64_t kSample = 40;
    constexpr int64_t kCandidates = 20;
    const int64_t prompt = std::min(kPrompt, length_);
    torch::Tensor text = held_out_[0].slice(0, 0, prompt).to(device_, torch::kLong);
    for (int64_t i = 0; i < kSample; ++i) {
      const torch::Tensor last = model_->hidden_states(text.slice(0, -length_).unsqueeze(0))[0][-1];
      const torch::Tensor logits = model_->logits(last).slice(0, 0, std::ssize(pieces_)).to(torch::kFloat);
      const auto [scores, candidates] = logits.topk(std::min(kCandidates, logits.size(0)));
      text = torch::cat({text, candidates.index({scores.softmax(0).multinomial(1)})});
    }
    return "Sample, after a [held-out prompt]:\n[" + decode(text.slice(0, 0, prompt)) + "]" +
           decode(text.slice(0, prompt)) + "\n";
  }

  void save(const std::filesystem::path& folder) override {
    nlohmann::json description = nlohmann::json::object();
    if (!model_source_.is_pretrained()) description["bos_token_id"] = description["eos_token_id"] = nullptr;
    model_source_.save(folder, *model_, description);
  }

 private:
  [[nodiscard]] std::string pretrained_tokenizer() const {
    return model_source_.tokenizer_kind() == "bytes" ? "bytes" : "pretrained";
  }

  void describe_data(yaml::Fields& data) {
    data_.describe_text(data);
    data.choice("builtin", builtin_, {"python_docs", "python_source"});
    data.choice("tokenizer", tokenizer_, {"pretrained", "bytes", "bpe"});
    if (!model_source_.is_pretrained()) {
      data.check(tokenizer_ != "pretrained", "tokenizer", "must be 'bytes' or 'bpe' unless model.pretrained is set");
    } else if (model_source_.is_at_hand()) {
      // The config that trained a model may go on from it, and then means the tokenizer that the model has.
      data.check(tokenizer_ == "pretrained" || tokenizer_ == model_source_.tokenizer_kind(), "tokenizer",
                 "must be 'pretrained', since the weights of model.pretrained belong to its own tokenizer");
      tokenizer_ = pretrained_tokenizer();
    }
    data.optional("sequence_length", length_);
    data.check(length_ > 0, "sequence_length", "must be positive");
  }

  [[nodiscard]] std::string decode(const torch::Tensor& tokens) const {
    std::string text;
    for (const torch::Tensor& token : tokens.cpu().unbind()) {
      const std::vector<uint8_t>& piece = pieces_.at(token.item<int64_t>());
      text.append(piece.begin(), piece.end());
    }
    return programs::printable(text, "\n\t");
  }

  const models::LanguageModelConfig& config_;
  DataSource data_;
  std::string builtin_ = "python_docs";
  std::string tokenizer_;
  int64_t length_ = 128;

  torch::Device device_ = torch::kCPU;
  std::vector<std::vector<uint8_t>> pieces_;  ///< each token's bytes
  torch::Tensor training_;                    ///< [windows, length + 1], a view of the mapped file
  torch::Tensor held_out_;
  Epochs epochs_;
  std::shared_ptr<models::LanguageModel> model_;
};

}  // namespace

std::unique_ptr<Task> make_language_modelling(const yaml::Node& document) {
  return std::make_unique<LanguageModelling>(document);
}

}  // namespace heddle::finetune
