#include <heddle/tests/support/ranks.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <future>
#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

namespace heddle::testing {
namespace {

pid_t spawn(std::vector<std::string> arguments) {
  std::vector<char*> pointers(arguments.size() + 1);
  std::ranges::transform(arguments, pointers.begin(), [](std::string& argument) { return argument.data(); });
  pid_t process = 0;
  EXPECT_EQ(posix_spawnp(&process, pointers[0], nullptr, nullptr, pointers.data(), environ), 0);
  return process;
}

void run_copies(int size) {
  const ::testing::TestInfo& test = *::testing::UnitTest::GetInstance()->current_test_info();
  const c10d::TCPStore store("127.0.0.1", {.port = 0, .isServer = true, .waitWorkers = false});
  std::vector<pid_t> processes(size);
  for (int rank = 0; rank < size; ++rank) {
    // NCCL lets ranks share a GPU if it takes them for different hosts.
    processes[rank] = spawn({"env", "-u", "GTEST_TOTAL_SHARDS", "-u", "GTEST_SHARD_INDEX", c10::str("RANK=", rank),
                             c10::str("WORLD_SIZE=", size), "LOCAL_RANK=0", "MASTER_ADDR=127.0.0.1",
                             c10::str("MASTER_PORT=", store.getPort()), "TORCHELASTIC_USE_AGENT_STORE=True",
                             c10::str("NCCL_HOSTID=", rank), "NCCL_SOCKET_IFNAME=lo", "NCCL_IB_DISABLE=1",
                             std::filesystem::read_symlink("/proc/self/exe"), "--gtest_brief=1",
                             c10::str("--gtest_filter=", test.test_suite_name(), ".", test.name())});
  }
  for (const pid_t process : processes) {
    int status = -1;
    waitpid(process, &status, 0);
    EXPECT_EQ(status, 0);
  }
}

}  // namespace

void on_ranks(const Target& target, int size, const std::function<void(const Ranks&)>& body) {
  if (target.device == torch::kCUDA) {
    return std::getenv("NCCL_HOSTID") != nullptr ? body(Ranks::from_environment(torch::kCUDA)) : run_copies(size);
  }
  const auto store = c10::make_intrusive<c10d::HashStore>();
  store->setTimeout(std::chrono::minutes(1));
  std::vector<std::future<void>> threads(size);
  for (int rank = 0; rank < size; ++rank) {
    threads[rank] = std::async(std::launch::async, [&, rank] { body(Ranks(store, rank, size, torch::kCPU)); });
  }
  for (auto& thread : threads) thread.get();
}

}  // namespace heddle::testing
