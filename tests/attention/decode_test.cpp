// Few queries against a long cache, which a GPU gives to the decoding kernels.

#include <heddle/tests/support/attention_case.h>

namespace heddle::testing {
namespace {

class DecodeCuda : public OnTarget {
 protected:
  static Tensor lengths(const std::vector<int64_t>& values) { return torch::tensor(values).to(torch::kCUDA); }
};

INSTANTIATE_TEST_SUITE_P(Every, DecodeCuda,
                         ::testing::Values(Target{torch::kCUDA, torch::kBFloat16, "flash"},
                                           Target{torch::kCUDA, torch::kHalf, "flash_sm80"}),
                         target_name);

TEST_P(DecodeCuda, TakesAnyGroupQueriesAndHeadSize) {
  for (const Shape shape : {Shape{1, 8, 1, 5000, 128, 2},
                            {3, 4, 1, 1025, 64},
                            {2, 16, 1, 3000, 256, 1},
                            {2, 16, 8, 2100, 128, 2},
                            {1, 7, 16, 900, 64, 1},
                            {2, 6, 7, 1500, 192, 2, 128},
                            {2, 2, 60, 1100, 40},
                            {70, 8, 1, 200, 128, 4}}) {
    AttentionCase call(GetParam(), shape);
    SCOPED_TRACE(c10::str(call.query.sizes(), " on ", call.value.sizes()));
    call.check();
    call.options.is_causal(true).bottom_right(true);
    call.check();
  }
}

TEST_P(DecodeCuda, TakesLengthsWindowsSinksAndTheSoftCap) {
  for (const int64_t queries : {1, 5}) {
    AttentionCase call(GetParam(), {5, 8, queries, 4000, 128, 2});
    call.with_lse = true;
    call.options.is_causal(true).bottom_right(true).key_lengths(lengths({4000, 0, 2, 65, 2049}));
    call.check();
    call.options.window_left(700).softcap(5).sinks(GetParam().randn({8}).requires_grad_());
    call.check();
  }
}

TEST_P(DecodeCuda, MergesSplitsWhoseScoresAreHuge) {
  for (const double offset : {-3e4, 3e4}) {
    AttentionCase call(GetParam(), {1, 4, 2, 2000, 56, 2});
    call.logit_offset = offset;
    call.check();
  }
}

TEST_P(DecodeCuda, RepeatsBitForBit) {
  const torch::NoGradGuard no_grad;
  const AttentionCase call(GetParam(), {4, 32, 4, 9000, 128, 4});
  const Tensor first = call.on(GetParam().backend)(call.inputs())[0];
  for (int repeat = 0; repeat < 200; ++repeat) ASSERT_TRUE(call.on(GetParam().backend)(call.inputs())[0].equal(first));
}

}  // namespace
}  // namespace heddle::testing
