// Tests that end in each way that scripts/test-gpu must tell apart. None of them uses a GPU.

#include <gtest/gtest.h>

#include <chrono>
#include <cstdlib>
#include <filesystem>
#include <thread>

namespace {

using namespace std::chrono_literals;

/// Returns whether this call made the folder, which stands for something that only one process can have.
bool claim(const char* name) { return std::filesystem::create_directory(::testing::TempDir() + name); }

class Good : public ::testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(Cuda, Good, ::testing::Range(0, 100));
TEST_P(Good, RunsOnce) { EXPECT_TRUE(claim(("ran " + std::to_string(GetParam())).c_str())); }

class Huge : public ::testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(Cuda, Huge, ::testing::Range(0, 40));
TEST_P(Huge, HasTheMemoryToItself) {
  ASSERT_TRUE(claim("memory"));
  std::this_thread::sleep_for(5ms);
  std::filesystem::remove(::testing::TempDir() + "memory");
}

TEST(Good, NeedsNoGpu) { FAIL(); }
TEST(GoodCuda, DoesNotApply) { GTEST_SKIP() << "does not apply: LibTorch draws its own mask"; }
TEST(GoodCuda, IsCrowdedOutAtFirst) { EXPECT_FALSE(claim("crowded")) << "CUDA out of memory"; }

TEST(HopperCuda, Skips) { GTEST_SKIP() << "no Hopper GPU"; }

bool has_faulted = false;

TEST(BadCuda, Skips) { GTEST_SKIP() << "no kernels for this GPU"; }
TEST(BadCuda, Fails) { EXPECT_EQ(1 + 1, 3); }
TEST(BadCuda, Crashes) { std::abort(); }
TEST(BadCuda, Faults) {
  has_faulted = true;
  FAIL() << "CUDA error: an illegal memory access was encountered";
}
TEST(BadCuda, IsInnocent) { EXPECT_FALSE(has_faulted); }
TEST(BadCuda, NeverHasMemory) { FAIL() << "CUDA out of memory"; }

TEST(ForgottenCuda, DISABLED_Test) {}
TEST(StuckCuda, Hangs) { std::this_thread::sleep_for(1h); }
TEST(LateCuda, CrashesTheProcessAtItsEnd) { ASSERT_EQ(std::atexit(std::abort), 0); }

}  // namespace
