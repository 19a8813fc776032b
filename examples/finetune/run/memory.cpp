#include <heddle/examples/finetune/run/memory.h>
#include <heddle/examples/support/memory.h>

namespace heddle::finetune {
namespace {

models::Footprint footprint_of(const Task& task) {
  return task.model_source().config().footprint(static_cast<double>(task.extent().least));
}

std::string batch_advice(const RunConfig& config) {
  const TrainConfig& train = config.train;
  return c10::str(
      "lower ", train.batch_size > 1 ? "train.batch_size (and raise train.accumulation_steps to match) or " : "",
      config.task->extent().key, train.activation_checkpointing ? "" : ", or set train.activation_checkpointing=true");
}

// A pretrained model's sizes are fixed, and LoRA is of use only on a pretrained model.
std::string model_advice(const RunConfig& config) {
  const ModelSource& source = config.task->model_source();
  if (!source.is_pretrained()) return "lower " + footprint_of(*config.task).size_keys;
  const bool could_use_lora = !source.config().lora && config.task_name != "autoencoder";
  return c10::str(could_use_lora ? "set model.lora, or " : "", "take a smaller model.pretrained");
}

}  // namespace

void require_room(const RunConfig& config, at::Device device) {
  const TrainConfig& train = config.train;
  const models::Footprint least = footprint_of(*config.task);
  const bool trains_here = device.is_cpu() && train.steps > 0;
  const bool trains_all =
      trains_here && train.freeze.empty() && !train.shard_optimizer && !config.task->model_source().config().lora;
  if (!device.is_cpu() && !least.is_made_on_host) return;
  // A float32 weight that trains has a gradient and AdamW's two moments beside it.
  programs::require_memory(least.parameters * sizeof(float) * (trains_all ? 4 : 1), "this model", model_advice(config));
  if (!trains_here || train.context_parallel) return;
  const bool saves_all = trains_all && !train.activation_checkpointing;
  const double numbers = least.activations + (saves_all ? least.saved_activations : 0);
  const double bytes = train.precision.ends_with("16") ? 2 : sizeof(float);
  programs::require_memory(static_cast<double>(train.batch_size) * numbers * bytes, "a batch", batch_advice(config));
}

void explain_out_of_memory(const RunConfig& config, const std::exception& error) {
  // LibTorch's CPU allocator throws a plain c10::Error, and so does a CUDA call.
  const std::string message = error.what();
  const bool on_gpu = message.find("out of memory") != std::string::npos && message.find("CUDA") != std::string::npos;
  const bool on_host =
      message.find("can't allocate memory") != std::string::npos || message.find("std::bad_alloc") != std::string::npos;
  if (!on_gpu && !on_host) return;
  throw std::runtime_error(c10::str("the ", on_gpu ? "GPU" : "machine", " is out of memory; ", batch_advice(config),
                                    "; if that is not enough, ", model_advice(config)));
}

}  // namespace heddle::finetune
