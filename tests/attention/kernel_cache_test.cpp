#include <heddle/backends/runtime/nvrtc.h>
#include <heddle/core/files.h>
#include <heddle/tests/support/files.h>

#include <array>
#include <atomic>
#include <thread>

namespace heddle::testing {
namespace {

class KernelCache : public ::testing::Test {
 protected:
  void SetUp() override {
    if (const char* earlier = std::getenv("XDG_CACHE_HOME")) earlier_ = earlier;
    setenv("XDG_CACHE_HOME", folder_.path().c_str(), 1);
  }
  void TearDown() override { setenv("XDG_CACHE_HOME", earlier_.c_str(), 1); }

  void expect_the_binary(const std::string& fingerprint = "abc") {
    const std::string cubin = std::string("\n\0\n", 3) + std::string(100000, 'x');
    const backends::nvrtc::Binary binary = backends::nvrtc::cached(fingerprint, [&] {
      ++compilations_;
      return backends::nvrtc::Binary{"symbol", cubin};
    });
    EXPECT_TRUE(binary.symbol == "symbol" && binary.cubin == cubin);
  }

  TemporaryFolder folder_;
  std::string earlier_;
  std::atomic<int> compilations_ = 0;
};

TEST_F(KernelCache, CompilesEachKernelOnce) {
  for (const char* fingerprint : {"abc", "abc", "def", "abc", "def"}) expect_the_binary(fingerprint);
  EXPECT_EQ(compilations_, 2);
}

TEST_F(KernelCache, MendsADamagedFile) {
  expect_the_binary();
  const std::filesystem::path file = folder_ / "heddle/kernels/abc";
  const std::string whole = read_file(file, 1 << 20);
  for (const std::string& damaged :
       {std::string(), std::string("\n"), whole.substr(0, 43), whole.substr(0, 5000), whole.substr(1), whole + "x"}) {
    write_file(file, damaged);
    expect_the_binary();
    EXPECT_TRUE(read_file(file, 1 << 20) == whole);
  }
}

TEST_F(KernelCache, OnlyCostsTimeWhereItCannotBeWritten) {
  write_file(folder_ / "heddle", "a file where the folder belongs");
  expect_the_binary();
  expect_the_binary();
  EXPECT_EQ(compilations_, 2);
}

TEST_F(KernelCache, ServesThreadsThatRace) {
  const auto ask_for_each = [&] {
    for (int n = 0; n < 20; ++n) expect_the_binary(std::to_string(n));
  };
  {
    const std::array racers{std::jthread(ask_for_each), std::jthread(ask_for_each), std::jthread(ask_for_each)};
  }
  compilations_ = 0;
  ask_for_each();
  EXPECT_EQ(compilations_, 0);
}

}  // namespace
}  // namespace heddle::testing
