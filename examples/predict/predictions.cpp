#include <heddle/examples/finetune/run/preparation.h>
#include <heddle/examples/finetune/tasks/images.h>
#include <heddle/examples/finetune/tasks/labelled_texts.h>
#include <heddle/examples/finetune/tasks/model_source.h>
#include <heddle/examples/finetune/tasks/png.h>
#include <heddle/examples/finetune/tasks/vocabulary.h>
#include <heddle/examples/predict/predictions.h>
#include <heddle/examples/support/printable.h>
#include <heddle/heddle.h>
#include <torch/torch.h>

#include <cstdlib>
#include <iostream>

namespace heddle::predict {
namespace {

namespace fs = std::filesystem;

finetune::ModelSource source_of(const fs::path& run) {
  yaml::Node model;
  model.set("pretrained", yaml::Node::of(run.string()));
  yaml::Node document;
  document.set("model", model);
  TORCH_CHECK(fs::is_directory(run), "there is no folder ", run.string());
  TORCH_CHECK(fs::exists(run / "config.json") || fs::exists(run / "model/config.json"), run.string(),
              " holds no model; a run saves its own when it ends");
  return finetune::ModelSource(document);
}

/// Python tokenizes or decodes the input into a folder, which goes when this does.
class PreparedInput {
 public:
  PreparedInput(const std::string& task, const finetune::ModelSource& source, nlohmann::json request) {
    TORCH_CHECK(mkdtemp(folder_.data()) != nullptr, "cannot make a temporary folder ", folder_);
    request.update({{"task", task}, {"model", source.folder().string()}, {"output", folder_}});
    try {
      finetune::run_preparation({{"predict", request}});
    } catch (...) {
      fs::remove_all(folder_);
      throw;
    }
  }
  PreparedInput(const PreparedInput&) = delete;
  PreparedInput& operator=(const PreparedInput&) = delete;
  ~PreparedInput() {
    std::error_code ignored;
    fs::remove_all(folder_, ignored);
  }

  [[nodiscard]] finetune::DataSource data() const { return finetune::DataSource(folder_); }

