#include <gtest/gtest.h>
#include <heddle/cuda/attention/common/geometry.h>
#include <heddle/cuda/attention/common/regions.h>
#include <heddle/cuda/attention/common/schedule.h>
#include <heddle/cuda/attention/prepass/block_lists.h>

#include <algorithm>
#include <array>
#include <climits>
#include <random>
#include <set>

namespace heddle::cuda::attention {
namespace {

bool holds(Range range, int position) { return position >= range.begin && position < range.end; }

// Decides the band one score at a time, as a reference.
bool sees(const Geometry& geometry, int key_length, int query, int key) {
  const int center = query + (geometry.bottom_right ? key_length - geometry.max_queries : 0);
  return query < geometry.max_queries && key < key_length && key >= center - geometry.window_left &&
         key <= center + geometry.window_right;
}

void expect_ranges_match(const Geometry& geometry, Range queries, Range keys) {
  const Sequence sequence = geometry.sequence(0);
  bool all = true;
  bool any = false;
  for (int query = queries.begin; query < std::min(queries.end, geometry.max_queries); ++query) {
    for (int key = keys.begin; key < keys.end; ++key) {
      const bool seen = sees(geometry, sequence.key_length, query, key);
      all = all && seen;
      any = any || seen;
      ASSERT_EQ(holds(sequence.keys_seen_by({query, query + 1}), key), seen);
      ASSERT_EQ(holds(sequence.queries_seeing({key, key + 1}), query), seen);
      ASSERT_TRUE(!seen || (holds(sequence.keys_seen_by(queries), key) && holds(sequence.queries_seeing(keys), query)));
    }
  }
  ASSERT_EQ(sequence.sees_any(queries, keys), any);
  ASSERT_EQ(sequence.sees_all(queries, keys), all);
}

TEST(Geometry, RangesAgreeWithTheBandScoreByScore) {
  std::mt19937 random(1);
  const auto below = [&](int end) { return static_cast<int>(random() % end); };
  for (int trial = 0; trial < 3000 && !HasFailure(); ++trial) {
    const int length = below(40);
    const Geometry geometry{.sequences = 1,
                            .max_queries = 1 + below(40),
                            .max_keys = 40,
                            .key_lengths = &length,
                            .window_left = below(2) == 0 ? kUnbounded : below(20),
                            .window_right = below(2) == 0 ? kUnbounded : below(20),
                            .bottom_right = below(2) == 0};
    const int query = below(geometry.max_queries);
    const int key = below(40);
    expect_ranges_match(geometry, {query, query + 8}, {key, key + 4});
  }
}

TEST(Geometry, BadPackedLengthsStayInsideTheTensors) {
  const std::array starts{-5, 300, 100, INT_MAX, INT_MIN, 499};
  const Geometry geometry{.sequences = 5,
                          .max_queries = 256,
                          .max_keys = 256,
                          .query_rows = 500,
                          .key_rows = 400,
                          .query_starts = starts.data(),
                          .key_starts = starts.data()};
  for (int index = 0; index < geometry.sequences; ++index) {
    const Sequence sequence = geometry.sequence(index);
    EXPECT_GE(std::min({sequence.query_offset, sequence.query_length, sequence.key_offset, sequence.key_rows}), 0);
    EXPECT_LE(sequence.query_offset + sequence.query_length, 500);
    EXPECT_LE(sequence.key_offset + sequence.key_rows, 400);
    EXPECT_LE(sequence.padded_offset + (ceil_div(sequence.query_length, kQueryPadding) * kQueryPadding),
              geometry.padded_rows());
  }
}

TEST(Schedule, NumbersEveryTileOnce) {
  std::vector<Schedule> schedules;
  for (const int tiles : {1, 5, 43}) {
    schedules.push_back({37, tiles});
    schedules.push_back(Schedule::of_lists(37, tiles));
    for (const int64_t bytes : {0, 1 << 20, 5 << 20, 1 << 30}) {
      for (const int blocks : {4, 140, 1000}) schedules.push_back(Schedule::of_uneven(37, tiles, bytes, blocks));
    }
  }
  for (const Schedule& schedule : schedules) {
    std::set<std::pair<int, int>> items;
    for (int number = 0; number < schedule.size(); ++number) {
      items.emplace(schedule.item(number).batch_head, schedule.item(number).tile);
    }
    EXPECT_EQ(items.size(), 37 * schedule.tiles);
    EXPECT_EQ(*items.begin(), std::pair(0, 0));
    EXPECT_EQ(*items.rbegin(), std::pair(36, schedule.tiles - 1));
  }
}

TEST(Schedule, StartsEveryLongestListBeforeTheOthers) {
  const Schedule schedule = Schedule::of_lists(16, 32);
  for (int number = 0; number < 16; ++number) EXPECT_EQ(schedule.item(number).tile, 0);
  for (int number = 16; number < 16 + 31; ++number) EXPECT_EQ(schedule.item(number).batch_head, 0);
}

TEST(Schedule, EndsAFewLargeCausalHeadsEvenly) {
  constexpr int kBlocks = 132;
  constexpr int kTiles = 64;
  const Schedule schedule = Schedule::of_uneven(16, kTiles, /*streamed_bytes=*/32 << 20, kBlocks);
  std::vector<int> ends(kBlocks);
  for (int number = 0; number < schedule.size(); ++number) {
    *std::ranges::min_element(ends) += kTiles - schedule.item(number).tile;
  }
  EXPECT_LT(std::ranges::max(ends), 1.05 * std::ranges::min(ends));
}

TEST(Schedule, SplitsOnlyWorkThatLeavesSmsIdle) {
  EXPECT_EQ(choose_splits(4000, 32, 1, false, 132), 1);
  EXPECT_EQ(choose_splits(2, 1, 1, false, 132), 1);
  EXPECT_GT(choose_splits(8, 64, 1, false, 132), 8);
  // One causal work tile to an SM would leave half of the GPU idle, on average.
  EXPECT_EQ(choose_splits(128, 64, 7, false, 132), 1);
  EXPECT_EQ(choose_splits(128, 64, 7, true, 132), 3);
}

TEST(Schedule, SplitsOnlyLargeGroupsOfHeadsUnderFewWorkTiles) {
  EXPECT_TRUE(pays_to_split_heads(64, 4096, 24, 132));
  EXPECT_TRUE(pays_to_split_heads(480, 5000, 7, 132));
  EXPECT_FALSE(pays_to_split_heads(480, 8192, 2, 132));
  EXPECT_FALSE(pays_to_split_heads(480, 1024, 4, 132));
  EXPECT_FALSE(pays_to_split_heads(4000, 4096, 8, 132));
  // Even split by head, 16 key tiles would not fill the GPU, so `choose_splits` cuts the queries.
  EXPECT_FALSE(pays_to_split_heads(16, 2048, 8, 132));
}

// Returns a list with a letter for each run: A or B if one half sees it, and S if both do.
std::string letters_of(const RunOrder& order) {
  std::string letters(order.of_first + order.of_second + order.shared, '?');
  for (int n = 0; n < order.of_first; ++n) letters.at(order.place(1, n)) = 'A';
  for (int n = 0; n < order.of_second; ++n) letters.at(order.place(2, n)) = 'B';
  for (int n = 0; n < order.shared; ++n) letters.at(order.place(3, n)) = 'S';
  return letters;
}

TEST(RunOrder, LetsTheHalvesTakeWholeStepsInTurn) {
  EXPECT_EQ(letters_of({.of_first = 5, .of_second = 7, .shared = 3, .per_step = 2}), "AABBAABBASSSBBB");
  EXPECT_EQ(letters_of({.of_first = 9, .of_second = 4, .shared = 0, .per_step = 4}), "AAAABBBBAAAAA");
  EXPECT_EQ(letters_of({.of_first = 0, .of_second = 3, .shared = 2, .per_step = 2}), "SSBBB");
}

TEST(Regions, CoverEachScoreOnceWithinTheBudget) {
  constexpr int64_t kBudget = int64_t{24} * kRegionTile * kRegionTile;
  for (const int queries : {1, 128, 129, 700, 5000}) {
    for (const int keys : {1, 77, 640, 4100}) {
      for (const int group : {1, 3, 30}) {
        const Geometry geometry{
            .sequences = 5, .heads = 2 * group, .heads_per_key_head = group, .max_queries = queries, .max_keys = keys};
        const Regions regions = Regions::of(geometry, kBudget);
        EXPECT_LE(regions.scores(), kBudget);
        int64_t covered = 0;
        std::set<std::array<int, 3>> corners;
        regions.for_each(geometry, [&](const Region& region) {
          const Range heads = region.query_heads(geometry);
          EXPECT_LE(heads.size(), regions.batch_heads * regions.members);
          covered += int64_t{heads.size()} * region.queries.size() * region.keys.size();
          EXPECT_TRUE(corners.insert({heads.begin, region.queries.begin, region.keys.begin}).second);
          EXPECT_EQ((region.queries.begin % kRegionTile) + (region.keys.begin % kRegionTile), 0);
        });
        EXPECT_EQ(covered, int64_t{10} * group * queries * keys);
      }
    }
  }
}

}  // namespace
}  // namespace heddle::cuda::attention
