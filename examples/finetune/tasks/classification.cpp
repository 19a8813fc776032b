#include <heddle/examples/finetune/tasks/classification.h>
#include <heddle/examples/finetune/tasks/data_source.h>
#include <heddle/examples/finetune/tasks/labelled_texts.h>
#include <heddle/examples/finetune/tasks/split.h>
#include <heddle/examples/support/printable.h>
#include <heddle/heddle.h>
#include <heddle/models/head.h>
#include <torch/torch.h>

#include <iostream>

namespace heddle::finetune {
namespace {

// Returns the index of each of `labels` among `classes`, or -1.
std::vector<int64_t> indices_among(const std::vector<std::string>& labels, const std::vector<std::string>& classes) {
  std::map<std::string, int64_t> index_of;
  for (int64_t i = 0; i < std::ssize(classes); ++i) index_of.emplace(classes[i], i);
  std::vector<int64_t> indices;
  indices.reserve(labels.size());
  for (const std::string& label : labels) indices.push_back(index_of.contains(label) ? index_of[label] : -1);
  return indices;
}

// Quotes those of `labels` that are not among `classes`, for a message.
std::string labels_not_among(const std::vector<std::string>& labels, const std::vector<std::string>& classes) {
  constexpr size_t kShown = 8;
  const std::vector<int64_t> indices = indices_among(labels, classes);
  std::vector<std::string> quoted;
  for (size_t i = 0; i < labels.size(); ++i) {
    if (indices[i] < 0) quoted.push_back("'" + programs::printable(labels[i]) + "'");
  }
  const std::string more = quoted.size() > kShown ? c10::str(" and ", quoted.size() - kShown, " more") : "";
  quoted.resize(std::min(quoted.size(), kShown));
  return c10::Join(", ", quoted) + more;
}

class Classification : public Task {
 public:
  explicit Classification(const yaml::Node& document)
      : Task(document), config_(model_source_.read_config<models::ClassifierConfig>()) {}

  void describe(yaml::Fields& root) override {
    root.check(
        model_source_.has_own_tokenizer(), "model",
        "pretrained must name a BERT model, such as sentence-transformers/all-MiniLM-L6-v2, or config a config.json "
        "that has a tokenizer.json beside it");
    model_source_.describe(root);
    root.section("data", [&](yaml::Fields& data) {
      data_.describe_text(data);
      data.optional("label_column", label_column_);
      data.optional("sequence_length", length_);
      // A batch is only as long as its longest text, so a high limit costs nothing.
      if (!length_) length_ = data_.path() ? config_.positions : kBuiltinLength;
      data.check(length_ >= 3, "sequence_length", "must be at least 3, for a word and the two special tokens");
    });
  }

  std::string read_data(const Setup& setup) override {
    model_source_.adopt_tokenizer(data_.file(""), /*is_models_own=*/true);
    texts_ = LabelledTexts(data_);
    // A run that goes on from tuned weights keeps their classes, even if its data has lost some of them.
    classes_ = setup.resumed.classes.value_or(texts_.labels());
    const std::string unknown = labels_not_among(texts_.labels(), classes_);
    TORCH_CHECK(unknown.empty(),
                setup.checkpoint.empty() ? setup.initial_weights.string() : "train.resume: the checkpoint",
                " has no class for ", unknown,
                "; to add classes, start another run with this one's model/ as model.pretrained");
    const std::optional<DataSource> evaluation = data_.evaluation();
    scored_texts_ = evaluation ? LabelledTexts(*evaluation) : texts_;
    const std::string unseen = labels_not_among(scored_texts_.labels(), classes_);
    TORCH_CHECK(unseen.empty(), "data.eval_path has labels that the training data lacks: ", unseen);
    class_of_label_ = torch::tensor(indices_among(texts_.labels(), classes_));
    class_of_scored_label_ = torch::tensor(indices_among(scored_texts_.labels(), classes_));

    split_ = Split(data_, setup.resumed, model_source_);
    const Split::Rows rows = split_.of_rows();
    training_ = rows.training;
    held_out_ = evaluation ? torch::arange(scored_texts_.size(), torch::kInt) : rows.held_out;
    epochs_ = Epochs(training_.size(0), setup.seed);
    return c10::str(training_.size(0), " texts to train on, ", held_out_.size(0), " held out, in ", classes_.size(),
                    " classes");
  }

