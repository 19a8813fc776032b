#pragma once

#include <c10/util/Exception.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <filesystem>
#include <string>

namespace heddle::predict {

/// A folder that goes when this object does, or when the process ends in any other way, such as by Ctrl-C or for lack
/// of memory. A child process waits for the end of a pipe that this process holds open, and then removes the folder.
class TemporaryFolder {
 public:
  TemporaryFolder() {
    std::array<int, 2> ends{};
    TORCH_CHECK(pipe(ends.data()) == 0 && mkdtemp(path_.data()) != nullptr, "cannot make a temporary folder ", path_);
    remover_ = fork();
    if (remover_ == 0) {
      setsid();  // Signals to the terminal's processes must not reach the child.
      close(ends[1]);
      char byte = 0;
      std::ignore = read(ends[0], &byte, 1);
      remove();
      _exit(0);
    }
    close(ends[0]);
    pipe_ = ends[1];
  }
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder() {
    remove();
    close(pipe_);
    if (remover_ > 0) waitpid(remover_, nullptr, 0);
  }

  [[nodiscard]] const std::string& path() const { return path_; }

 private:
  void remove() const {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  std::string path_ = std::filesystem::temp_directory_path() / "heddle-predict-XXXXXX";
  pid_t remover_ = -1;
  int pipe_ = -1;
};

}  // namespace heddle::predict
