#include <heddle/backends/attention/aten/chunked.h>
#include <heddle/backends/runtime/kernels.h>
#include <heddle/tests/support/attention_case.h>

namespace heddle::testing {
namespace {

Explanation explained(const Tensor& input, const AttentionOptions& options = {}) {
  return explain(input, input, input, {}, options);
}

TEST(Selection, AutoSaysWhyItPassedOverFlash) {
  EXPECT_EQ(c10::str(explained(torch::zeros({1, 1, 4, 8}))),
            "tiled; not flash, since it needs CUDA tensors, and these are on cpu");
  EXPECT_EQ(explained(torch::zeros({1, 1, 4, 8}, torch::kDouble)).backend, "chunked");
}

TEST(Selection, AListTakesTheFirstThatCan) {
  const Explanation explanation =
      explained(torch::zeros({1, 1, 4, 8}), AttentionOptions().softcap(2).backend("flash, sdpa,reference,chunked"));
  EXPECT_EQ(explanation.backend, "reference");
  ASSERT_EQ(explanation.passed_over.size(), 2);
  EXPECT_EQ(explanation.passed_over[1].second, "it has no soft cap");
}

TEST(Selection, ANamedBackendRefusesWithItsReason) {
  const Tensor x = torch::zeros({1, 1, 4, 8});
  EXPECT_FAILS("flash: it needs CUDA tensors", attention(x, x, x, {}, AttentionOptions().backend("flash")));
  EXPECT_FAILS("sdpa_cudnn: LibTorch's kernel does not take it",
               attention(x, x, x, {}, AttentionOptions().backend("sdpa_cudnn")));
  EXPECT_TRUE(at::globalContext().userEnabledMathSDP());
  EXPECT_EQ(explained(x, AttentionOptions().backend("flash")).backend, "");
}

TEST(Selection, AnUnknownNameIsAnErrorAnywhereInAList) {
  for (const char* names : {"flsh", "chunked,flsh", "", "chunked,"}) {
    EXPECT_FAILS("backend must be one of auto, flash",
                 explained(torch::zeros({4, 8}), AttentionOptions().backend(names)));
  }
}

TEST(Selection, AGpuWithoutKernelsIsToldHowToRebuild) {
  EXPECT_EQ(backends::lack_of_kernels(89, {80, 90}), "");
  EXPECT_EQ(backends::lack_of_kernels(80, {86, 90}),
            "this build has no kernels for compute capability 8.0; rebuild with HEDDLE_CUDA_ARCHS=80");
  EXPECT_TRUE(backends::lack_of_kernels(120, {100}).ends_with("HEDDLE_CUDA_ARCHS=120"));
  EXPECT_TRUE(backends::lack_of_kernels(75, {80}).starts_with("the kernels need compute capability 8.0"));
}

TEST(Selection, AJetsonBoardNeedsCodeOfItsOwn) {
  EXPECT_TRUE(backends::lack_of_kernels(87, {80, 86}).ends_with("HEDDLE_CUDA_ARCHS=87"));
  EXPECT_TRUE(backends::lack_of_kernels(89, {87}).ends_with("HEDDLE_CUDA_ARCHS=89"));
  EXPECT_TRUE(backends::lack_of_kernels(101, {100}).ends_with("HEDDLE_CUDA_ARCHS=101"));
  EXPECT_EQ(backends::lack_of_kernels(87, {87}) + backends::lack_of_kernels(110, {101}), "");
  EXPECT_EQ(backends::lack_of_kernels(103, {100}), "");
}

TEST(Selection, AMismatchOfToolkitsIsNamedWithItsRemedy) {
  EXPECT_EQ(backends::lack_of_kernels({.kernels = 12060, .torch = 12080, .driver = 12020}), "");
  EXPECT_EQ(backends::lack_of_kernels({.kernels = 12080, .torch = 12060, .driver = 13000}), "");
  EXPECT_EQ(backends::lack_of_kernels({.kernels = 13000, .torch = 12080, .driver = 12080}),
            "the kernels are built with CUDA 13.0, and this LibTorch with CUDA 12.8; rebuild against it, with a "
            "toolkit of CUDA 12");
  const std::string old_driver = backends::lack_of_kernels({.kernels = 13000, .torch = 13000, .driver = 12040});
  EXPECT_NE(old_driver.find("the driver runs up to CUDA 12.4; update the driver"), std::string::npos);
}

class SelectionCuda : public OnFlash {};

TEST_F(SelectionCuda, AutoTakesFlashWhereItCan) {
  EXPECT_EQ(explained(target_.randn({1, 1, 4, target_.widest_head()})).backend, "flash");
  EXPECT_EQ(explained(target_.randn({1, 1, 4, 256}).to(torch::kFloat)).backend, "flash");
  EXPECT_EQ(explained(target_.randn({1, 1, 4, 520})).backend, "chunked");
  EXPECT_EQ(explained(target_.randn({1, 1, 4, 64}).to(torch::kDouble)).backend, "chunked");
}

class Warnings : public c10::WarningHandler {
 public:
  void process(const c10::Warning& warning) override { messages.push_back(warning.msg()); }

