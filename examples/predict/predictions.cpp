#include <heddle/examples/finetune/run/preparation.h>
#include <heddle/examples/finetune/run/saved_run.h>
#include <heddle/examples/finetune/tasks/images.h>
#include <heddle/examples/finetune/tasks/labelled_texts.h>
#include <heddle/examples/finetune/tasks/model_source.h>
#include <heddle/examples/finetune/tasks/png.h>
#include <heddle/examples/finetune/tasks/vocabulary.h>
#include <heddle/examples/predict/predictions.h>
#include <heddle/examples/predict/temporary_folder.h>
#include <heddle/examples/support/memory.h>
#include <heddle/examples/support/printable.h>
#include <heddle/heddle.h>
#include <heddle/models/head.h>
#include <torch/torch.h>

#include <set>

namespace heddle::predict {
namespace {

namespace fs = std::filesystem;

// A run's folder stands for the run's model, whatever else it holds, such as the model that the run started from.
fs::path model_folder_of(const fs::path& run) {
  TORCH_CHECK(fs::is_directory(run), "there is no folder ", run.string());
  if (fs::exists(run / finetune::saved::kModel / "config.json")) {
    finetune::require_latest_model(run);
    return run / finetune::saved::kModel;
  }
  TORCH_CHECK(!finetune::holds_a_run(run), run.string(),
              " holds no model, since its run has not finished; go on with `heddle-finetune ",
              finetune::config_file_of(run).string(), " train.resume=true`");
  TORCH_CHECK(fs::exists(run / "config.json"), run.string(), " holds no model; name the folder of a run or of a model");
  return run;
}

finetune::ModelSource source_of(const fs::path& run) {
  yaml::Node model;
  model.set("pretrained", yaml::Node::of(model_folder_of(run).string()));
  yaml::Node document;
  document.set("model", model);
  return finetune::ModelSource(document);
}

/// Python tokenizes or decodes the input into a folder, which goes when this does.
class PreparedInput {
 public:
  PreparedInput(const std::string& task, const finetune::ModelSource& source, nlohmann::json request) {
    request.update({{"task", task}, {"model", source.folder().string()}, {"output", folder_.path()}});
    finetune::run_preparation({{"predict", request}});
  }

  [[nodiscard]] finetune::DataSource data() const { return finetune::DataSource(folder_.path()); }

