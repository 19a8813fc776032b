// Runs the suite on every backend, and sweeps random calls that mix all features.

#include <heddle/tests/attention/suite.h>

#include <random>

namespace heddle::testing {
namespace {

INSTANTIATE_TEST_SUITE_P(Every, Attention, ::testing::ValuesIn(every_backend()), target_name);

class Sweep {
 public:
  Sweep(Target target, unsigned seed, int64_t longest) : target_(std::move(target)), random_(seed), longest_(longest) {}

  AttentionCase draw() {
    const int64_t key_heads = between(1, 2);
    const auto length = [&] { return between(1, one_in(3) ? std::min<int64_t>(130, longest_) : longest_); };
    const auto width = [&] {
      return one_in(3) ? between(1, target_.widest_head()) : int64_t{32U << static_cast<unsigned>(between(0, 2))};
    };
    const int64_t head_dim = width();
    return draw({between(1, 3), key_heads * between(1, 3), length(), length(), head_dim, key_heads,
                 one_in(5) ? width() : head_dim});
  }

  /// With so many heads, each block takes several work tiles, and may own the dQ of several key tiles.
  AttentionCase draw_many_heads() {
    const int64_t group = one_in(4) ? 2 : 1;
    const int64_t head_dim = std::array{40, 64, 72, 128, 256}.at(between(0, 4));
    return draw({132, 3 * group, between(1, 260 / group), between(129, longest_), head_dim, 3, head_dim});
  }

  /// So many query heads share each causal key tile that several blocks may add to its dK and dV.
  AttentionCase draw_few_key_heads() {
    const int64_t head_dim = std::array{40, 64, 96, 128}.at(between(0, 3));
    const int64_t length = between(1100, longest_);
    const int64_t key_heads = between(1, 2);
    AttentionCase call = draw({4 / key_heads, key_heads * between(16, 17), length, length, head_dim, key_heads});
    call.query.requires_grad_();
    call.options.is_causal(true).window_left(-1);
    return call;
  }

  /// Enough sequences share a learned bias that its gradient may be summed atomically.
  AttentionCase draw_windows() {
    const int64_t head_dim = std::array{24, 32, 64, 128}.at(between(0, 3));
    AttentionCase call = draw({5, 2, between(2, longest_), between(longest_ - 40, longest_), head_dim, between(1, 2)});
    const Tensor bias = target_.randn({between(1, 2), call.query.size(2), call.key.size(2)});
    call.mask = relaid(bias.to(one_in(3) ? torch::kFloat : target_.type)).requires_grad_();
    return call;
  }

  AttentionCase draw(Shape shape) {
    AttentionCase call(target_, shape);
    for (Tensor* input : {&call.query, &call.key, &call.value}) {
      *input = relaid(input->detach()).requires_grad_(input == &call.value || !one_in(5));
    }
    if (one_in(2)) call.mask = draw_mask(call);
    draw_options(call);
    return call;
  }

  bool one_in(int64_t count) { return between(1, count) == 1; }

 private:
  int64_t between(int64_t low, int64_t high) { return low + static_cast<int64_t>(random_() % (high - low + 1)); }

  Tensor relaid(const Tensor& tensor) {
    if (one_in(8)) return tensor.mT().contiguous().mT();
    return one_in(2) ? tensor.contiguous() : tensor;
  }

  Tensor draw_mask(const AttentionCase& call) {
    std::vector<int64_t> sizes{call.query.size(0), call.query.size(1), call.query.size(2), call.key.size(2)};
    for (size_t axis = 0; axis < sizes.size(); ++axis) sizes[axis] = one_in(axis == 3 ? 8 : 2) ? 1 : sizes[axis];
    const Tensor keep = torch::rand(sizes, target_.device) < (one_in(2) ? 0.7 : 1.0);
    keep.slice(3, between(sizes[3] / 2, 2 * sizes[3]) + 1).zero_();
    if (one_in(3)) return relaid(keep);
    const Tensor bias = target_.randn(sizes).mul(one_in(4) ? 0 : 1).to(one_in(3) ? torch::kFloat : target_.type);
    return relaid(bias.masked_fill(~keep, -INFINITY)).requires_grad_(one_in(2));
  }

  void draw_options(AttentionCase& call) {
    AttentionOptions& options = call.options;
    options.is_causal(one_in(3)).bottom_right(one_in(2));
    if (one_in(4)) options.window_left(between(0, 200));
    if (one_in(6)) options.window_right(between(0, 200));
    if (one_in(6)) options.scale(0.05);
    if (one_in(3) && target_.backend != "sdpa") options.dropout_p(0.2);
    if (one_in(4)) {
      options.key_lengths(
          torch::randint(call.key.size(2) + 1, {call.query.size(0)}, torch::dtype(torch::kInt).device(target_.device)));
    }
    if (one_in(5)) options.alibi_slopes(torch::rand({call.query.size(1)}, target_.device) / 16);
    if (one_in(6)) options.softcap(3);
    // A lone sink's gradient is one number, in which the formula's own error can be next to nothing by chance.
    if (one_in(6)) options.sinks(target_.randn({call.query.size(1)}).requires_grad_(call.query.size(1) > 1));
    call.with_lse = one_in(6);
  }

