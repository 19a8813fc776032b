#include <heddle/examples/finetune/run/preparation.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <fstream>
#include <nlohmann/json.hpp>
#include <system_error>

namespace heddle::finetune {
namespace {

// The script then needs no YAML library. Every scalar is a string.
nlohmann::json as_json(const yaml::Node& node) {
  using Kind = yaml::Node::Kind;
  if (node.kind() == Kind::kScalar) return node.as_string();
  nlohmann::json json;
  for (const yaml::Node& child : node.children()) {
    (node.kind() == Kind::kMap ? json[child.key()] : json.emplace_back()) = as_json(child);
  }
  return json;
}

std::filesystem::path find_script() {
  const std::string script_path = "python/heddle/data/prepare.py";
  const std::filesystem::path own_folder = std::filesystem::canonical("/proc/self/exe").parent_path();
  for (const char* data : {"share/heddle", HEDDLE_INSTALLED_DATA}) {  // in a build folder, and once installed
    if (auto script = own_folder / data / script_path; std::filesystem::exists(script)) return script;
  }
  throw std::runtime_error("there is no " HEDDLE_INSTALLED_DATA "/" + script_path + " from " + own_folder.string() +
                           ", so this run needs data.prepared");
}

/// Stands in for a pipe, and needs no reader at the other end.
struct MemoryFile {
  MemoryFile() = default;
  MemoryFile(const MemoryFile&) = delete;
  MemoryFile& operator=(const MemoryFile&) = delete;
  ~MemoryFile() { close(descriptor); }

  int descriptor = memfd_create("heddle", MFD_CLOEXEC);
  std::string path = "/proc/self/fd/" + std::to_string(descriptor);
};

}  // namespace

Preparation prepare(const yaml::Node& resolved) {
  std::string python = "python3";
  std::string script = find_script();
  const MemoryFile input;
  const MemoryFile output;
  std::ofstream(input.path) << as_json(resolved);

  posix_spawn_file_actions_t streams;
  posix_spawn_file_actions_init(&streams);
  posix_spawn_file_actions_adddup2(&streams, input.descriptor, STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&streams, output.descriptor, STDOUT_FILENO);
  const std::array<char*, 3> arguments{python.data(), script.data(), nullptr};
  pid_t child = 0;
  const int error = posix_spawnp(&child, python.c_str(), &streams, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&streams);
  if (error != 0) throw std::system_error(error, std::generic_category(), "cannot start python3 to prepare the data");

  int ending = 0;
  waitpid(child, &ending, 0);
  if (WIFSIGNALED(ending)) {
    throw std::runtime_error("preparing the data was ended by signal " + std::to_string(WTERMSIG(ending)));
  }
  Preparation done{.status = WEXITSTATUS(ending)};
  std::ifstream printed(output.path);
  std::getline(printed, done.folder);
  return done;
}

}  // namespace heddle::finetune
