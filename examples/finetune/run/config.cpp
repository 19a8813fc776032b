#include <heddle/examples/finetune/run/config.h>
#include <heddle/examples/finetune/tasks/classification.h>
#include <heddle/examples/finetune/tasks/keys.h>
#include <heddle/examples/finetune/tasks/language_modelling.h>
#include <heddle/examples/finetune/tasks/reconstruction.h>
#include <torch/cuda.h>

namespace heddle::finetune {
namespace {

bool is_device(const std::string& name) {
  const bool numbered =
      name.starts_with("cuda:") && name.size() > 5 && name.find_first_not_of("0123456789", 5) == std::string::npos;
  return name == "auto" || name == "cpu" || name == "cuda" || numbered;
}

void describe_length(yaml::Fields& fields, TrainConfig& train) {
  constexpr int kMaxEpochs = 1000000;
  fields.optional("epochs", train.epochs);
  fields.check(train.epochs.value_or(0) >= 0 && train.epochs.value_or(0) <= kMaxEpochs, "epochs",
               "must be from 0 to " + std::to_string(kMaxEpochs));
  if (train.epochs) {
    std::optional<int64_t> steps;
    fields.optional("steps", steps);
    return fields.check(!steps, "epochs", "cannot be combined with train.steps; give one of them");
  }
  fields.optional("steps", train.steps);
  fields.check(train.steps >= 0, "steps", "must be at least 0");
}

void describe_memory(yaml::Fields& fields, TrainConfig& train) {
  constexpr int kMaxGibibytes = 1 << 20;
  fields.optional("memory_gib", train.memory_gib);
  fields.check(train.memory_gib.value_or(1) > 0 && train.memory_gib.value_or(1) <= kMaxGibibytes, "memory_gib",
               "must be positive, and at most " + std::to_string(kMaxGibibytes));
  Checkpointing& mode = train.activation_checkpointing;
  yaml::Node given = yaml::parse(std::array{"auto", "true", "false"}.at(static_cast<size_t>(mode)));
  fields.optional("activation_checkpointing", given);
  try {
    using enum Checkpointing;
    mode = given.as_string() == "auto" ? kAuto : (given.as_bool() ? kAlways : kNever);
  } catch (const yaml::Error&) {
    fields.check(false, "activation_checkpointing", "must be auto, true or false");
  }
}

void describe_train(yaml::Fields& fields, TrainConfig& train) {
  const auto at_least = [&]<typename T>(const std::string& key, T& value, int lowest) {
    fields.optional(key, value);
    fields.check(value >= static_cast<T>(lowest), key, "must be at least " + std::to_string(lowest));
  };
  describe_length(fields, train);
  constexpr int64_t kMaxItems = 1 << 20;
  for (const auto& [key, size] :
       {std::pair{"batch_size", &train.batch_size}, {"accumulation_steps", &train.accumulation_steps}}) {
    at_least(key, *size, 1);
    fields.check(*size <= kMaxItems, key, "must be at most " + std::to_string(kMaxItems));
  }
  at_least("learning_rate", train.learning_rate, 0);
  at_least("warmup_steps", train.warmup_steps, 0);
  fields.choice("schedule", train.schedule, {"cosine", "linear", "constant"});
  fields.optional("final_rate_ratio", train.final_rate_ratio);
  fields.check(train.final_rate_ratio >= 0 && train.final_rate_ratio <= 1, "final_rate_ratio", "must be from 0 to 1");
  fields.optional("betas", train.betas);
  const auto is_beta = [](double beta) { return beta >= 0 && beta < 1; };
  fields.check(train.betas.size() == 2 && std::ranges::all_of(train.betas, is_beta), "betas",
               "must be two numbers in [0, 1), such as [0.9, 0.95]");
  at_least("weight_decay", train.weight_decay, 0);
  at_least("clip_norm", train.clip_norm, 0);
  fields.optional("freeze", train.freeze);
  describe_path(fields, "initial_weights", train.initial_weights);
  at_least("seed", train.seed, 0);
  fields.optional("deterministic", train.deterministic);
  fields.optional("device", train.device);
  fields.check(is_device(train.device), "device", "must be auto, cpu, cuda or cuda:N");
  fields.choice("precision", train.precision, {"auto", "float32", "bfloat16", "float16", "float8"});
  describe_memory(fields, train);
  fields.optional("context_parallel", train.context_parallel);
  fields.choice("context_split", train.context_split, {"auto", "all_to_all", "ring"});
  fields.optional("shard_optimizer", train.shard_optimizer);
  at_least("timeout_seconds", train.timeout_seconds, 1);
  constexpr int64_t kWeek = int64_t{7} * 24 * 3600;
  fields.check(train.timeout_seconds <= kWeek, "timeout_seconds", "must be at most " + std::to_string(kWeek));
  fields.optional("cuda_graph", train.cuda_graph);
  at_least("log_every", train.log_every, 1);
  at_least("eval_every", train.eval_every, 0);
  at_least("eval_batches", train.eval_batches, 1);
  fields.choice("save", train.save, {"last", "best"});
  fields.check(train.save == "last" || train.eval_every > 0 || train.epochs, "save",
               "best chooses among the run's evaluations, so it needs train.eval_every or train.epochs");
  fields.choice("save_dtype", train.save_dtype, {"auto", "float32", "bfloat16", "float16"});
  fields.optional("merge", train.merge);
  describe_path(fields, "output_dir", train.output_dir);
  fields.optional("overwrite", train.overwrite);
  at_least("checkpoint_every", train.checkpoint_every, 0);
  at_least("keep_checkpoints", train.keep_checkpoints, 1);
  fields.optional("resume", train.resume);
}

}  // namespace

at::ScalarType TrainConfig::compute_type(c10::DeviceType on) const {
  if (precision == "float16") return at::kHalf;
  return precision == "float32" || (precision == "auto" && on == at::kCPU) ? at::kFloat : at::kBFloat16;
}

at::ScalarType TrainConfig::step_type(c10::DeviceType on) const {
  return precision == "float8" ? at::kFloat8_e4m3fn : compute_type(on);
}

at::ScalarType TrainConfig::frozen_type(c10::DeviceType on) const {
  return on == at::kCPU ? at::kFloat : compute_type(on);
}

at::Device choose_device(const std::string& name, const std::string& key) {
  TORCH_CHECK(is_device(name), key, " must be auto, cpu, cuda or cuda:N");
  if (name == "auto") return torch::cuda::is_available() ? at::kCUDA : at::kCPU;
  const at::Device device(name);
  const auto gpus = torch::cuda::device_count();
  TORCH_CHECK(device.is_cpu() || std::max<int>(device.index(), 0) < gpus, key, " is ", name, ", but LibTorch sees ",
              static_cast<int>(gpus), " GPUs");
  return device;
}

RunConfig::RunConfig(const yaml::Node& document) : task_name("language_modelling") {
  if (document.find("task") != nullptr) {
    task_name = yaml::read_choice(document, "task", {"language_modelling", "classification", "autoencoder"});
  }
  if (task_name == "classification") {
    task = make_classification(document);
  } else if (task_name == "autoencoder") {
    task = make_reconstruction(document);
  } else {
    task = make_language_modelling(document);
  }
  yaml::read(document, [&](yaml::Fields& root) { describe(root); });
}

yaml::Node RunConfig::resolved() {
  return yaml::write([&](yaml::Fields& root) { describe(root); });
}

void RunConfig::describe(yaml::Fields& root) {
  root.optional("task", task_name);
  task->describe(root);
  root.section("train", [&](yaml::Fields& fields) {
    describe_train(fields, train);
    fields.check(!train.context_parallel || task->can_split_sequences(), "context_parallel",
                 "is for language modelling alone, whose sequences are long");
  });
}

}  // namespace heddle::finetune
