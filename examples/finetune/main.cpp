#include <c10/util/Exception.h>
#include <heddle/examples/finetune/run.h>

#include <iostream>
#include <nlohmann/json.hpp>
#include <span>

namespace {

constexpr const char* kUsage = R"(usage: heddle-finetune CONFIG [key.path=value ...] [--print-config]

Trains the model that the YAML file CONFIG describes. Each key.path=value replaces one of its values.
--print-config prints the config with every default filled in, and stops.
)";

// For scripts/prepare.py, which then needs no YAML library. Every scalar is a string.
nlohmann::json as_json(const heddle::yaml::Node& node) {
  using Kind = heddle::yaml::Node::Kind;
  if (node.kind() == Kind::kScalar) return node.as_string();
  nlohmann::json json;
  for (const heddle::yaml::Node& child : node.children()) {
    (node.kind() == Kind::kMap ? json[child.key()] : json.emplace_back()) = as_json(child);
  }
  return json;
}

int run(std::span<char*> arguments) {
  std::optional<std::filesystem::path> file;
  std::vector<std::string> overrides;
  std::string print;
  for (const std::string argument : arguments) {
    if (argument == "--help" || argument == "-h") {
      std::cout << kUsage;
      return 0;
    }
    if (argument == "--print-config" || argument == "--print-config=json") {
      print = argument;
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

  heddle::yaml::Node document = heddle::yaml::load(*file);
  if (document.kind() == heddle::yaml::Node::Kind::kNull) throw std::runtime_error(file->string() + " is empty");
  for (const std::string& assignment : overrides) document.apply_override(assignment);
  heddle::finetune::RunConfig config(document);
  if (print.empty()) return heddle::finetune::train(config, file->stem().string());
  std::cout << (print.ends_with("json") ? as_json(config.resolved()).dump() : config.resolved().dump());
  return 0;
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
