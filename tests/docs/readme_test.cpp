#include <heddle/tests/support/targets.h>

namespace heddle::testing {
namespace {

TEST(Readme, ItsCodeRuns) {
  torch::manual_seed(0);
  const Tensor query = torch::randn({2, 4, 200, 16}).requires_grad_();
  const Tensor key = torch::randn_like(query);
  const Tensor value = torch::randn_like(query);
  const Tensor attention_mask = torch::ones({2, 200}, torch::kLong).tril(150);
  const Tensor input = torch::randn({2, 200, 768});

#include <snippets/heddle.inc>

  EXPECT_EQ(output.sizes(), query.sizes());
  EXPECT_EQ(context.sizes(), input.sizes());
  EXPECT_TRUE(normed.allclose(torch::layer_norm(input, {768}), 1e-4, 1e-5));
  EXPECT_GT(query.grad().norm().item<double>(), 0);
}

}  // namespace
}  // namespace heddle::testing