  models::Model& load(const Setup& setup) override {
    device_ = setup.ranks.device();
    model_ = config_.build(std::ssize(classes_), model_source_.build_options(device_, setup.frozen_type));
    if (model_source_.is_pretrained()) {
      const LazyTensors checkpoint = open_safetensors(model_source_.folder());
      model_->load_pretrained(checkpoint);
      if (!setup.resumed.classes) adopt_head(checkpoint);
    }
    return *model_;
  }

  [[nodiscard]] DataNotes data_notes() const override {
    return {.tokenizer = model_source_.tokenizer(), .classes = classes_, .split = split_.note()};
  }

  [[nodiscard]] StandIn stand_in(const models::BuildOptions& options, int64_t batch_size,
                                 int64_t /*parts*/) const override {
    require_positions(length_.value_or(0), config_.positions);
    const LabelledTexts texts(data_);
    const std::shared_ptr<models::Classifier> model = config_.build(std::ssize(texts.labels()), options);
    const auto loss_at = [model, batch_size, positions = config_.positions](int64_t length) {
      const torch::Tensor tokens = torch::zeros({batch_size, std::min(length, positions)}, torch::kLong);
      return model->logits(tokens, tokens == 0).sum();
    };
    return {model, std::bind_front(loss_at, padded_size(texts.longest(), kLeastMultiple)),
            std::bind_front(loss_at, LabelledTexts(data_.evaluation().value_or(data_)).longest())};
  }

  Batch batch(int64_t first, int64_t count, int64_t& tokens) override {
    const LabelledTexts::Batch batch = texts_.batch(training_.index({torch::tensor(epochs_.batch(first, count))}));
    tokens += batch.is_real.sum().item<int64_t>();
    const int64_t longest = batch.tokens.size(1);
    const int64_t padded = device_.is_cuda() ? std::min(padded_size(longest, kLeastMultiple), config_.positions) : 0;
    const auto pad = [&](const torch::Tensor& rows) {
      return torch::constant_pad_nd(rows, {0, std::max(padded, longest) - longest});
    };
    return {{"tokens", pad(batch.tokens)},
            {"is_real", pad(batch.is_real)},
            {"classes", class_of_label_.index({batch.labels})}};
  }

  StepResult loss(const Batch& batch) override {
    const torch::Tensor scores = model_->logits(batch["tokens"], batch["is_real"]).to(torch::kFloat);
    return {torch::cross_entropy_loss(scores, batch["classes"]),
            {{"accuracy", (scores.argmax(1) == batch["classes"]).to(torch::kFloat).mean()}}};
  }

  Scores evaluate(int64_t batch_size, int64_t batches) override {
    const torch::Tensor rows = held_out_.slice(0, 0, data_.scored_of(held_out_.size(0), batch_size, batches));
    double loss = 0;
    int64_t hits = 0;
    const torch::Tensor counts = torch::zeros({std::ssize(classes_)}, torch::kLong);
    for (int64_t first = 0; first < rows.size(0); first += batch_size) {
      const LabelledTexts::Batch batch = scored_texts_.batch(rows.slice(0, first, first + batch_size));
      const torch::Tensor scores = logits(batch).cpu();
      const torch::Tensor labels = class_of_scored_label_.index({batch.labels});
      loss += torch::cross_entropy_loss(scores, labels, {}, at::Reduction::Sum).item<double>();
      hits += (scores.argmax(1) == labels).sum().item<int64_t>();
      counts.add_(labels.bincount({}, counts.size(0)));
    }
    const auto all = static_cast<double>(rows.size(0));
    return {{"loss", loss / all},
            {"accuracy", static_cast<double>(hits) / all},
            {"majority_rate", counts.max().item<double>() / all}};
  }

