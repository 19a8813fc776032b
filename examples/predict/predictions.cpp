#include <heddle/examples/finetune/tasks/images.h>
#include <heddle/examples/finetune/tasks/keys.h>
#include <heddle/examples/finetune/tasks/labelled_texts.h>
#include <heddle/examples/finetune/tasks/png.h>
#include <heddle/examples/predict/predictions.h>
#include <heddle/examples/predict/prepared_input.h>
#include <heddle/examples/support/printable.h>
#include <heddle/heddle.h>
#include <heddle/models/head.h>
#include <torch/torch.h>

#include <set>

namespace heddle::predict {
namespace {

namespace fs = std::filesystem;

// Texts are cut where the run cut them. A model that has left its run takes all that it can.
int64_t sequence_length_of(const TrainedModel& trained, int64_t positions) {
  const yaml::Node document = trained.run_config();
  const yaml::Node* const length = finetune::find_key(document, "data.sequence_length");
  return length != nullptr ? std::min(length->as_integer(), positions) : positions;
}

models::Head head_of(const TrainedModel& trained) {
  if (trained.tuned_weights().empty()) return models::read_head(trained.source().json());
  // Loading refuses weights that name no classes.
  const auto classes = finetune::data_notes_of_tuned(trained.tuned_weights()).classes;
  return {models::Head::Kind::kSingleLabel, classes.value_or(std::vector<std::string>{""})};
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

void label_texts(TrainedModel& trained, const Request& request) {
  constexpr int64_t kBatchSize = 32;
  const auto& config = trained.read_config<models::ClassifierConfig>();
  const models::Head head = head_of(trained);
  const PreparedInput input(trained, {{"path", request.input},
                                      {"encoding", request.encoding},
                                      {"text_column", request.text_column},
                                      {"sequence_length", sequence_length_of(trained, config.positions)}});
  const auto model =
      trained.load(request.device, [&](const auto& options) { return config.build(std::ssize(head.labels), options); });
  if (trained.tuned_weights().empty()) model->load_head(open_safetensors(trained.source().folder()));

  const finetune::LabelledTexts texts(input.data());
  for (const torch::Tensor& rows : torch::arange(texts.size()).split(kBatchSize)) {
    const finetune::LabelledTexts::Batch batch = texts.batch(rows);
    const torch::Tensor logits = model->logits(batch.tokens.to(request.device), batch.is_real.to(request.device)).cpu();
    TORCH_CHECK(logits.isfinite().all().item<bool>(), "the outputs of ", request.run.string(), " are not finite");
    const std::vector<std::string> openings = texts.openings(rows);
    for (int64_t i = 0; i < rows.size(0); ++i) {
      nlohmann::ordered_json line = head.prediction(logits[i]);
      line["text"] = openings[i];
      programs::print_result(line.dump() + '\n');
    }
  }
}

void reconstruct_images(TrainedModel& trained, const Request& request) {
  const auto& config = trained.read_config<models::AutoencoderConfig>();
  const PreparedInput input(trained, {{"path", request.input},
                                      {"side_multiple", config.side_multiple()},
                                      {"max_positions", max_code_positions(request.device)}});
  const nlohmann::json names = finetune::read_json(input.data().file("names.json"));
  const std::vector<fs::path> files = output_files(names, request.output);
  const auto model = trained.load(request.device, [&](const auto& options) { return config.build(options); });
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
