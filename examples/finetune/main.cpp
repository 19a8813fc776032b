#include <heddle/examples/finetune/run/preparation.h>
#include <heddle/examples/finetune/run/run.h>
#include <heddle/examples/finetune/tasks/sources.h>
#include <heddle/examples/support/program.h>

#include <iostream>

namespace {

namespace finetune = heddle::finetune;
namespace yaml = heddle::yaml;

constexpr const char* kUsage = R"(usage: heddle-finetune CONFIG [key.path=value ...] [--print-config | --prepare-only]

Trains the model that the YAML file CONFIG describes. Each key.path=value replaces one of its values.
--print-config prints the config with every default filled in, and stops.
--prepare-only fetches the model and prepares the data, prints the key.path=value that names the result, and stops.
)";

enum class Goal : uint8_t { kTrain, kPrintConfig, kPrepare };

int carry_out(Goal goal, const std::filesystem::path& file, const std::vector<std::string>& overrides) {
  yaml::Node document = yaml::load(file);
  if (document.kind() == yaml::Node::Kind::kNull) throw std::runtime_error(file.string() + " is empty");
  for (const std::string& assignment : overrides) document.apply_override(assignment);
  if (goal == Goal::kPrintConfig) {
    std::cout << finetune::RunConfig(document).resolved().dump();
    return 0;
  }
  if (goal == Goal::kPrepare) document.apply_override("data.prepared=null");
  if (!finetune::Sources(document).is_prepared()) {
    const auto [status, folder] = finetune::prepare(finetune::RunConfig(document).resolved());
    if (status != 0) return status;
    if (goal == Goal::kPrepare) {
      std::cout << "data.prepared=" << folder << '\n';
      return 0;
    }
    document.apply_override("data.prepared=" + folder);
  }
  finetune::RunConfig config(document);
  return finetune::train(config, file.stem().string());
}

}  // namespace

int main(int count, char** arguments) try {
  std::string file;
  std::vector<std::string> overrides;
  CLI::App app("", "heddle-finetune");
  app.add_option("config", file)->required();
  app.add_option("overrides", overrides);
  const CLI::Option* const print = app.add_flag("--print-config");
  const CLI::Option* const prepare = app.add_flag("--prepare-only");
  return heddle::programs::run_program(app, kUsage, count, arguments, [&] {
    Goal goal = Goal::kTrain;
    for (const CLI::Option* given : app.parse_order()) {
      if (given == print) goal = Goal::kPrintConfig;
      if (given == prepare) goal = Goal::kPrepare;
    }
    return carry_out(goal, file, overrides);
  });
} catch (const std::exception& error) {
  return heddle::programs::report("heddle-finetune", error);
}
