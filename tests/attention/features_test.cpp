// A backend is refused what it has not declared, and the manual's table says so. It reads the manual from the checkout.

#include <heddle/backends/attention/backend.h>
#include <heddle/backends/gemm/gemm.h>
#include <heddle/tests/support/attention_case.h>

#include <regex>

namespace heddle::testing {
namespace {

AttentionCall plain_call() {
  const Tensor input = torch::zeros({1, 2, 4, 8}, torch::kHalf);
  return {{input, input, input}};
}

std::string lacked_by(const backends::Backend& backend) {
  std::vector<std::string> names;
  for (const FeatureUse& use : feature_uses(plain_call())) {
    if (!backend.features.contains(use.feature)) names.emplace_back(use.name);
  }
  return names.empty() ? "nothing" : c10::Join(", ", names);
}

TEST(Features, APlainCallUsesNoneAndEachHasOneRow) {
  EXPECT_TRUE(features_of(plain_call()).empty());
  const auto uses = feature_uses(plain_call());
  for (size_t i = 0; i < uses.size(); ++i) EXPECT_EQ(static_cast<size_t>(uses[i].feature), i) << uses[i].name;
}

TEST(Features, ThatAreNotDeclaredAreRefusedByName) {
  AttentionCall call = plain_call();
  call.softcap = 1;
  call.dropout_p = 0.5;
  EXPECT_EQ(backends::refuse_features(call, {Feature::kDropout}), "it has no soft cap");
  EXPECT_EQ(backends::refuse_features(call, {Feature::kSoftcap}), "it has no dropout");
  EXPECT_EQ(backends::refuse_features(call, {Feature::kSoftcap, Feature::kDropout}), std::nullopt);
}

TEST(Features, AreAllInTheLastBackendOfAuto) {
  EXPECT_EQ(lacked_by(backends::backend_named("chunked")), "nothing");
  EXPECT_EQ(lacked_by(backends::backend_named("reference")), "nothing");
}

TEST(Features, ThatEachBackendLacksAreInTheManual) {
  const std::string manual = read_file("docs/backends.md", 1U << 20U);
  for (const backends::Backend& backend : backends::all_backends()) {
    // The cells are the names, what it is, its memory, and the features that it lacks.
    const std::regex row(c10::str("\n\\|[^|\n]*`", backend.name, R"(`[^|]*\|[^|]*\|[^|]*\| ([^|]*) \|)"));
    std::smatch found;
    ASSERT_TRUE(std::regex_search(manual, found, row)) << backend.name;
    EXPECT_EQ(found.str(1), lacked_by(backend)) << backend.name;
  }
}

TEST(Gemm, SumsInFloat32OnlyWhereCublasCan) {
  using backends::gemm::sums_in_float32;
  EXPECT_TRUE(sums_in_float32(torch::kBFloat16, 80, /*allows_fp16_accumulation=*/true));
  EXPECT_FALSE(sums_in_float32(torch::kBFloat16, 75, /*allows_fp16_accumulation=*/false));
  EXPECT_TRUE(sums_in_float32(torch::kHalf, 75, /*allows_fp16_accumulation=*/false));
  EXPECT_FALSE(sums_in_float32(torch::kHalf, 90, /*allows_fp16_accumulation=*/true));
  EXPECT_FALSE(sums_in_float32(torch::kFloat, 90, /*allows_fp16_accumulation=*/false));
}

}  // namespace
}  // namespace heddle::testing
