#include <heddle/examples/finetune/tasks/classification.h>
#include <heddle/examples/finetune/tasks/epochs.h>
#include <heddle/examples/finetune/tasks/sources.h>
#include <heddle/heddle.h>
#include <heddle/models/registry.h>
#include <torch/torch.h>

#include <iostream>

namespace heddle::finetune {
namespace {

class Classification : public Task {
 public:
  explicit Classification(const yaml::Node& document)
      : sources_(document), config_(models::read_config<models::ClassifierConfig>(sources_.pretrained_config())) {}

  void describe(yaml::Fields& root) override {
    root.check(sources_.is_pretrained(), "model",
               "pretrained must name a BERT model, such as sentence-transformers/all-MiniLM-L6-v2");
    sources_.describe_model(root, *config_);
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
    TORCH_CHECK(length_ <= config_->positions, "data.sequence_length is ", length_, ", but the model has ",
                config_->positions, " positions");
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

    model_ = config_->build(std::ssize(classes_));
    const TensorMap checkpoint = load_safetensors(sources_.pretrained_folder());
    model_->load_pretrained(checkpoint);
    if (sources_.pretrained_config().value("id2label", nlohmann::json()) == class_names()) {
      const TensorMap own = export_weights(*model_, model_->weight_rules());
      for (const std::string& name : model_->head_names()) {
        if (checkpoint.contains(name)) own.at(name).copy_(checkpoint.at(name));
      }
    }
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
    nlohmann::json description{{"id2label", class_names()}};
    for (size_t i = 0; i < classes_.size(); ++i) description["label2id"][classes_[i]] = i;
    sources_.save_model(folder, *model_, *config_, description);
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
  std::unique_ptr<models::ClassifierConfig> config_;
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
  std::shared_ptr<models::Classifier> model_;
};

}  // namespace

std::unique_ptr<Task> make_classification(const yaml::Node& document) {
  return std::make_unique<Classification>(document);
}

}  // namespace heddle::finetune
