// Attention on feature maps, on every backend.

#include <heddle/tests/support/attention_case.h>

namespace heddle::testing {
namespace {

class Spatial : public OnTarget {
 protected:
  static AttentionCase make(Shape shape) {
    AttentionCase call(GetParam(), shape);
    call.put_channels_first();
    return call;
  }
  static Tensor leaf(at::IntArrayRef sizes) { return GetParam().randn(sizes).requires_grad_(); }

  /// Against the formula as image models write it.
  static void check(const Tensors& maps, int64_t heads, const Tensor& key_major_mask = {}) {
    const auto ours = [&](const Tensors& in) {
      const Tensor mask = key_major_mask.defined() ? key_major_mask.permute({0, 2, 3, 1}) : Tensor();
      return Tensors{spatial_attention(in[0], in[1], in[2], heads, mask,
                                       SpatialAttentionFuncOptions().backend(GetParam().backend))};
    };
    const auto formula = [&](const Tensors& in) {
      const auto split = [&](const Tensor& map) { return map.flatten(2).unflatten(1, {heads, -1}); };
      Tensor scores = torch::einsum("bhcq,bhck->bkhq", {split(in[0]), split(in[1])}) / std::sqrt(split(in[0]).size(2));
      if (key_major_mask.defined()) scores = scores + key_major_mask;
      return Tensors{torch::einsum("bkhq,bhck->bhcq", {scores.softmax(1), split(in[2])}).reshape_as(in[0])};
    };
    expect_accurate(ours, formula, maps);
    const Tensor output = ours(maps)[0];
    EXPECT_TRUE(output.is_contiguous(maps[0].suggest_memory_format())) << output.strides();
  }
};

INSTANTIATE_TEST_SUITE_P(Every, Spatial, ::testing::ValuesIn(every_backend()), target_name);

TEST_P(Spatial, TakesImagesAndVideosInEitherMemoryFormat) {
  using Sizes = std::vector<int64_t>;
  for (const auto& [sizes, heads] : {std::pair{Sizes{2, GetParam().widest_head(), 12, 14}, 1},
                                     {{1, GetParam().widest_head(), 15, 15}, 1},
                                     {{2, 96, 3, 5, 8}, 2},
                                     {{2, 64, 1, 1}, 4},
                                     {{2, 1, 4, 6}, 1}}) {
    SCOPED_TRACE(at::IntArrayRef(sizes));
    Tensors maps{leaf(sizes), leaf(sizes), leaf(sizes)};
    check(maps, heads);
    const auto format = sizes.size() == 4 ? at::MemoryFormat::ChannelsLast : at::MemoryFormat::ChannelsLast3d;
    // One more input at a time, so that formats also meet.
    for (Tensor& map : maps) {
      map = map.detach().contiguous(format).requires_grad_();
      check(maps, heads);
    }
  }
}

TEST_P(Spatial, AttendsToAContextUnderAKeyMajorMask) {
  check({leaf({2, 128, 10, 16}), leaf({2, 128, 1, 77}), leaf({2, 128, 1, 77})}, 2, GetParam().randn({2, 77, 1, 160}));
}

TEST_P(Spatial, TakesEveryOptionAtEachTileWidth) {
  const bool is_flash = GetParam().is_flash();
  for (const int64_t head_dim : {20, 64, 128, 200, 256, 333, 512}) {
    for (const auto& [queries, keys] : {std::pair{136, 72}, {75, 203}, {584, 408}}) {
      if (!is_flash && (head_dim > 64 || queries > 136)) continue;
      SCOPED_TRACE(c10::str("head size ", head_dim, ", ", queries, " x ", keys));
      AttentionCase call = make({.queries = queries, .keys = keys, .head_dim = head_dim});
      call.check();
      call.mask = torch::rand({2, 1, queries, keys}, GetParam().device) < 0.7;
      call.mask.slice(2, 0, 130).slice(3, 0, 256).zero_();
      call.check();
      call.mask = GetParam().randn({queries, keys}).requires_grad_();
      call.options.scale(0.03);
      call.check();
      if (GetParam().backend != "sdpa") call.options.dropout_p(0.3);
      call.check();
      const Deterministic deterministic;
      call.check();
    }
  }
}

TEST_P(Spatial, TakesManyMapsOrFewLargeOnes) {
  const bool is_gpu = GetParam().device == torch::kCUDA;
  make({.batch = is_gpu ? 150 : 9, .queries = 272, .head_dim = 32}).check();
  make({.batch = 1, .heads = 1, .queries = is_gpu ? 4096 : 500, .keys = 80, .head_dim = 36}).check();
}

TEST_P(Spatial, TakesIncomingGradientsOfAnyStride) {
  AttentionCase call = make({.heads = 1, .queries = 64, .head_dim = 272});
  const Tensor values = GetParam().randn({2, 1, 272, 64});
  for (const Tensor& incoming : {values.mT(), values.mT().contiguous(), values[0][0][0][0].expand({2, 1, 64, 272})}) {
    call.incoming = {incoming};
    call.check();
  }
}

TEST(SpatialCalls, TakeHeadsTooWideForFlash) {
  for (const char* backend : {"auto", "chunked"}) {
    SCOPED_TRACE(backend);
    torch::manual_seed(0);
    AttentionCase call({torch::kCPU, torch::kFloat, backend}, {.heads = 1, .head_dim = 1024});
    call.put_channels_first();
    call.check();
  }
}

TEST(SpatialCalls, TakeSizesOfZero) {
  for (const Tensor& map : {torch::zeros({0, 8, 4, 4}), torch::zeros({2, 8, 0, 4}), torch::zeros({2, 0, 4, 4})}) {
    EXPECT_EQ(spatial_attention(map, map, map).sizes(), map.sizes());
  }
}

TEST(SpatialCalls, NameWhatIsWrong) {
  const Tensor map = torch::zeros({2, 6, 4, 4});
  EXPECT_FAILS("spatial_attention: query must be [B, C, ...], but is [2, 6]",
               spatial_attention(torch::zeros({2, 6}), map, map));
  EXPECT_FAILS("key must have the batch size (or 1) and the channels", spatial_attention(map, map.slice(1, 1), map));
  EXPECT_FAILS("value must have the shape of key", spatial_attention(map, map, map.slice(2, 1)));
  EXPECT_FAILS("num_heads must divide query's 6 channels, but is 4", spatial_attention(map, map, map, 4));
  EXPECT_FAILS("[B, Sq, Sk]", spatial_attention(map, map, map, 1, torch::zeros({2, 4, 4})));
}

}  // namespace
}  // namespace heddle::testing
