#include <heddle/backends/chunked.h>
#include <heddle/tests/support/attention_case.h>

namespace heddle::testing {
namespace {

Explanation explained(const Tensor& input, const AttentionOptions& options = {}) {
  return explain(input, input, input, {}, options);
}

TEST(Selection, AutoSaysWhyItPassedOverFlash) {
  EXPECT_EQ(c10::str(explained(torch::zeros({1, 1, 4, 8}))),
            "chunked; not flash, since it needs CUDA tensors, and these are on cpu");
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

class SelectionCuda : public OnFlash {};

TEST_F(SelectionCuda, AutoTakesFlashWhereItCan) {
  EXPECT_EQ(explained(target_.randn({1, 1, 4, 512})).backend, "flash");
  EXPECT_EQ(explained(target_.randn({1, 1, 4, 520})).backend, "chunked");
  EXPECT_EQ(explained(target_.randn({1, 1, 4, 64}).to(torch::kDouble)).backend, "chunked");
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

  AttentionCall call_{.query = torch::empty({5, 2, 50, 1}), .key = torch::empty({5, 2, 30, 1})};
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