  std::vector<std::string> messages;
};

TEST_F(SelectionCuda, AutoWarnsOnceThatItFallsToChunked) {
  Warnings warnings;
  const c10::WarningUtils::WarningHandlerGuard guard(&warnings);
  const auto run = [&](int64_t head_dim, const char* backend) {
    const Tensor x = target_.randn({1, 1, 4, head_dim});
    attention(x, x, x, {}, AttentionOptions().backend(backend));
  };
  run(64, "auto");
  run(777, "flash,chunked");
  EXPECT_TRUE(warnings.messages.empty());
  run(777, "auto");
  run(777, "auto");
  ASSERT_EQ(warnings.messages.size(), 1);
  EXPECT_NE(warnings.messages[0].find("head sizes up to 512, and this one is 777"), std::string::npos);
}

TEST_F(SelectionCuda, WideHeadsHaveAPathWithoutHopper) {
  const backends::WithoutHopper other_gpu;
  AttentionCase call({torch::kCUDA, torch::kBFloat16}, {.heads = 1, .queries = 400, .head_dim = 512});
  call.put_channels_first();
  EXPECT_EQ(explained(call.query).backend, "chunked");
  call.check();
}

TEST_F(SelectionCuda, Float32TakesOneProductUnderLibTorchsTf32Switch) {
  const AttentionCase call({torch::kCUDA, torch::kFloat, "flash"}, {.queries = 300, .head_dim = 128});
  const Evaluation exact = call.check();
  at::globalContext().setAllowTF32CuBLAS(true);
  const Evaluation rounded = call.run();
  at::globalContext().setAllowTF32CuBLAS(false);
  for (const auto& [a, b] :
       {std::pair{rounded.outputs[0], exact.outputs[0]}, {rounded.gradients[1], exact.gradients[1]}}) {
    const auto error = ((a - b).norm() / b.norm()).item<double>();
    EXPECT_TRUE(error > 1e-5 && error < 1e-3) << error;
  }
}

TEST_F(SelectionCuda, EachOfLibTorchsKernelsCanBePinned) {
  for (const auto& [backend, node] :
       {std::pair{"sdpa_cudnn", "Cudnn"}, {"sdpa_flash", "Flash"}, {"sdpa_efficient", "Efficient"}}) {
    AttentionCase call({torch::kCUDA, torch::kBFloat16, backend}, {.queries = 256});
    call.options.is_causal(true);
    call.check();
    EXPECT_NE(call.on(backend)(call.inputs())[0].grad_fn()->name().find(node), std::string::npos);
  }
}

class ChunkedRegions : public ::testing::Test {
 protected:
  // Counts the visits of each query, on a device that holds `capacity` scores.
  [[nodiscard]] Tensor visits(int64_t capacity) const {
    Tensor counts = torch::zeros({5, 2, 50}, torch::kLong);
    backends::chunked::for_each_region(call_, 1 << 30, [&](const backends::Region& region) {
      TORCH_CHECK_WITH(OutOfMemoryError,
                       region.batch.size() * 2 * region.queries.size() * region.keys.size() <= capacity,
                       "out of memory");
      region.query_rows(counts) += 1;
    });
    return counts;
  }

  AttentionCall call_{{torch::empty({5, 2, 50, 1}), torch::empty({5, 2, 30, 1})}};
};

TEST_F(ChunkedRegions, HalveUntilTheyFit) {
  for (const int64_t capacity : {100000, 7000, 1000, 60}) {
    EXPECT_TRUE((visits(capacity) == 1).all().item<bool>()) << capacity;
  }
  EXPECT_THROW((void)visits(59), c10::OutOfMemoryError);
}

TEST_F(ChunkedRegions, DoNotChangeWhenDeterministic) {
  const Deterministic deterministic;
  EXPECT_THROW((void)visits(1000), c10::OutOfMemoryError);
}

}  // namespace
}  // namespace heddle::testing
