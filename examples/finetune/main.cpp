#include <c10/util/Exception.h>
#include <heddle/examples/finetune/preparation.h>
#include <heddle/examples/finetune/run.h>
#include <heddle/examples/finetune/sources.h>

#include <iostream>
#include <span>

namespace {

namespace finetune = heddle::finetune;
namespace yaml = heddle::yaml;

constexpr const char* kUsage = R"(usage: heddle-finetune CONFIG [key.path=value ...] [--print-config | --prepare-only]

Trains the model that the YAML file CONFIG describes. Each key.path=value replaces one of its values.
--print-config prints the config with every default filled in, and stops.
--prepare-only fetches the model and prepares the data, prints the key.path=value that names the result, and stops.
)";

int carry_out(const std::string& option, const std::filesystem::path& file, const std::vector<std::string>& overrides) {
  yaml::Node document = yaml::load(file);
  if (document.kind() == yaml::Node::Kind::kNull) throw std::runtime_error(file.string() + " is empty");
  for (const std::string& assignment : overrides) document.apply_override(assignment);
  if (option == "--print-config") {
    std::cout << finetune::RunConfig(document).resolved().dump();
    return 0;
  }
  if (option == "--prepare-only") document.apply_override("data.prepared=null");
  if (!finetune::Sources(document).is_prepared()) {
    const auto [status, folder] = finetune::prepare(finetune::RunConfig(document).resolved());
    if (status != 0) return status;
    if (option == "--prepare-only") {
      std::cout << "data.prepared=" << folder << '\n';
      return 0;
    }
    document.apply_override("data.prepared=" + folder);
  }
  finetune::RunConfig config(document);
  return finetune::train(config, file.stem().string());
}

int run(std::span<char*> arguments) {
  std::optional<std::filesystem::path> file;
  std::vector<std::string> overrides;
  std::string option;
  for (const std::string argument : arguments) {
    if (argument == "--help" || argument == "-h") {
      std::cout << kUsage;
      return 0;
    }
    if (argument == "--print-config" || argument == "--prepare-only") {
      option = argument;
    } else if (argument.starts_with('-')) {
      throw std::runtime_error("unknown option '" + argument + "'; see --help");
    } else if (!file) {
      file = argument;
    } else {
      overrides.push_back(argument);
    }
  }
  if (!file) {
    std::cerr << kUsage;
    return 2;
  }
  return carry_out(option, *file, overrides);
}

}  // namespace

int main(int count, char** arguments) {
  try {
    return run(std::span(arguments, count).subspan(1));
  } catch (const c10::Error& error) {
    std::cerr << "heddle-finetune: " << error.what_without_backtrace() << '\n';
  } catch (const std::exception& error) {
    std::cerr << "heddle-finetune: " << error.what() << '\n';
  }
  return 1;
}
