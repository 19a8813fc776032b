#pragma once

// How the programs read their arguments and report their errors.

#include <c10/util/Exception.h>
#include <heddle/core/yaml.h>
#include <heddle/examples/support/printable.h>

#include <CLI/CLI.hpp>
#include <functional>
#include <iostream>
#include <string>

namespace heddle::programs {

/// Parses the arguments into the options of `app`, and returns the exit status of `run`. A missing or misshapen
/// argument prints `usage` and gives status 2. An unknown option throws.
inline int run_program(CLI::App& app, const char* usage, int count, char** arguments, const std::function<int()>& run) {
  bool is_complete = true;
  try {
    app.allow_extras()->parse(count, arguments);
  } catch (const CLI::CallForHelp&) {
    std::cout << usage;
    return 0;
  } catch (const CLI::ParseError&) {
    is_complete = false;
  }
  if (app.remaining_size() > 0)
    throw std::runtime_error("unknown option '" + app.remaining().front() + "'; see --help");
  if (is_complete) return run();
  std::cerr << usage;
  return 2;
}

/// Applies a `key.path=value`. One without a value most often comes from a shell variable that is not set.
inline void apply_argument(yaml::Node& document, const std::string& assignment) {
  if (assignment.ends_with('=') && assignment.find('=') == assignment.size() - 1) {
    throw yaml::Error("argument '" + assignment + "': the value is empty; to set none, write " + assignment + "null");
  }
  document.apply_override(assignment);
}

/// Prints an error without LibTorch's backtrace, and returns the exit status for it.
inline int report(const char* program, const std::exception& error) {
  const auto* const from_torch = dynamic_cast<const c10::Error*>(&error);
  const char* const cause = from_torch != nullptr ? from_torch->what_without_backtrace() : error.what();
  std::cerr << program << ": " << printable(cause, "\n") << '\n';
  return 1;
}

}  // namespace heddle::programs
