#include <heddle/examples/finetune/run/folder.h>
#include <heddle/examples/finetune/run/preparation.h>
#include <heddle/examples/finetune/run/provenance.h>
#include <heddle/examples/finetune/run/resuming.h>
#include <heddle/examples/finetune/run/tuned_weights.h>
#include <heddle/examples/finetune/tasks/keys.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <fstream>
#include <nlohmann/json.hpp>
#include <system_error>

namespace heddle::finetune {
namespace {

std::filesystem::path find_script() {
  const std::string script_path = "python/heddle/data/prepare.py";
  const std::filesystem::path own_folder = std::filesystem::canonical("/proc/self/exe").parent_path();
  for (const char* data : {"share/heddle", HEDDLE_INSTALLED_DATA}) {  // The first is a build folder's.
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

// The script needs no YAML library, since it gets the resolved config as JSON, with every scalar a string.
nlohmann::json request_for(RunConfig& config) { return as_json(config.resolved(), /*all_text=*/true); }

}  // namespace

std::string run_preparation(const nlohmann::json& request) {
  constexpr int kNotStarted = 127;
  std::string python = "python3";
  std::string script = find_script();
  const std::array<char*, 3> arguments{python.data(), script.data(), nullptr};
  const MemoryFile input;
  const MemoryFile output;
  std::ofstream(input.path) << request.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);

  const pid_t parent = getpid();
  const pid_t child = fork();
  if (child < 0) throw std::system_error(errno, std::generic_category(), "cannot start python3 to prepare the data");
  if (child == 0) {
    // The script ends with this process, however that ends. posix_spawn cannot ask for that.
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    dup2(input.descriptor, STDIN_FILENO);
    dup2(output.descriptor, STDOUT_FILENO);
    if (getppid() == parent) execvp(python.c_str(), arguments.data());
    _exit(kNotStarted);
  }
  int ending = 0;
  waitpid(child, &ending, 0);
  if (WIFSIGNALED(ending)) {
    throw std::runtime_error("preparing the data was ended by signal " + std::to_string(WTERMSIG(ending)));
  }
  if (WEXITSTATUS(ending) == kNotStarted) {
    throw std::runtime_error("cannot start python3 to prepare the data; without it, a run needs data.prepared=FOLDER");
  }
  if (WEXITSTATUS(ending) != 0) throw PreparationFailed(WEXITSTATUS(ending));
  std::string folder;
  std::getline(std::ifstream(output.path), folder);
  return folder;
}

yaml::Node with_hub_config(yaml::Node document) {
  if (!text_at(document, "model.pretrained") || find_pretrained(document)) return document;
  // The other keys of the model wait for its family.
  yaml::Node model = document.find("model")->emptied();
  model.set("pretrained", *find_key(document, "model.pretrained"));
  yaml::Node bare = document;
  bare.set("model", model);
  RunConfig unfetched(bare);
  nlohmann::json request = request_for(unfetched);
  request["config_only"] = true;
  document.apply_override("data.prepared=" + run_preparation(request));
  return document;
}

std::string prepare(yaml::Node document, const std::string& name) {
  document.apply_override("data.prepared=null");
  // A model's config.json comes from the hub first, so that the registry can refuse it before the weights are fetched.
  document = with_hub_config(document);
  RunConfig config(document);
  nlohmann::json request = request_for(config);
  request["provenance"] = provenance_of(document);
  // Weights that were trained with a run's own tokenizer go on with that one, whatever has become of the text.
  std::optional<std::filesystem::path> checkpoint = RunFolder::checkpoint_to_resume(config.train, name);
  if (!checkpoint) checkpoint = config.train.initial_weights;
  if (checkpoint && text_at(config.resolved(), "data.tokenizer") == "bpe") {
    request["resumed_tokenizer"] = data_notes_of(*checkpoint).tokenizer.value_or("");
  }
  return run_preparation(request);
}

void require_tokenizer_of_base(const yaml::Node& document) {
  const std::string adapter = path_at(document, "train.initial_weights").value_or("");
  const std::optional<std::filesystem::path> base = find_pretrained(document);
  if (!base || !has_tokenizer_files(adapter) || !std::filesystem::exists(*base / "tokenizer.json")) return;
  run_preparation({{"compare_tokenizers", {{"adapter", adapter}, {"base", base->string()}}}});
}

bool lacks_weights(const yaml::Node& document) {
  const std::filesystem::path prepared = path_at(document, "data.prepared").value_or("");
  return std::filesystem::exists(prepared / "weights_wanted") && find_pretrained(document) == prepared / "model";
}

void fetch_weights(const yaml::Node& document) {
  run_preparation({{"weights_for", path_at(document, "data.prepared").value_or("")}});
}

}  // namespace heddle::finetune
