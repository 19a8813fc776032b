#include <heddle/examples/finetune/tasks/data_source.h>
#include <heddle/examples/finetune/tasks/images.h>
#include <heddle/examples/finetune/tasks/png.h>
#include <heddle/examples/finetune/tasks/reconstruction.h>
#include <heddle/examples/finetune/tasks/split.h>
#include <heddle/examples/support/printable.h>
#include <heddle/heddle.h>
#include <torch/torch.h>

#include <random>

namespace heddle::finetune {
namespace {

class Reconstruction : public Task {
 public:
  explicit Reconstruction(const yaml::Node& document)
      : Task(document), config_(model_source_.read_config<models::AutoencoderConfig>()) {}

  void describe(yaml::Fields& root) override {
    model_source_.describe(root);
    root.section("data", [&](yaml::Fields& data) {
      data_.describe(data);
      const int64_t multiple = config_.side_multiple();
      for (const auto& [key, size] : {std::pair{"image_size", &image_size_}, {"crop_size", &crop_size_}}) {
        data.optional(key, *size);
        data.check(*size > 0 && *size <= kMaxSide && *size % multiple == 0, key,
                   c10::str("must be a multiple of ", multiple, ", for model.halvings, and at most ", kMaxSide));
      }
      data.check(crop_size_ <= image_size_, "crop_size", c10::str("must be at most image_size = ", image_size_));
    });
  }

  std::string read_data(const Setup& setup) override {
    seed_ = setup.seed;
    images_ = Images(data_);
    const std::optional<DataSource> evaluation = data_.evaluation();
    scored_images_ = evaluation ? Images(*evaluation) : images_;
    split_ = Split(data_, setup.resumed, model_source_);
    const Split::Rows rows = split_.of_rows();
    training_ = rows.training;
    held_out_ = evaluation ? torch::arange(scored_images_.size()) : rows.held_out;
    epochs_ = Epochs(training_.size(0), setup.seed);
    return c10::str(training_.size(0), " images to train on, ", held_out_.size(0), " held out");
  }

  models::Model& load(const Setup& setup) override {
    device_ = setup.ranks.device();
    model_ = config_.build(model_source_.build_options(device_, setup.frozen_type));
    if (model_source_.is_pretrained()) model_->load_pretrained(open_safetensors(model_source_.folder()));
    return *model_;
  }

  Batch batch(int64_t first, int64_t count, int64_t& images) override {
    images += count;
    std::vector<torch::Tensor> crops;
    crops.reserve(count);
    for (const int64_t index : epochs_.batch(first, count))
      crops.push_back(random_crop(images_[training_[index].item<int64_t>()], first++));
    return {{"crops", torch::stack(crops)}};
  }

  StepResult loss(const Batch& batch) override {
    const torch::Tensor originals = Images::as_input(batch["crops"], device_);
    return torch::mse_loss(model_->forward(originals), originals);
  }

  [[nodiscard]] DataNotes data_notes() const override { return {.split = split_.note()}; }
  [[nodiscard]] std::string size_key() const override { return "data.crop_size"; }
  [[nodiscard]] std::string unit() const override { return "images"; }

  [[nodiscard]] StandIn stand_in(const models::BuildOptions& options, int64_t batch_size,
                                 int64_t /*parts*/) const override {
    const std::shared_ptr<models::Autoencoder> model = config_.build(options);
    const auto loss_of = [model](int64_t count, int64_t side) {
      const torch::Tensor images = torch::zeros({count, 3, side, side});
      return torch::mse_loss(model->forward(images), images);
    };
    return {model, std::bind_front(loss_of, batch_size, crop_size_), std::bind_front(loss_of, 1, image_size_)};
  }

  Scores evaluate(int64_t batch_size, int64_t batches) override {
    const int64_t count = data_.scored_of(held_out_.size(0), batch_size, batches);
    double error = 0;
    for (int64_t i = 0; i < count; ++i) {
      const auto [original, rebuilt] = rebuild(scored_images_[held_out_[i].item<int64_t>()]);
      error += torch::mse_loss(rebuilt, original).item<double>() / static_cast<double>(count);
    }
    return {{"loss", error}, {"psnr", -10 * std::log10(error)}};
  }

  std::string demonstrate(const std::filesystem::path& folder) override {
    constexpr int64_t kShown = 4;
    std::vector<torch::Tensor> rows;
    for (int64_t i = 0; i < std::min(kShown, held_out_.size(0)); ++i) {
      const auto [original, rebuilt] = rebuild(scored_images_[held_out_[i].item<int64_t>()]);
      rows.push_back(torch::cat({original, rebuilt}, 3)[0]);
    }
    const std::filesystem::path file = folder / "reconstructions.png";
    write_file(file, encode_png(torch::cat(rows, 1)));
    return "Held-out images, each beside its reconstruction: " + programs::printable(file) + "\n";
  }

  void save(const std::filesystem::path& folder, std::optional<at::ScalarType> type) override {
    model_source_.save(folder, *model_, nlohmann::json::object(), type);
  }

 private:
  static constexpr int64_t kMaxSide = 8192;

  /// The crop depends on the seed and the position in the data's order alone.
  [[nodiscard]] torch::Tensor random_crop(torch::Tensor image, int64_t position) const {
    std::seed_seq seeds{seed_, position};
    std::mt19937 random(seeds);
    for (const int64_t axis : {0, 1}) {
      image = image.narrow(axis, static_cast<int64_t>(random() % (image.size(axis) - crop_size_ + 1)), crop_size_);
    }
    return image;
  }

  /// Returns the largest square in the image's middle, and what the model makes of it.
  std::pair<torch::Tensor, torch::Tensor> rebuild(torch::Tensor image) {
    for (const int64_t axis : {0, 1}) image = image.narrow(axis, (image.size(axis) - image_size_) / 2, image_size_);
    const torch::Tensor original = Images::as_input(image.unsqueeze(0), device_);
    return {original, model_->forward(original).clamp(0, 1)};
  }

  const models::AutoencoderConfig& config_;
  DataSource data_;
  int64_t image_size_ = 256;
  int64_t crop_size_ = 64;

  torch::Device device_ = torch::kCPU;
  int64_t seed_ = 0;
  Images images_;
  Images scored_images_;  ///< those of `data.eval_path`, or else the same
  Split split_;
  torch::Tensor training_;  ///< the images' numbers
  torch::Tensor held_out_;
  std::shared_ptr<models::Autoencoder> model_;
};

}  // namespace

std::unique_ptr<Task> make_reconstruction(const yaml::Node& document) {
  return std::make_unique<Reconstruction>(document);
}

}  // namespace heddle::finetune
