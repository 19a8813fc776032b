#pragma once

// What heddle-predict does with each kind of model. Results go to stdout.

#include <heddle/examples/predict/trained_model.h>

#include <filesystem>
#include <optional>
#include <string>

namespace heddle::predict {

/// docs/finetune.md explains each option.
struct Request {
  std::filesystem::path run;
  std::string input;
  at::Device device = at::kCPU;

  std::optional<std::string> prompts;  ///< a file of prompts, in place of `input`
  int64_t batch_size = 64;
  std::string precision = "auto";
  bool is_chat = false;
  std::optional<std::string> system;
  int64_t max_tokens = 128;
  double temperature = 0;
  uint64_t seed = 0;
  std::optional<int64_t> top_k;  ///< The default is the model's own.
  std::optional<double> top_p;   ///< The default is the model's own.

  std::string text_column = "text";
  std::string encoding = "utf-8";

  std::filesystem::path output = "reconstructions";
};

void complete_prompts(TrainedModel& trained, const Request& request);
void label_texts(TrainedModel& trained, const Request& request);
void reconstruct_images(TrainedModel& trained, const Request& request);

}  // namespace heddle::predict