 private:
  std::string folder_ = fs::temp_directory_path() / "heddle-predict-XXXXXX";
};

/// Loads a model that `build` makes, and sets it to evaluation. It computes in float32, as it was saved.
template <typename Build>
auto load_model(const finetune::ModelSource& source, const Request& request, Build build) {
  auto model = build(source.build_options(request.device, torch::kFloat));
  model->load_pretrained(open_safetensors(source.folder()));
  model->eval();
  return model;
}

// Texts are cut where the run cut them. A model that has left its run takes all that it can.
int64_t sequence_length_of(const fs::path& model, int64_t positions) {
  for (const char* name : {"config.resolved.yaml", "config.yaml"}) {
    const fs::path file = fs::canonical(model).parent_path() / name;
    if (!fs::exists(file) || !fs::exists(file.parent_path() / "held_out.jsonl")) continue;
    const yaml::Node document = yaml::load(file);
    if (const yaml::Node* length = finetune::find_key(document, "data.sequence_length")) {
      return std::min(length->as_integer(), positions);
    }
  }
  return positions;
}

}  // namespace

const char* task_of(const fs::path& run) {
  const std::string family = source_of(run).json().value("model_type", "");
  if (std::ranges::count(models::families_of<models::ClassifierConfig>(), family) > 0) return "classification";
  return std::ranges::count(models::families_of<models::AutoencoderConfig>(), family) > 0 ? "autoencoder"
                                                                                          : "language_modelling";
}

void continue_prompt(const Request& request) {
  finetune::ModelSource source = source_of(request.run);
  const auto& config = source.read_config<models::LanguageModelConfig>();
  const PreparedInput input("language_modelling", source,
                            {{"prompt", request.input},
                             {"chat", request.is_chat},
                             {"system", request.system ? nlohmann::json(*request.system) : nlohmann::json()}});
  const finetune::Vocabulary vocabulary(input.data());
  const auto model = load_model(source, request, [&](const auto& options) { return config.build(options); });

  // A character may be spread over several tokens, so text is shown only up to an ASCII one.
  std::string pending;
  const auto show = [&] { std::cout << programs::printable(std::exchange(pending, ""), "\n\t") << std::flush; };
  models::GenerationOptions options = vocabulary.limiting(request.generation);
  options.on_token = [&](size_t /*prompt*/, int64_t token) {
    if (!vocabulary.is_end(token)) pending += vocabulary.decode({token});
    if (!pending.empty() && isascii(pending.back()) != 0) show();
  };
  models::generate(*model, {finetune::tokens_in(input.data().map("tokens.bin", torch::kInt))}, options);
  show();
  std::cout << '\n';
}

void label_texts(const Request& request) {
  constexpr int64_t kBatchSize = 32;
  finetune::ModelSource source = source_of(request.run);
  const auto& config = source.read_config<models::ClassifierConfig>();
  std::vector<std::string> classes = finetune::classes_in(source.json());
  if (classes.empty()) classes = {"LABEL_0", "LABEL_1"};  // transformers leaves this default out of its files.
  const PreparedInput input("classification", source,
                            {{"path", request.input},
                             {"encoding", request.encoding},
                             {"text_column", request.text_column},
                             {"sequence_length", sequence_length_of(source.folder(), config.positions)}});
  const auto model =
      load_model(source, request, [&](const auto& options) { return config.build(std::ssize(classes), options); });
  const LazyTensors checkpoint = open_safetensors(source.folder());
  for (const std::string& name : model->head_names()) {
    const torch::Tensor own = export_weights(*model, model->weight_rules).at(name);
    TORCH_CHECK(checkpoint.contains(name) && checkpoint.at(name).like.sizes() == own.sizes(), source.folder().string(),
                " has no head for its ", classes.size(), " classes; train it as a classifier first");
    own.copy_(checkpoint.at(name).read());
  }

  const finetune::LabelledTexts texts(input.data());
  for (const torch::Tensor& rows : torch::arange(texts.size()).split(kBatchSize)) {
    const finetune::LabelledTexts::Batch batch = texts.batch(rows);
    const auto [probabilities, guesses] =
        model->logits(batch.tokens.to(request.device), batch.is_real.to(request.device)).softmax(1).cpu().max(1);
    const std::vector<std::string> openings = texts.openings(rows);
    for (int64_t i = 0; i < rows.size(0); ++i) {
      const nlohmann::ordered_json line{{"label", classes.at(guesses[i].item<int64_t>())},
                                        {"probability", std::round(probabilities[i].item<double>() * 1e4) / 1e4},
                                        {"text", openings[i]}};
      std::cout << line.dump() << '\n';
    }
  }
}

void reconstruct_images(const Request& request) {
  finetune::ModelSource source = source_of(request.run);
  const auto& config = source.read_config<models::AutoencoderConfig>();
  const PreparedInput input("autoencoder", source,
                            {{"path", request.input}, {"side_multiple", config.side_multiple()}});
  const nlohmann::json names = finetune::read_json(input.data().file("names.json"));
  std::vector<fs::path> files;
  for (const nlohmann::json& image : names) {
    const std::string name = image.at("name");
    files.push_back(request.output / (name.ends_with(".png") ? name : name + ".png"));
    TORCH_CHECK(!fs::exists(files.back()), files.back().string(), " exists already; name another folder with --output");
  }
  const auto model = load_model(source, request, [&](const auto& options) { return config.build(options); });
  const finetune::Images images(input.data());
  for (int64_t i = 0; i < images.size(); ++i) {
    const torch::Tensor padded = model->forward(finetune::Images::as_input(images[i].unsqueeze(0), request.device))[0];
    const torch::Tensor rebuilt =
        padded.slice(1, 0, names[i].at("height").get<int64_t>()).slice(2, 0, names[i].at("width").get<int64_t>());
    write_file(files[i], finetune::encode_png(rebuilt));
    std::cout << programs::printable(files[i]) << '\n';
  }
}

}  // namespace heddle::predict