 private:
  TemporaryFolder folder_;
};

/// Loads a model that `build` makes, and sets it to evaluation. It computes in float32, as it was saved.
template <typename Build>
auto load_model(const finetune::ModelSource& source, const Request& request, Build build) {
  const models::Footprint least = source.config().footprint(1);
  if (request.device.is_cpu() || least.is_made_on_host) {
    programs::require_memory(least.parameters * sizeof(float), "this model", "use a machine with more");
  }
  auto model = build(source.build_options(request.device, torch::kFloat));
  model->load_pretrained(open_safetensors(source.folder()));
  model->eval();
  return model;
}

// Texts are cut where the run cut them. A model that has left its run takes all that it can.
int64_t sequence_length_of(const fs::path& model, int64_t positions) {
  const fs::path run =
      (model.filename() == finetune::saved::kModel ? fs::absolute(model) : fs::canonical(model)).parent_path();
  const fs::path file = finetune::config_file_of(run);
  if (!finetune::holds_a_run(run) || !fs::exists(file)) return positions;
  const yaml::Node document = yaml::load(file);
  const yaml::Node* const length = finetune::find_key(document, "data.sequence_length");
  return length != nullptr ? std::min(length->as_integer(), positions) : positions;
}

// Attention's time grows with the square of the positions in an image's code.
int64_t max_code_positions(at::Device device) { return device.is_cpu() ? 1U << 17U : 1U << 20U; }

// Gives each image a PNG file of its own: `a.jpg` takes `a.jpg.png`, and an image of that name takes `a.jpg.png.png`.
std::vector<fs::path> output_files(const nlohmann::json& images, const fs::path& folder) {
  std::vector<fs::path> files;
  std::set<std::string> taken;
  for (const nlohmann::json& image : images) {
    std::string name = image.at("name");
    while (!name.ends_with(".png") || !taken.insert(name).second) name += ".png";
    files.push_back(folder / name);
    TORCH_CHECK(!fs::exists(fs::symlink_status(files.back())), files.back().string(),
                " exists already; name another folder with --output");
  }
  return files;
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
  models::GenerationOptions options = source.generation_options(request.temperature);
  options.max_tokens = request.max_tokens;
  options.top_k = request.top_k.value_or(options.top_k);
  options.top_p = request.top_p.value_or(options.top_p);
  const PreparedInput input("language_modelling", source,
                            {{"prompt", request.input},
                             {"chat", request.is_chat},
                             {"system", request.system ? nlohmann::json(*request.system) : nlohmann::json()}});
  const finetune::Vocabulary vocabulary(input.data());
  const auto model = load_model(source, request, [&](const auto& how) { return config.build(how); });

  // A character may be spread over several tokens, so text is shown only up to an ASCII one.
  std::string pending;
  const auto show = [&] { programs::print_result(programs::printable(std::exchange(pending, ""), "\n\t")); };
  options.on_token = [&](size_t /*prompt*/, int64_t token) {
    if (!vocabulary.is_end(token)) pending += vocabulary.decode({token});
    if (!pending.empty() && isascii(pending.back()) != 0) show();
  };
  models::generate(*model, {finetune::tokens_in(input.data().map("tokens.bin", torch::kInt))},
                   vocabulary.limiting(options));
  pending += '\n';
  show();
}

void label_texts(const Request& request) {
  constexpr int64_t kBatchSize = 32;
  finetune::ModelSource source = source_of(request.run);
  const auto& config = source.read_config<models::ClassifierConfig>();
  const models::Head head = models::read_head(source.json());
  const PreparedInput input("classification", source,
                            {{"path", request.input},
                             {"encoding", request.encoding},
                             {"text_column", request.text_column},
                             {"sequence_length", sequence_length_of(source.folder(), config.positions)}});
  const auto model =
      load_model(source, request, [&](const auto& options) { return config.build(std::ssize(head.labels), options); });
  model->load_head(open_safetensors(source.folder()));

  const finetune::LabelledTexts texts(input.data());
  for (const torch::Tensor& rows : torch::arange(texts.size()).split(kBatchSize)) {
    const finetune::LabelledTexts::Batch batch = texts.batch(rows);
    const torch::Tensor logits = model->logits(batch.tokens.to(request.device), batch.is_real.to(request.device)).cpu();
    TORCH_CHECK(logits.isfinite().all().item<bool>(), "the outputs of ", source.folder().string(), " are not finite");
    const std::vector<std::string> openings = texts.openings(rows);
    for (int64_t i = 0; i < rows.size(0); ++i) {
      nlohmann::ordered_json line = head.prediction(logits[i]);
      line["text"] = openings[i];
      programs::print_result(line.dump() + '\n');
    }
  }
}

void reconstruct_images(const Request& request) {
  finetune::ModelSource source = source_of(request.run);
  const auto& config = source.read_config<models::AutoencoderConfig>();
  const PreparedInput input("autoencoder", source,
                            {{"path", request.input},
                             {"side_multiple", config.side_multiple()},
                             {"max_positions", max_code_positions(request.device)}});
  const nlohmann::json names = finetune::read_json(input.data().file("names.json"));
  const std::vector<fs::path> files = output_files(names, request.output);
  const auto model = load_model(source, request, [&](const auto& options) { return config.build(options); });
  const finetune::Images images(input.data());
  for (int64_t i = 0; i < images.size(); ++i) {
    const torch::Tensor padded = model->forward(finetune::Images::as_input(images[i].unsqueeze(0), request.device))[0];
    const torch::Tensor rebuilt =
        padded.slice(1, 0, names[i].at("height").get<int64_t>()).slice(2, 0, names[i].at("width").get<int64_t>());
    write_file(files[i], finetune::encode_png(rebuilt));
    programs::print_result(programs::printable(files[i]) + '\n');
  }
}

}  // namespace heddle::predict
