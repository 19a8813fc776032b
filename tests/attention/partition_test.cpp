#include <gtest/gtest.h>
#include <heddle/cuda/attention/sm80/few_keys/partition.h>

#include <cstdlib>
#include <random>
#include <vector>

namespace heddle::cuda::attention::sm80::few_keys {
namespace {

template <typename Check>
void for_random_partitions(Check check) {
  for (unsigned seed = 0; seed < 300; ++seed) {
    std::mt19937 random(seed);
    const auto up_to = [&](unsigned most) { return static_cast<int>(1 + (random() % most)); };
    const int batch_heads = up_to(seed % 2 == 0 ? 10 : 900);
    const int steps = up_to(70);
    const int blocks = up_to(400);
    SCOPED_TRACE(seed);
    const Partition partition = Partition::of(batch_heads, steps, blocks, up_to(3));
    ASSERT_LE(partition.blocks, blocks);
    check(partition);
  }
}

TEST(Partition, CoversEachStepOnceAndEvenly) {
  for_random_partitions([](const Partition& partition) {
    std::vector<std::vector<int>> visits(partition.batch_heads, std::vector<int>(partition.steps));
    for (int block = 0; block < partition.blocks; ++block) {
      ASSERT_GT(partition.count(block), 0);
      ASSERT_LE(std::abs(partition.count(block) - partition.count(0)), partition.splits_heads ? 1 : partition.steps);
      Partition::Position last = partition.position(block, 0);
      for (int number = 0; number < partition.count(block); ++number) {
        const Partition::Position position = partition.position(block, number);
        ASSERT_EQ(position.head_ordinal - last.head_ordinal, position.batch_head == last.batch_head ? 0 : 1);
        ++visits.at(position.batch_head).at(position.step);
        last = position;
      }
    }
    EXPECT_EQ(visits, std::vector(partition.batch_heads, std::vector(partition.steps, 1)));
  });
}

TEST(Partition, StoresEachPartOfEachHeadOnce) {
  for_random_partitions([](const Partition& partition) {
    std::vector<int> stored(partition.batch_heads);
    for (int block = 0; block < partition.blocks; ++block) {
      for (int number = 0; number < partition.count(block); ++number) {
        const Partition::Position position = partition.position(block, number);
        if (number > 0 && position.step > 0) continue;
        const Range parts = partition.parts_of(block, position.batch_head);
        ASSERT_EQ(parts.begin, stored[position.batch_head]);
        ASSERT_FALSE(parts.empty());
        stored[position.batch_head] = parts.end;
      }
    }
    EXPECT_EQ(stored, std::vector<int>(partition.batch_heads, partition.parts()));
  });
}

TEST(Partition, SplitsHeadsOnlyWhereThatFillsMoreBlocks) {
  EXPECT_TRUE(Partition::of(40, 100, 200, 2).splits_heads);
  EXPECT_FALSE(Partition::of(400, 100, 200, 2).splits_heads);
  for (int batch_heads = 1; batch_heads < 1000; ++batch_heads)
    EXPECT_FALSE(Partition::of(batch_heads, 1, 200, 1).splits_heads);
}

}  // namespace
}  // namespace heddle::cuda::attention::sm80::few_keys
