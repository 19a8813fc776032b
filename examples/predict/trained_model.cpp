#include <heddle/core/files.h>
#include <heddle/examples/finetune/run/preparation.h>
#include <heddle/examples/finetune/run/saved_run.h>
#include <heddle/examples/finetune/tasks/keys.h>
#include <heddle/examples/predict/trained_model.h>
#include <heddle/examples/support/memory.h>
#include <heddle/models/adapter_files.h>

namespace heddle::predict {
namespace {

namespace fs = std::filesystem;

// A run's folder stands for the run's result, whatever else it holds, such as the model that the run started from.
fs::path weights_named_by(const fs::path& run) {
  if (fs::is_regular_file(run) && run.extension() == ".safetensors") return run;
  TORCH_CHECK(fs::is_directory(run), "there is no folder or checkpoint ", run.string());
  if (const std::optional<fs::path> result = finetune::result_of(run)) {
    finetune::require_latest_model(run);
    return *result;
  }
  TORCH_CHECK(!finetune::holds_a_run(run), run.string(),
              " holds no model, since its run has not finished; name one of its checkpoints, or go on with "
              "`heddle-finetune ",
              finetune::config_file_of(run).string(), " train.resume=true`");
  TORCH_CHECK(fs::exists(run / "config.json") || models::is_adapter_folder(run), run.string(),
              " holds no model; name the folder of a run, a model or an adapter, or a checkpoint");
  return run;
}

yaml::Node config_starting_from(const fs::path& weights) {
  yaml::Node document;
  finetune::set_key(document, "model.pretrained", yaml::Node::of(weights.string()));
  finetune::expand_tuned_weights(document);
  if (const auto base = finetune::path_at(document, "model.pretrained"); base && !fs::is_directory(*base)) {
    finetune::set_key(document, "model.pretrained",
                      yaml::Node::of(finetune::run_preparation({{"predict", {{"fetch", *base}}}})));
  }
  return document;
}

}  // namespace

TrainedModel::TrainedModel(const fs::path& run)
    : document_(config_starting_from(weights_named_by(run))),
      tuned_weights_(finetune::path_at(document_, "train.initial_weights").value_or("")),
      source_(document_) {
  if (!tuned_weights_.empty() && source_.is_pretrained()) {
    finetune::require_tokenizer_of(tuned_weights_, source_.tokenizer());
  }
}

std::string TrainedModel::task() const {
  if (const std::optional<std::string> task = finetune::text_at(document_, "task")) return *task;
  const std::string family = source_.json().value("model_type", "");
  if (std::ranges::count(models::families_of<models::ClassifierConfig>(), family) > 0) return "classification";
  return std::ranges::count(models::families_of<models::AutoencoderConfig>(), family) > 0 ? "autoencoder"
                                                                                          : "language_modelling";
}

models::Tokens TrainedModel::trained_end_tokens() const {
  return tuned_weights_.empty() ? models::Tokens() : finetune::data_notes_of_tuned(tuned_weights_).end_tokens;
}

yaml::Node TrainedModel::run_config() const {
  const auto above = [](const fs::path& model) {
    return (model.filename() == finetune::saved::kModel ? fs::absolute(model) : fs::canonical(model)).parent_path();
  };
  const fs::path run =
      tuned_weights_.empty() ? above(source_.folder()) : finetune::data_notes_of_tuned(tuned_weights_).earlier_run;
  const fs::path file = finetune::config_file_of(run);
  return finetune::holds_a_run(run) && fs::exists(file) ? yaml::load(file) : yaml::Node();
}

fs::path TrainedModel::tokenizer_folder(const fs::path& scratch) const {
  if (source_.is_pretrained()) return source_.folder();
  const std::optional<fs::path> beside_config = source_.origin();
  if (beside_config && finetune::text_at(document_, "data.tokenizer").value_or("pretrained") == "pretrained") {
    return *beside_config;
  }
  const std::string tokenizer = finetune::data_notes_of_tuned(tuned_weights_).tokenizer.value_or("");
  if (!tokenizer.empty()) write_file(scratch / "tokenizer.json", tokenizer);
  return scratch;
}

std::string TrainedModel::memory_advice(const std::string& otherwise) const {
  if (source_.config().quantize || !finetune::text_at(run_config(), "model.quantize")) return otherwise;
  return "name a file in the run's checkpoints/, which loads the 4-bit weights that the run trained with, or " +
         otherwise;
}

void TrainedModel::require_host_memory(at::Device device, at::ScalarType type) const {
  const models::Footprint least = source_.config().footprint();
  if (!device.is_cpu() && !least.is_made_on_host) return;
  // A model that is made on the host starts in float32, whatever its type will be.
  const auto float_bytes = static_cast<double>(c10::elementSize(least.is_made_on_host ? at::kFloat : type));
  const double bytes = least.parameters * (source_.config().quantize ? 0.5 : float_bytes);
  const bool could_halve = type == at::kFloat && !least.is_made_on_host && !source_.config().quantize;
  programs::require_memory(
      bytes, "this model",
      memory_advice(could_halve ? "give --precision=bfloat16, or use a machine with more" : "use a machine with more"));
}

}  // namespace heddle::predict
