#include <heddle/examples/finetune/run/memory_report.h>
#include <heddle/examples/support/memory.h>

#include <cmath>

namespace heddle::finetune {
namespace {

std::string size_text(int64_t bytes) {
  const double gibibytes = static_cast<double>(bytes) / (1 << 30);
  if (gibibytes < 0.1) return c10::str(std::llround(std::ceil(gibibytes * 1024)), " MiB");
  return c10::str(std::fixed, std::setprecision(gibibytes < 1 ? 2 : 1), gibibytes, " GiB");
}

std::string batch_advice(const RunConfig& config) {
  return c10::str(
      "lower ", config.train.batch_size > 1 ? "train.batch_size (and raise train.accumulation_steps to match) or " : "",
      config.task->size_key());
}

// A pretrained model's sizes are fixed, and LoRA is of use only on a pretrained model.
std::string model_advice(const RunConfig& config) {
  const ModelSource& source = config.task->model_source();
  const models::Config& model = source.config();
  std::string keys;
  if (!model.lora && source.is_pretrained() && config.task_name != "autoencoder") keys = "set model.lora, or ";
  if (model.lora && !model.quantize) keys = "set model.quantize=nf4, or ";
  return keys + (source.is_pretrained() ? "take a smaller model.pretrained" : "lower " + model.footprint().size_keys);
}

std::string advice_for(const RunConfig& config, const MemoryPlan& plan) {
  const bool could_shard =
      plan.limit.ranks > 1 && !config.train.shard_optimizer && plan.state.optimizer > plan.state.weights;
  std::string of_model = c10::str(could_shard ? "set train.shard_optimizer=true, or " : "", model_advice(config));
  if (plan.state.total() > plan.limit.bytes) return of_model;
  return c10::str(batch_advice(config), "; if that is not enough, ", of_model);
}

std::string means_of(const MemoryPlan& plan) {
  if (!plan.budget) return "nothing is recomputed";
  std::vector<std::string> means;
  const auto add = [&](const char* verb, int64_t bytes, const char* what) {
    if (bytes > 0) means.push_back(c10::str(verb, " ", size_text(bytes), " ", what));
  };
  add("recomputes", plan.savings.elementwise, "of norms and activations");
  add(means.empty() ? "recomputes" : "and", plan.savings.gemms, "of projections");
  add(means.empty() ? "recomputes" : "and", plan.savings.attention, "of attention");
  std::string text = "it " + (means.empty() ? "recomputes what it must" : c10::Join(" ", means));
  if (plan.savings.offloaded > 0) text += c10::str(", offloads ", size_text(plan.savings.offloaded), " to the host");
  return c10::str(text, ", and runs the MLP and the loss in pieces of up to ", plan.budget->piece_bytes / (1 << 20),
                  " MiB");
}

}  // namespace

std::string summary_of(const MemoryPlan& plan) {
  return c10::str("Memory: ", size_text(plan.bytes), " of ", size_text(plan.limit.bytes),
                  plan.limit.device == at::kCPU ? " on the host; " : " on the GPU; ", means_of(plan), '\n');
}

std::string details_of(const MemoryPlan& plan) {
  const auto row = [](const char* name, int64_t bytes) {
    return c10::str("  ", std::left, std::setw(40), name, std::right, std::setw(10), size_text(bytes), '\n');
  };
  const StateBytes& state = plan.state;
  std::string text = summary_of(plan) + row("weights", state.weights) +
                     row("gradients and the optimizer's state", state.gradients + state.optimizer);
  if (plan.limit.device == at::kCPU) return text + row("activations", plan.bytes - state.total());
  return text + row("activations, workspaces and CUDA's own", plan.bytes - state.total()) +
         row("on the host, beside that", plan.host_bytes);
}

void refuse_for_memory(const RunConfig& config, const MemoryPlan& plan, bool auto_fits) {
  const std::string advice = auto_fits ? "set train.activation_checkpointing=auto" : advice_for(config, plan);
  if (plan.limit.device == at::kCPU) {
    programs::require_memory(static_cast<double>(plan.bytes), "this run", advice,
                             static_cast<double>(plan.limit.bytes));
  }
  throw std::runtime_error(c10::str("this run needs at least ", size_text(plan.bytes), " of the GPU's memory, ",
                                    size_text(plan.state.total()), " of it for the weights and the optimizer, but ",
                                    plan.limit.is_given ? "train.memory_gib allows " : "the GPU has only ",
                                    size_text(plan.limit.bytes), plan.limit.is_given ? "; " : " free; ", advice));
}

void require_host_memory(const RunConfig& config, const MemoryPlan& plan) {
  const bool offloads = plan.savings.offloaded > 0;
  programs::require_memory(static_cast<double>(plan.host_bytes), offloads ? "offloading to the host" : "this model",
                           offloads ? advice_for(config, plan) : model_advice(config),
                           offloads ? programs::physical_memory() : programs::memory_limit());
}

void explain_out_of_memory(const RunConfig& config, const std::exception& error) {
  // LibTorch's CPU allocator throws a plain c10::Error, and so does a CUDA call.
  const std::string message = error.what();
  const bool on_gpu = message.find("out of memory") != std::string::npos && message.find("CUDA") != std::string::npos;
  const bool on_host =
      message.find("can't allocate memory") != std::string::npos || message.find("std::bad_alloc") != std::string::npos;
  if (!on_gpu && !on_host) return;
  const bool recomputes = config.train.activation_checkpointing == Checkpointing::kAlways;
  throw std::runtime_error(c10::str("the ", on_gpu ? "GPU" : "machine", " is out of memory; ", batch_advice(config),
                                    recomputes ? "" : ", or set train.activation_checkpointing=true",
                                    "; if that is not enough, ", model_advice(config)));
}

}  // namespace heddle::finetune
