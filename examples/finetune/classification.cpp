#include <heddle/examples/finetune/bert.h>
#include <heddle/examples/finetune/classification.h>
#include <heddle/examples/finetune/epochs.h>
#include <heddle/examples/finetune/layers.h>
#include <heddle/examples/finetune/sources.h>
#include <torch/torch.h>

#include <iostream>

namespace heddle::finetune {
namespace {

class Classification : public Task {
 public:
  explicit Classification(const yaml::Node& document)
      : sources_(document), config_(BertConfig::from_json(sources_.pretrained_config())) {}

  void describe(yaml::Fields& root) override {
    const auto describe_model = [&](yaml::Fields& model) {
      model.check(sources_.is_pretrained(), "pretrained",
                  "must name a BERT model, such as sentence-transformers/all-MiniLM-L6-v2");
      describe_rate(model, "dropout", config_.dropout);
      describe_attention(model, config_.attention);
    };
    sources_.describe_model(root, describe_model, with_attention_shapes({}));
    root.section("data", [&](yaml::Fields& data) {
      sources_.describe_text(data);
      data.optional("text_column", text_column_);
      data.optional("label_column", label_column_);
      data.optional("sequence_length", length_);
      data.check(length_ >= 3, "sequence_length", "must be at least 3, for a word and the two special tokens");
    });
  }

  torch::nn::Module& load(const Setup& setup) override {
    device_ = setup.ranks.device();
    TORCH_CHECK(length_ <= config_.positions, "data.sequence_length is ", length_, ", but the model has ",
                config_.positions, " positions");
    classes_ = sources_.prepared_json("classes.json").get<decltype(classes_)>();
    tokens_ = sources_.prepared_integers("tokens.bin");
    lengths_ = sources_.prepared_integers("lengths.bin");
    starts_ = lengths_.cumsum(0) - lengths_;
    labels_ = sources_.prepared_integers("labels.bin");

    // The same rows are held out under every seed, so that runs can be compared.
    const int64_t count = labels_.size(0);
    const int64_t held_out = sources_.held_out_of(count, 1);
    const torch::Tensor order = torch::tensor(Epochs(count, 0).batch(0, count));
    training_ = order.slice(0, held_out);
    held_out_ = order.slice(0, 0, held_out);
    epochs_ = Epochs(training_.size(0), setup.seed);
    std::cout << count - held_out << " texts to train on, " << held_out << " held out, in " << classes_.size()
              << " classes\n";

    model_ = std::make_shared<Bert>(config_, std::ssize(classes_));
    model_->load_pretrained(sources_.pretrained_folder(),
                            sources_.pretrained_config().value("id2label", nlohmann::json()) == class_names());
    model_->checkpoints_activations = setup.checkpoints_activations;
    model_->to(device_);
    return *model_;
  }

  torch::Tensor loss(int64_t first, int64_t count, int64_t& tokens) override {
    const torch::Tensor rows = training_.index({torch::tensor(epochs_.batch(first, count))});
    tokens += lengths_.index({rows}).sum().item<int64_t>();
    return torch::cross_entropy_loss(logits(rows), labels_.index({rows}).to(device_, /*non_blocking=*/true));
  }

  Scores evaluate(int64_t batch_size, int64_t batches) override {
    const torch::Tensor rows = held_out_.slice(0, 0, batch_size * std::min(batches, held_out_.size(0)));
    std::vector<torch::Tensor> parts;
    for (const torch::Tensor& batch : rows.split(batch_size)) parts.push_back(logits(batch).cpu());
    const torch::Tensor scores = torch::cat(parts);
    const torch::Tensor labels = labels_.index({rows});
    const auto hit_rate = [&](const torch::Tensor& guesses) {
      return (guesses == labels).to(torch::kDouble).mean().item<double>();
    };
    return {{"loss", torch::cross_entropy_loss(scores, labels).item<double>()},
            {"accuracy", hit_rate(scores.argmax(1))},
            {"majority_rate", hit_rate(labels.bincount().argmax())}};
  }

  std::string demonstrate(const std::filesystem::path& /*folder*/) override {
    constexpr int64_t kShown = 5;
    const nlohmann::json openings = sources_.prepared_json("openings.json");
    const torch::Tensor rows = held_out_.slice(0, 0, kShown);
    const torch::Tensor guesses = logits(rows).argmax(1).cpu();
    std::string text = "Held-out texts, with the model's label (and the true one):\n";
    for (int64_t i = 0; i < rows.size(0); ++i) {
      const auto row = rows[i].item<int64_t>();
      text += c10::str("  ", classes_.at(guesses[i].item<int64_t>()), " (", classes_.at(labels_[row].item<int64_t>()),
                       "): ", openings.at(row).get<std::string>(), "\n");
    }
    return text;
  }

  void save(const std::filesystem::path& folder) override {
    nlohmann::json description = config_.to_json();
    description["id2label"] = class_names();
    for (size_t i = 0; i < classes_.size(); ++i) description["label2id"][classes_[i]] = i;
    save_safetensors(export_weights(*model_, Bert::weight_rules()), folder / "model.safetensors");
    sources_.save_description(folder, description);
    if (!is_standard(config_.attention)) std::cout << kNotStandard;
  }

 private:
  /// Pads the rows' texts to the longest of them. The mask hides the padding, so any token serves as that.
  torch::Tensor logits(const torch::Tensor& rows) {
    const torch::Tensor lengths = lengths_.index({rows}).unsqueeze(1);
    const torch::Tensor positions = torch::arange(lengths.max().item<int64_t>());
    const torch::Tensor is_real = positions < lengths;
    const torch::Tensor tokens = tokens_.index({starts_.index({rows}).unsqueeze(1) + positions * is_real});
    return model_->logits(tokens.to(device_, /*non_blocking=*/true), is_real.to(device_, /*non_blocking=*/true))
        .to(torch::kFloat);
  }

  [[nodiscard]] nlohmann::json class_names() const {
    nlohmann::json names;
    for (size_t i = 0; i < classes_.size(); ++i) names[std::to_string(i)] = classes_[i];
    return names;
  }

  Sources sources_;
  BertConfig config_;
  std::string text_column_ = "text";
  std::string label_column_ = "label";
  int64_t length_ = 128;

  torch::Device device_ = torch::kCPU;
  std::vector<std::string> classes_;
  torch::Tensor tokens_;  ///< of all texts, end to end
  torch::Tensor starts_;  ///< by row, as are the next two
  torch::Tensor lengths_;
  torch::Tensor labels_;
  torch::Tensor training_;  ///< row numbers
  torch::Tensor held_out_;
  Epochs epochs_;
  std::shared_ptr<Bert> model_;
};

}  // namespace

std::unique_ptr<Task> make_classification(const yaml::Node& document) {
  return std::make_unique<Classification>(document);
}

}  // namespace heddle::finetune
