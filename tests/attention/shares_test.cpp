#include <gtest/gtest.h>
#include <heddle/cuda/attention/sm80/few_keys/shares.h>

#include <cstdlib>
#include <random>
#include <vector>

namespace heddle::cuda::attention::sm80::few_keys {
namespace {

template <typename Check>
void for_random_shares(Check check) {
  for (unsigned seed = 0; seed < 300; ++seed) {
    std::mt19937 random(seed);
    const auto up_to = [&](unsigned most) { return static_cast<int>(1 + (random() % most)); };
    const int matrices = up_to(seed % 2 == 0 ? 10 : 900);
    const int steps = up_to(70);
    const int blocks = up_to(400);
    SCOPED_TRACE(seed);
    const Shares shares = Shares::of(matrices, steps, blocks, up_to(3));
    ASSERT_LE(shares.blocks, blocks);
    check(shares);
  }
}

TEST(Shares, CoverEachStepOnceAndEvenly) {
  for_random_shares([](const Shares& shares) {
    std::vector<std::vector<int>> visits(shares.matrices, std::vector<int>(shares.steps));
    for (int block = 0; block < shares.blocks; ++block) {
      ASSERT_GT(shares.count(block), 0);
      ASSERT_LE(std::abs(shares.count(block) - shares.count(0)), shares.cuts_matrices ? 1 : shares.steps);
      Shares::Position last = shares.position(block, 0);
      for (int number = 0; number < shares.count(block); ++number) {
        const Shares::Position position = shares.position(block, number);
        ASSERT_EQ(position.turn - last.turn, position.matrix == last.matrix ? 0 : 1);
        ++visits.at(position.matrix).at(position.step);
        last = position;
      }
    }
    EXPECT_EQ(visits, std::vector(shares.matrices, std::vector(shares.steps, 1)));
  });
}

TEST(Shares, StoreEachPartOfEachMatrixOnce) {
  for_random_shares([](const Shares& shares) {
    std::vector<int> stored(shares.matrices);
    for (int block = 0; block < shares.blocks; ++block) {
      for (int number = 0; number < shares.count(block); ++number) {
        const Shares::Position position = shares.position(block, number);
        if (number > 0 && position.step > 0) continue;
        const Range parts = shares.parts_of(block, position.matrix);
        ASSERT_EQ(parts.begin, stored[position.matrix]);
        ASSERT_FALSE(parts.empty());
        stored[position.matrix] = parts.end;
      }
    }
    EXPECT_EQ(stored, std::vector<int>(shares.matrices, shares.parts()));
  });
}

TEST(Shares, CutMatricesOnlyWhereThatFillsMoreBlocks) {
  EXPECT_TRUE(Shares::of(40, 100, 200, 2).cuts_matrices);
  EXPECT_FALSE(Shares::of(400, 100, 200, 2).cuts_matrices);
  for (int matrices = 1; matrices < 1000; ++matrices) EXPECT_FALSE(Shares::of(matrices, 1, 200, 1).cuts_matrices);
}

}  // namespace
}  // namespace heddle::cuda::attention::sm80::few_keys
