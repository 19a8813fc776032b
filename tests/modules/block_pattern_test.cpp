#include <heddle/tests/support/targets.h>

namespace heddle::testing {
namespace {

BlockPattern pattern_of(const std::string& text) { return options_from_yaml<BlockPattern>(yaml::parse(text)); }

// One head's rows as x and ., with spaces between.
std::string drawn(const std::string& text, int64_t rows, int64_t columns, int64_t head = 0) {
  const Tensor layout = pattern_of(text).layout(2, rows * 16, columns * 16, 16).expand({2, rows, columns})[head];
  std::string picture;
  for (const Tensor& row : layout.unbind()) {
    if (!picture.empty()) picture += ' ';
    for (const Tensor& block : row.unbind()) picture += block.item<bool>() ? 'x' : '.';
  }
  return picture;
}

const std::vector<std::string> kAnyLength{
    "type: dense",
    "type: sliding_window",
    "type: strided",
    "type: fixed, num_global_blocks: 2, num_different_global_patterns: 2, horizontal_global_attention: true",
    "type: variable, num_random_blocks: 2, global_block_indices: [1, 9], global_block_end_indices: [3, 12]",
    "type: bigbird, seed: 5",
    "type: longformer",
    "type: neighborhood, width: 24",
    "type: neighborhood, width: 40, radius: 1",
    "type: union, patterns: [{type: bigbird}, {type: fixed}]",
};

TEST(BlockPattern, DrawsWindowsAndStrides) {
  EXPECT_EQ(drawn("type: dense", 2, 3), "xxx xxx");
  EXPECT_EQ(drawn("type: sliding_window", 4, 5), "xx... xxx.. .xxx. ..xxx");
  const std::string strided = "{type: strided, num_sliding_window_blocks: 1, stride: 3, different_layout_per_head: on}";
  EXPECT_EQ(drawn(strided, 3, 6), "x..x.. .x..x. ..x..x");
  EXPECT_EQ(drawn(strided, 3, 6, 1), "xx..x. .xx..x x.xx..");
}

TEST(BlockPattern, DrawsFixed) {
  EXPECT_EQ(drawn("type: fixed", 6, 6), "xxxx.x xxxx.x xxxx.x xxxx.x ...xxx ...xxx");
  EXPECT_EQ(drawn("{type: fixed, num_local_blocks: 2, horizontal_global_attention: true}", 4, 4),
            "xx.x xxxx .xxx xxxx");
  const std::string turns =
      "{type: fixed, num_local_blocks: 3, num_different_global_patterns: 2, attention: unidirectional}";
  EXPECT_EQ(drawn(turns, 5, 5), "x.... xx... xxx.. ..xx. ..xxx");
  EXPECT_EQ(drawn(turns, 5, 5, 1), "x.... xx... xxx.. .x.x. .x.xx");
}

TEST(BlockPattern, DrawsGlobalBlocks) {
  EXPECT_EQ(drawn("{type: variable, local_window_blocks: [1, 2]}", 6, 6), "x..... xxx... xxx... x..xx. x..xx. x....x");
  EXPECT_EQ(drawn("{type: bigbird, num_random_blocks: 0}", 5, 5), "xxxxx xxx.. xxxx. x.xxx x..xx");
  EXPECT_EQ(drawn("{type: longformer, num_sliding_window_blocks: 1, global_block_indices: [1, 99], "
                  "global_block_end_indices: [3, 100]}",
                  5, 5),
            "xxx.. xxxxx xxxxx .xxx. .xx.x");
}

TEST(BlockPattern, TakesLiteralsAndUnions) {
  EXPECT_EQ(drawn("{type: literal, layout: [[1, 0, 1], [0, 0, 1]]}", 2, 3), "x.x ..x");
  EXPECT_EQ(drawn("{type: literal, layout: [[x, .], [., x]]}", 2, 1, 1), ". x");
  EXPECT_EQ(drawn("{type: union, patterns: [{type: literal, layout: [..x, ..., ...]}, {type: sliding_window, "
                  "attention: unidirectional}]}",
                  3, 3),
            "x.x xx. .xx");
}

TEST(BlockPattern, CoversANeighborhoodOrATokenMaskWithTheFewestBlocks) {
  const Tensor token = torch::arange(37 * 9);
  const auto is_near = [](const Tensor& place) { return (place - place.unsqueeze(1)).abs() <= 2; };
  const Tensor mask = is_near(token % 37) & is_near(token.floor_divide(37));
  const Tensor expected = torch::max_pool2d(mask.unsqueeze(0).to(torch::kFloat), 16, 16, 0, 1, /*ceil_mode=*/true) > 0;
  for (const patterns::Rule& rule : {patterns::Rule(patterns::Neighborhood{37, 2}), {patterns::TokenMask{mask}}}) {
    EXPECT_TRUE(BlockPattern{rule}.layout(3, 333, 333, 16).equal(expected));
  }
  EXPECT_TRUE(layout_from_mask(mask, 16).equal(expected[0]));
  EXPECT_TRUE(layout_from_mask(torch::where(mask, -1e4, -INFINITY), 16).equal(expected[0]));
}

TEST(BlockPattern, SeedsItsRandomBlocks) {
  BlockPattern pattern{patterns::Variable{{1}, {}, {}, false, /*num_random_blocks=*/3}};
  const auto layout = [&] { return pattern.layout(2, 3200, 3200, 16); };
  const Tensor shared = layout();
  EXPECT_EQ(shared.size(0), 1);
  EXPECT_TRUE(shared.equal(layout()));
  // Three, and the diagonal unless it is one of them.
  EXPECT_EQ(shared.sum(2).min().item<int64_t>(), 3);
  EXPECT_EQ(shared.sum(2).max().item<int64_t>(), 4);
  EXPECT_LT(shared.sum(1).max().item<int64_t>(), 14);
  pattern.seed = 1;
  EXPECT_FALSE(shared.equal(layout()));
  pattern.different_layout_per_head = true;
  EXPECT_FALSE(layout()[0].equal(layout()[1]));
}

TEST(BlockPattern, UnidirectionalRowsSeeNoFutureAndDoNotDependOnIt) {
  for (const std::string& keys : kAnyLength) {
    const BlockPattern pattern =
        pattern_of("{attention: unidirectional, different_layout_per_head: true, " + keys + "}");
    const Tensor longest = pattern.layout(3, 500, 500, 16);
    EXPECT_FALSE(longest.triu(1).any().item<bool>()) << keys;
    EXPECT_TRUE(longest.diagonal(0, 1, 2).all().item<bool>()) << keys;
    for (int64_t length = 0; length < 300; length += 7) {
      const int64_t blocks = (length + 15) / 16;
      const Tensor corner = longest.slice(1, 0, blocks).slice(2, 0, blocks);
      EXPECT_TRUE(pattern.layout(3, length, length, 16).equal(corner)) << keys << ", " << length;
    }
  }
}

TEST(BlockPattern, WritesBackWhatItReads) {
  std::vector<std::string> all = kAnyLength;
  all.emplace_back("type: literal, layout: [[...., .x.., ..x., xx.x], [x..., ...., ...., ...x]]");
  for (const std::string& keys : all) {
    const BlockPattern pattern = pattern_of("{" + keys + "}");
    const std::string text = to_yaml(pattern).dump();
    EXPECT_EQ(to_yaml(pattern_of(text)).dump(), text);
    EXPECT_TRUE(pattern_of(text).layout(2, 64, 64, 16).equal(pattern.layout(2, 64, 64, 16))) << text;
  }
}

TEST(BlockPattern, NamesWhatIsWrong) {
  EXPECT_FAILS("did you mean 'bigbird'", pattern_of("type: big_bird"));
  EXPECT_FAILS("type must name a pattern", pattern_of("seed: 1"));
  EXPECT_FAILS(":2: num_local_block: unknown key", pattern_of("type: fixed\nnum_local_block: 2"));
  EXPECT_FAILS("must not exceed num_local_blocks", pattern_of("{type: fixed, num_different_global_patterns: 5}"));
  EXPECT_FAILS("a larger entry for each", pattern_of("{type: longformer, global_block_end_indices: [1, 2]}"));
  EXPECT_FAILS("width must be in [1, 2^24]", pattern_of("type: neighborhood"));
  EXPECT_FAILS("but the first one's is [2]", pattern_of("{type: literal, layout: [xx, x]}"));
  EXPECT_FAILS("expected 0 or 1", pattern_of("{type: literal, layout: [[1, 2]]}"));
  EXPECT_FAILS("at least one pattern", pattern_of("type: union"));
  EXPECT_FAILS("stride: must be in [1, 2^24], but is 0",
               (void)BlockPattern{patterns::Strided{3, 0}}.layout(1, 9, 9, 16));
  EXPECT_FAILS("layout is [1, 2], but 40 queries and 40 keys",
               (void)pattern_of("{type: literal, layout: [xx]}").layout(1, 40, 40, 16));
}

}  // namespace
}  // namespace heddle::testing
