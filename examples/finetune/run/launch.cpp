#include <heddle/examples/finetune/run/launch.h>
#include <unistd.h>

#include <charconv>
#include <filesystem>
#include <system_error>

namespace heddle::finetune {

int parse_rank_count(const std::string& text) {
  int count = 0;
  const char* const end = text.data() + text.size();
  if (std::from_chars(text.data(), end, count).ptr != end || count < 1) {
    throw std::runtime_error("--gpus takes a number from 1 on, but got '" + text + "'");
  }
  return count;
}

void launch_ranks(int count, const std::vector<std::string>& arguments) {
  std::vector<std::string> command{"python3", "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"};
  command.push_back("--nproc-per-node=" + std::to_string(count));
  command.emplace_back("--no-python");
  command.push_back(std::filesystem::canonical("/proc/self/exe").string());
  command.insert(command.end(), arguments.begin(), arguments.end());
  std::vector<char*> words(command.size() + 1);
  for (size_t i = 0; i < command.size(); ++i) words[i] = command[i].data();
  execvp(words[0], words.data());
  throw std::system_error(errno, std::generic_category(), "--gpus needs python3 with torch, which cannot be started");
}

}  // namespace heddle::finetune