  Target target_;
  std::mt19937 random_;
  int64_t longest_;
};

void check_random_cases(const Target& target, unsigned cases, int64_t longest,
                        void (*adapt)(AttentionCase&) = nullptr) {
  for (unsigned seed = 0; seed < cases; ++seed) {
    torch::manual_seed(seed);
    Sweep sweep(target, seed, longest);
    AttentionCase call = sweep.draw();
    if (adapt != nullptr) adapt(call);
    SCOPED_TRACE(c10::str("seed ", seed, ": query ", call.query.sizes(), ", value ", call.value.sizes()));
    std::optional<Deterministic> deterministic;
    if (sweep.one_in(4)) deterministic.emplace();
    call.check();
  }
}

TEST_P(Attention, PassesARandomSweep) {
  const unsigned cases = GetParam().is_flash() ? 400 : GetParam().backend == "tiled" ? 150 : 40;
  check_random_cases(GetParam(), cases, GetParam().device == torch::kCUDA ? 700 : 150);
}

TEST_P(Attention, PassesARandomSweepOfTinyMatrices) {
  check_random_cases(GetParam(), GetParam().is_flash() ? 100 : 10, 64);
}

TEST_P(Attention, PassesARandomSweepOfManyHeads) {
  if (!GetParam().is_flash()) GTEST_SKIP() << kDoesNotApply << "only the fused kernels plan by the number of heads";
  for (unsigned seed = 0; seed < 24; ++seed) {
    torch::manual_seed(seed);
    const AttentionCase call = Sweep(GetParam(), seed, 520).draw_many_heads();
    SCOPED_TRACE(c10::str("seed ", seed, ": query ", call.query.sizes(), ", value ", call.value.sizes()));
    call.check();
  }
}

TEST_P(Attention, PassesARandomSweepOfFewKeyHeads) {
  if (GetParam().backend != "flash") GTEST_SKIP() << kDoesNotApply << "it does not split a key head's query heads";
  for (unsigned seed = 0; seed < 10; ++seed) {
    torch::manual_seed(seed);
    const AttentionCase call = Sweep(GetParam(), seed, 1200).draw_few_key_heads();
    SCOPED_TRACE(c10::str("seed ", seed, ": query ", call.query.sizes(), ", value ", call.value.sizes()));
    call.check();
  }
}

TEST_P(Attention, PassesARandomSweepOfWindowsWithASharedBias) {
  for (unsigned seed = 0; seed < (GetParam().is_flash() ? 60U : 3U); ++seed) {
    torch::manual_seed(seed);
    const AttentionCase call = Sweep(GetParam(), seed, 160).draw_windows();
    SCOPED_TRACE(c10::str("seed ", seed, ": query ", call.query.sizes(), ", mask ", call.mask.sizes()));
    call.check();
  }
}

TEST_P(Attention, TakesEveryOptionBesideALayout) {
  check_random_cases(
      GetParam(), GetParam().is_flash() ? 100 : 12, GetParam().is_flash() ? 700 : 100, [](AttentionCase& call) {
        call.with_lse = false;
        // The sinks' gradient is a few numbers, and in float32 the formula's error on those is a matter of chance.
        if (const Tensor& sinks = call.options.sinks(); sinks.defined() && call.target.type == torch::kFloat)
          sinks.requires_grad_(false);
        // The soft cap and ALiBi compile kernels for each head size, so the wider ones are left to the expressions'
        // sweep.
        if (call.target.is_flash() && std::max(call.query.size(3), call.value.size(3)) > 64)
          call.options.softcap(0).alibi_slopes({});
        call.block_size = call.query.size(2) % 2 == 0 ? 16 : 64;
        const auto blocks = [&](const Tensor& input) {
          return (input.size(2) + call.block_size - 1) / call.block_size;
        };
        call.layout = torch::rand({blocks(call.query), blocks(call.key)}, call.query.device()) < 0.7;
      });
}

TEST_P(Attention, PassesARandomSweepOfFewQueriesAndOfLatentHeads) {
  const bool is_flash = GetParam().is_flash();
  if (!is_flash && GetParam().backend != "tiled")
    GTEST_SKIP() << kDoesNotApply << "it has no path of its own for these";
  check_random_cases(GetParam(), is_flash ? 100 : 20, is_flash ? 2000 : 100, [](AttentionCase& call) {
    const auto cut = [](Tensor& input, int64_t axis, int64_t size) {
      input = input.detach().slice(axis, 0, size).requires_grad_();
    };
    call.mask.reset();
    call.options.dropout_p(0).alibi_slopes({});
    if (call.key.size(2) % 3 != 0) return cut(call.query, 2, 1 + (call.query.size(2) % 16));
    for (Tensor* input : {&call.query, &call.key, &call.value}) {
      const int64_t width = input == &call.value ? 128 : 192;
      *input = call.target.randn({input->size(0), input->size(1), input->size(2), width}).requires_grad_();
    }
  });
}

}  // namespace
}  // namespace heddle::testing
