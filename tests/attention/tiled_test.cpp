#include <heddle/tests/support/attention_case.h>

namespace heddle::testing {
namespace {

TEST(Tiled, SharesOneHeadAmongThreads) {
  const int threads = at::get_num_threads();
  at::set_num_threads(3);
  AttentionCase call({torch::kCPU, torch::kFloat, "tiled"}, {.batch = 1, .heads = 2, .queries = 500, .key_heads = 1});
  call.options.is_causal(true).dropout_p(0.2);
  expect_identical(call.check(), call.run());
  at::set_num_threads(threads);
}

TEST(Tiled, KeepsTheDigitsOfSumsOverManyTiles) {
  torch::manual_seed(0);
  for (const auto& [queries, keys] : {std::pair{32, 32768}, {32768, 32}}) {
    AttentionCase({torch::kCPU, torch::kFloat, "tiled"}, {.batch = 1, .queries = queries, .keys = keys}).check();
  }
}

}  // namespace
}  // namespace heddle::testing