  std::string demonstrate(const std::filesystem::path& /*folder*/) override {
    constexpr int64_t kShown = 5;
    const torch::Tensor rows = held_out_.slice(0, 0, kShown);
    const LabelledTexts::Batch batch = scored_texts_.batch(rows);
    const std::vector<std::string> openings = scored_texts_.openings(rows);
    const torch::Tensor guesses = logits(batch).argmax(1).cpu();
    std::string text = "Held-out texts, with the model's label (and the true one):\n";
    for (int64_t i = 0; i < rows.size(0); ++i) {
      const std::string& label = scored_texts_.labels().at(batch.labels[i].item<int64_t>());
      text +=
          programs::printable(c10::str("  ", classes_.at(guesses[i].item<int64_t>()), " (", label, "): ", openings[i]));
      text += '\n';
    }
    return text;
  }

  void save(const std::filesystem::path& folder, std::optional<at::ScalarType> type) override {
    // transformers chooses its loss by `problem_type`, which the pretrained model may have set for another task.
    nlohmann::json description{{"problem_type", "single_label_classification"}};
    for (size_t i = 0; i < classes_.size(); ++i) {
      description["id2label"][std::to_string(i)] = classes_[i];
      description["label2id"][classes_[i]] = i;
    }
    model_source_.save(folder, *model_, description, type);
  }

 private:
  static constexpr int64_t kBuiltinLength = 128;
  static constexpr int64_t kLeastMultiple = 16;  ///< of a padded batch's length

  torch::Tensor logits(const LabelledTexts::Batch& batch) {
    return model_
        ->logits(batch.tokens.to(device_, /*non_blocking=*/true), batch.is_real.to(device_, /*non_blocking=*/true))
        .to(torch::kFloat);
  }

  /// Copies the pretrained head's row for each label that it knows, and says what became of the rest.
  void adopt_head(const LazyTensors& checkpoint) {
    const std::vector<std::string> names = model_->head_names();
    if (!std::ranges::all_of(names, [&](const std::string& name) { return checkpoint.contains(name); })) return;
    const int64_t head_rows = checkpoint.at(names[0]).like.size(0);
    const nlohmann::json problem = model_source_.json().value("problem_type", nlohmann::json());
    if (problem == "regression" || (problem.is_null() && head_rows == 1)) {
      std::cout << "The pretrained model's head is for regression, so the classifier gets a new one\n";
      return;
    }
    std::vector<std::string> known = models::labels_in(model_source_.json());
    if (known.empty()) known = {"LABEL_0", "LABEL_1"};  // transformers leaves this default out of its files.
    if (std::ssize(known) != head_rows) known.clear();

    const std::vector<int64_t> rows = indices_among(classes_, known);
    const TensorMap own = export_weights(*model_, model_->weight_rules);
    for (const std::string& name : names) {
      const torch::Tensor saved = checkpoint.at(name).read();
      for (int64_t i = 0; i < std::ssize(rows); ++i) {
        if (rows[i] >= 0) own.at(name)[i].copy_(saved[rows[i]]);
      }
    }
    const int64_t reused = std::ssize(rows) - std::ranges::count(rows, -1);
    const std::string added = labels_not_among(classes_, known);
    const std::string dropped = labels_not_among(known, classes_);
    std::cout << "The pretrained head keeps its rows for " << reused << " of its " << head_rows << " labels"
              << (added.empty() ? "" : "; new: " + added) << (dropped.empty() ? "" : "; dropped: " + dropped) << '\n';
  }

  const models::ClassifierConfig& config_;
  DataSource data_;
  std::string label_column_ = "label";
  std::optional<int64_t> length_;

  torch::Device device_ = torch::kCPU;
  std::vector<std::string> classes_;
  LabelledTexts texts_;
  LabelledTexts scored_texts_;  ///< those of `data.eval_path`, or else the same
  torch::Tensor class_of_label_;
  torch::Tensor class_of_scored_label_;
  Split split_;
  torch::Tensor training_;  ///< row numbers
  torch::Tensor held_out_;
  std::shared_ptr<models::Classifier> model_;
};

}  // namespace

std::unique_ptr<Task> make_classification(const yaml::Node& document) {
  return std::make_unique<Classification>(document);
}

}  // namespace heddle::finetune
