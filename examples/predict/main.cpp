#include <heddle/examples/finetune/run/config.h>
#include <heddle/examples/finetune/run/preparation.h>
#include <heddle/examples/predict/predictions.h>
#include <heddle/examples/support/program.h>
#include <torch/utils.h>

#include <csignal>

namespace {

constexpr const char* kPredictUsage = R"(usage: heddle-predict RUN INPUT [options]
       heddle-predict RUN --prompts FILE [options]

RUN is the folder of a finished run, of a model or of an adapter, or a checkpoint.
--device is auto, cpu, cuda or cuda:N.

A language model continues the text INPUT.
  --prompts FILE     answers a table or a list of prompts or chats instead, with a line of JSON for each,
                     up to --batch-size N (64) at a time; it takes --text-column and --encoding too
  --precision TYPE   float32, bfloat16 or float16; auto, the default, is the run's on a GPU and float32 on the CPU
  --chat             INPUT is the user's turn, under the model's chat template; --system TEXT comes before it
  --max-tokens N     the most tokens to add (128)
  --temperature T    0, the default, takes the likeliest token; otherwise tokens are drawn, after --seed N (0),
                     from the --top-k N likeliest, and of those from the likeliest --top-p P (the model's, or all)

A classifier prints a line of JSON for each text in INPUT: a table, or a file with a text on each line.
  --text-column NAME (text), --encoding NAME (utf-8)

An autoencoder reconstructs the image INPUT, or each one in that folder.
  --output FOLDER    where the PNG files go (reconstructions)
)";

void run_task(heddle::predict::TrainedModel& trained, const heddle::predict::Request& request) try {
  const torch::NoGradGuard no_grad;
  if (trained.task() == "classification") return heddle::predict::label_texts(trained, request);
  if (trained.task() == "autoencoder") return heddle::predict::reconstruct_images(trained, request);
  heddle::predict::complete_prompts(trained, request);
} catch (const c10::OutOfMemoryError&) {
  if (request.device.is_cpu()) throw;
  const char* const advice = request.prompts ? "give a lower --batch-size or --device=cpu" : "give --device=cpu";
  throw std::runtime_error("the GPU is out of memory; " + trained.memory_advice(advice));
}

}  // namespace

// NOLINTNEXTLINE(bugprone-exception-escape): `report` parses only what it has just written
int main(int count, char** arguments) try {
  std::signal(SIGPIPE, SIG_IGN);  // A closed pipe is then an error like a full disk.
  heddle::predict::Request request;
  std::string device = "auto";
  CLI::App app("", "heddle-predict");
  app.add_option("run", request.run)->required();
  const CLI::Option* const input = app.add_option("input", request.input);
  app.add_option("--device", device);
  const auto of_task = [&](const char* task, const char* name, auto& value) {
    return app.add_option(name, value)->group(task);
  };
  CLI::Option* const chat = app.add_flag("--chat", request.is_chat)->group("language_modelling");
  of_task("language_modelling", "--system", request.system)->needs(chat);
  CLI::Option* const prompts = of_task("language_modelling", "--prompts", request.prompts);
  of_task("language_modelling", "--batch-size", request.batch_size)->needs(prompts)->check(CLI::PositiveNumber);
  of_task("language_modelling", "--precision", request.precision)
      ->check(CLI::IsMember({"auto", "float32", "bfloat16", "float16"}));
  of_task("language_modelling", "--max-tokens", request.max_tokens);
  of_task("language_modelling", "--temperature", request.temperature);
  const std::array of_sampling{of_task("language_modelling", "--top-k", request.top_k),
                               of_task("language_modelling", "--top-p", request.top_p)};
  of_task("language_modelling", "--seed", request.seed);
  const std::array of_tables{of_task("classification", "--text-column", request.text_column),
                             of_task("classification", "--encoding", request.encoding)};
  of_task("autoencoder", "--output", request.output);
  app.callback([&] {
    if (input->empty() == prompts->empty()) throw CLI::RequiredError("INPUT or --prompts");
  });

  return heddle::programs::run_program(app, kPredictUsage, count, arguments, [&] {
    heddle::predict::TrainedModel trained(request.run);
    const std::string task = trained.task();
    for (const CLI::Option* given : app.parse_order()) {
      const bool reads_prompts = request.prompts && std::ranges::count(of_tables, given) > 0;
      TORCH_CHECK(
          given->get_group() == task || reads_prompts || given->get_positional() || given->check_name("--device"),
          given->get_name(), " is for ", given->get_group(), ", but this run's task is ", task);
      TORCH_CHECK(request.temperature != 0 || std::ranges::count(of_sampling, given) == 0, given->get_name(),
                  " needs a --temperature above 0");
    }
    request.device = heddle::finetune::choose_device(device, "--device");
    run_task(trained, request);
    return 0;
  });
} catch (const heddle::finetune::PreparationFailed& failure) {
  return failure.status;
} catch (const std::exception& error) {
  return heddle::programs::report("heddle-predict", error);
}
