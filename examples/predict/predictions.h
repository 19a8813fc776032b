#pragma once

// What heddle-predict does with each kind of model. Results go to stdout.

#include <ATen/Device.h>

#include <filesystem>
#include <optional>
#include <string>

namespace heddle::predict {

/// docs/finetune.md explains each option.
struct Request {
  std::filesystem::path run;
  std::string input;
  at::Device device = at::kCPU;

  bool is_chat = false;
  std::optional<std::string> system;
  int64_t max_tokens = 128;
  double temperature = 0;
  std::optional<int64_t> top_k;  ///< The default is the model's own.
  std::optional<double> top_p;   ///< The default is the model's own.

  std::string text_column = "text";
  std::string encoding = "utf-8";

  std::filesystem::path output = "reconstructions";
};

/// Returns the task that a run's model is for, as a config names it.
const char* task_of(const std::filesystem::path& run);

void continue_prompt(const Request& request);
void label_texts(const Request& request);
void reconstruct_images(const Request& request);

}  // namespace heddle::predict
