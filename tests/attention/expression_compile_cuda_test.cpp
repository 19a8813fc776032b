// NVRTC needs no GPU. These tests compile the kernels that the launchers ask for, with generated code in them.

#include <heddle/backends/attention/flash/expression_kernels.h>
#include <heddle/cuda/attention/hopper/kernels.h>
#include <heddle/cuda/attention/sm80/kernels.h>
#include <heddle/tests/support/random_expressions.h>
#include <heddle/tests/support/targets.h>

#include <set>

namespace heddle::testing {
namespace {

namespace kernels = cuda::attention;
namespace nvrtc = backends::nvrtc;

/// A launcher asks for its kernel first, and this ends it there, before it needs a GPU.
struct Interception : kernels::CompiledKernels {
  struct Asked : std::exception, kernels::KernelName {
    explicit Asked(const KernelName& name) : KernelName(name) {}
  };

  void* find(const kernels::KernelName& name) override { throw Asked(name); }
};

using Launcher = std::function<void(const kernels::BackwardParams&, cudaStream_t)>;

nvrtc::Request request_of(const Launcher& launcher, int capability, const std::string& score, const std::string& keep,
                          int head_dim = 64, bool has_aligned_strips = false) {
  using enum expression::Type;
  const expression::Source source{
      score,
      keep,
      {{"table", kReal, 2}, {"rows", kReal, 2}, {"gain", kReal, 0}, {"counts", kInteger, 1}, {"flags", kBool, 1}}};
  Interception interception;
  kernels::BackwardParams params;
  params.scores.expressions = {.kernels = &interception, .has_score = !score.empty()};
  params.query.columns = head_dim;
  try {
    launcher(params, nullptr);
  } catch (const Interception::Asked& name) {
    return backends::flash::ExpressionKernels(
               {.source = source.to_string(), .has_aligned_strips = has_aligned_strips, .sums_tables = true},
               capability)
        .request_for(name);
  }
  throw std::logic_error("the launcher asked for no kernel");
}

/// Returns a launcher that sees a block layout.
Launcher under_a_layout(Launcher launcher) {
  return [launcher = std::move(launcher)](kernels::BackwardParams params, cudaStream_t stream) {
    params.layout.blocks.data = &params;
    launcher(params, stream);
  };
}

class GeneratedKernels : public ::testing::Test {
 protected:
  void SetUp() override {
    if (!nvrtc::lack().empty()) GTEST_SKIP() << nvrtc::lack();
  }

  static void expect_each_to_compile(const std::vector<Launcher>& launchers, int capability) {
    unsigned seed = capability;
    for (const Launcher& launcher : launchers) {
      RandomExpressions random(seed++);
      const std::string score = random.real(2) + " + rows[b, s > 0]";
      const nvrtc::Binary binary = nvrtc::compile(request_of(launcher, capability, score, random.condition(2)));
      EXPECT_TRUE(binary.cubin.starts_with("\177ELF") && binary.cubin.find(binary.symbol) != std::string::npos)
          << score;
    }
  }
};

TEST_F(GeneratedKernels, CompileForAmpere) {
  namespace sm80 = kernels::sm80;
  expect_each_to_compile(
      {kernels::summarize_keep, sm80::forward, sm80::main_backward, sm80::query_gradient, sm80::bias_gradient}, 80);
}

TEST_F(GeneratedKernels, CompileForAmpereUnderALayout) {
  expect_each_to_compile({under_a_layout(kernels::sm80::forward), under_a_layout(kernels::sm80::main_backward)}, 80);
}

#ifdef HEDDLE_WITH_HOPPER
TEST_F(GeneratedKernels, SumALayoutsGateOnceForEachStripWithoutSpills) {
  for (const Launcher& launcher : {Launcher(kernels::forward), Launcher(kernels::main_backward)}) {
    const nvrtc::Request request = request_of(under_a_layout(launcher), 90, "s + table[i // 64, j // 64]", "", 128,
                                              /*has_aligned_strips=*/true);
    EXPECT_NE(request.replacement.find("kHasBlockGates = 1"), std::string::npos);
    const std::string log = nvrtc::compile(request).log;
    EXPECT_NE(log.find(" 0 bytes spill stores"), std::string::npos) << log;
    EXPECT_EQ(log.find("wgmma"), std::string::npos) << log;
  }
}

TEST_F(GeneratedKernels, CompileForHopper) {
  expect_each_to_compile({kernels::forward, kernels::main_backward, kernels::query_gradient, kernels::bias_gradient},
                         90);
}

TEST_F(GeneratedKernels, CompileForHopperAtWideHeadsWithATableInTheSlope) {
  for (const int head_dim : {128, 256}) {
    const nvrtc::Request request = request_of(kernels::main_backward, 90, "s * rows[b, i]", "", head_dim);
    EXPECT_TRUE(nvrtc::compile(request).cubin.starts_with("\177ELF")) << head_dim;
  }
}

TEST_F(GeneratedKernels, NeitherSpillNorSerializeUnderALearnedRelativeTable) {
  for (const Launcher& launcher : {Launcher(kernels::forward), Launcher(kernels::main_backward)}) {
    const std::string log =
        nvrtc::compile(request_of(launcher, 90, "s + table[h, clamp(j - i, -128, 128) + 128]", "")).log;
    EXPECT_NE(log.find(" 0 bytes spill stores"), std::string::npos) << log;
    EXPECT_EQ(log.find("wgmma"), std::string::npos) << log;
  }
}
#endif

TEST_F(GeneratedKernels, HaveAFingerprintOfTheirTreeVariantAndArchitecture) {
  const auto of = [](const char* score, int capability = 80, int head_dim = 64) {
    return nvrtc::fingerprint(request_of(kernels::sm80::forward, capability, score, "", head_dim));
  };
  EXPECT_EQ(of("s+gain"), of("(s + gain)"));
  EXPECT_EQ(std::set({of("s + gain"), of("s * gain"), of("s + gain", 86), of("s + gain", 80, 128)}).size(), 4);
}

TEST_F(GeneratedKernels, FailWithTheCompilersLog) {
  EXPECT_FAILS("\"missing\" is undefined",
               nvrtc::compile({.code = "__global__ void run() { missing(); }", .kernel = "run", .capability = 80}));
}

}  // namespace
}  // namespace heddle::testing
