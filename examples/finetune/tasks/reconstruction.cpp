#include <heddle/examples/finetune/tasks/epochs.h>
#include <heddle/examples/finetune/tasks/png.h>
#include <heddle/examples/finetune/tasks/reconstruction.h>
#include <heddle/examples/finetune/tasks/sources.h>
#include <heddle/heddle.h>
#include <heddle/models/registry.h>
#include <torch/torch.h>

#include <iostream>
#include <random>

namespace heddle::finetune {
namespace {

class Reconstruction : public Task {
 public:
  explicit Reconstruction(const yaml::Node& document)
      : sources_(document), config_(models::read_config<models::AutoencoderConfig>(sources_.pretrained_config())) {}

  void describe(yaml::Fields& root) override {
    sources_.describe_model(root, *config_);
    root.section("data", [&](yaml::Fields& data) {
      sources_.describe_data(data);
      const int64_t step = config_->side_multiple();
      for (const auto& [key, size] : {std::pair{"image_size", &image_size_}, {"crop_size", &crop_size_}}) {
        data.optional(key, *size);
        data.check(*size > 0 && *size <= kMaxSide && *size % step == 0, key,
                   c10::str("must be a multiple of ", step, ", for model.halvings, and at most ", kMaxSide));
      }
      data.check(crop_size_ <= image_size_, "crop_size", c10::str("must be at most image_size = ", image_size_));
    });
  }

  torch::nn::Module& load(const Setup& setup) override {
    device_ = setup.ranks.device();
    seed_ = setup.seed;
    // The same images are held out under every seed, so that runs can be compared.
    const std::vector<torch::Tensor> images = read_images();
    const int64_t held_out = sources_.held_out_of(std::ssize(images), 1);
    for (const int64_t index : Epochs(std::ssize(images), 0).batch(0, std::ssize(images))) {
      (std::ssize(held_out_) < held_out ? held_out_ : training_).push_back(images[index]);
    }
    epochs_ = Epochs(std::ssize(training_), setup.seed);
    std::cout << training_.size() << " images to train on, " << held_out << " held out\n";

    model_ = config_->build();
    if (sources_.is_pretrained()) model_->load_pretrained(load_safetensors(sources_.pretrained_folder()));
    model_->checkpoints_activations = setup.checkpoints_activations;
    model_->to(device_);
    return *model_;
  }

  torch::Tensor loss(int64_t first, int64_t count, int64_t& images) override {
    images += count;
    std::vector<torch::Tensor> crops;
    crops.reserve(count);
    for (const int64_t index : epochs_.batch(first, count)) crops.push_back(random_crop(training_[index], first++));
    const torch::Tensor originals = on_device(torch::stack(crops));
    return torch::mse_loss(model_->forward(originals), originals);
  }

  [[nodiscard]] std::string unit() const override { return "images"; }

  Scores evaluate(int64_t batch_size, int64_t batches) override {
    const int64_t count = std::min(std::ssize(held_out_), batch_size * std::min(batches, std::ssize(held_out_)));
    double error = 0;
    for (int64_t i = 0; i < count; ++i) {
      const auto [original, rebuilt] = rebuild(held_out_[i]);
      error += torch::mse_loss(rebuilt, original).item<double>() / static_cast<double>(count);
    }
    return {{"loss", error}, {"psnr", -10 * std::log10(error)}};
  }

  std::string demonstrate(const std::filesystem::path& folder) override {
    constexpr int64_t kShown = 4;
    std::vector<torch::Tensor> rows;
    for (int64_t i = 0; i < std::min(kShown, std::ssize(held_out_)); ++i) {
      const auto [original, rebuilt] = rebuild(held_out_[i]);
      rows.push_back(torch::cat({original, rebuilt}, 3)[0].permute({1, 2, 0}));
    }
    const torch::Tensor picture = torch::cat(rows).mul(255).round().to(torch::kCPU, torch::kByte).contiguous();
    const std::filesystem::path file = folder / "reconstructions.png";
    write_file(file,
               encode_png({picture.const_data_ptr<uint8_t>(), picture.nbytes()}, picture.size(1), picture.size(0)));
    return "Held-out images, each beside its reconstruction: " + file.string() + "\n";
  }

  void save(const std::filesystem::path& folder) override {
    save_safetensors(export_weights(*model_), folder / "model.safetensors");
    write_file(folder / "config.json", config_->to_json().dump(2) + "\n");
  }

 private:
  static constexpr int64_t kMaxSide = 8192;

  /// Each image is bytes [H, W, 3]. The file is mapped, so it may be larger than memory.
  [[nodiscard]] std::vector<torch::Tensor> read_images() const {
    const std::filesystem::path file = sources_.prepared_folder() / "pixels.bin";
    const auto bytes = static_cast<int64_t>(std::filesystem::file_size(file));
    const torch::Tensor pixels = torch::from_file(file.string(), /*shared=*/false, bytes, torch::kByte);
    std::vector<torch::Tensor> images;
    int64_t offset = 0;
    for (const auto& [height, width] :
         sources_.prepared_json("sizes.json").get<std::vector<std::pair<int64_t, int64_t>>>()) {
      images.push_back(pixels.narrow(0, offset, height * width * 3).view({height, width, 3}));
      offset += images.back().numel();
    }
    return images;
  }

  /// The crop depends on the seed and the position in the data's order alone.
  [[nodiscard]] torch::Tensor random_crop(torch::Tensor image, int64_t position) const {
    std::seed_seq seeds{seed_, position};
    std::mt19937 random(seeds);
    for (const int64_t axis : {0, 1}) {
      image = image.narrow(axis, static_cast<int64_t>(random() % (image.size(axis) - crop_size_ + 1)), crop_size_);
    }
    return image;
  }

  /// Turns bytes [B, H, W, 3] into the model's input.
  [[nodiscard]] torch::Tensor on_device(const torch::Tensor& bytes) const {
    return bytes.to(device_, /*non_blocking=*/true).permute({0, 3, 1, 2}).contiguous().div(255);
  }

  /// Returns the largest square in the image's middle, and what the model makes of it.
  std::pair<torch::Tensor, torch::Tensor> rebuild(torch::Tensor image) {
    for (const int64_t axis : {0, 1}) image = image.narrow(axis, (image.size(axis) - image_size_) / 2, image_size_);
    const torch::Tensor original = on_device(image.unsqueeze(0));
    return {original, model_->forward(original).clamp(0, 1)};
  }

  Sources sources_;
  std::unique_ptr<models::AutoencoderConfig> config_;
  int64_t image_size_ = 256;
  int64_t crop_size_ = 64;

  torch::Device device_ = torch::kCPU;
  int64_t seed_ = 0;
  std::vector<torch::Tensor> training_;
  std::vector<torch::Tensor> held_out_;
  Epochs epochs_;
  std::shared_ptr<models::Autoencoder> model_;
};

}  // namespace

std::unique_ptr<Task> make_reconstruction(const yaml::Node& document) {
  return std::make_unique<Reconstruction>(document);
}

}  // namespace heddle::finetune
