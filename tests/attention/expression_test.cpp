// `score` and `keep`: the derivatives of `chunked` against autograd, the two spellings, and bad text.

#include <heddle/core/expression/program.h>
#include <heddle/tests/support/random_expressions.h>
#include <heddle/tests/support/targets.h>

namespace heddle::testing {
namespace {

class Expressions : public OnTarget {};

INSTANTIATE_TEST_SUITE_P(Every, Expressions,
                         ::testing::Values(Target{torch::kCPU, torch::kDouble}, Target{torch::kCUDA, torch::kDouble}),
                         target_name);

TEST_P(Expressions, HaveAutogradsGradientsBesideEveryOption) {
  const Target& target = GetParam();
  for (unsigned seed = 0; seed < (target.device == torch::kCPU ? 400U : 40U); ++seed) {
    RandomExpressions random(seed);
    AttentionOptions options;
    options.enable_gqa(true).is_causal(random.below(3) == 0).bottom_right(random.below(2) == 0);
    options.dropout_p(0.3 * random.below(2)).softcap(2 * random.below(2)).window_left(random.below(8) - 1);
    if (seed % 5 > 0) options.score(random.real(3));
    if (seed % 5 < 3) options.keep(random.condition(2));
    options.tensor("counts", torch::tensor({2, -7}).to(target.device))
        .tensor("flags", torch::rand({6}, target.device) < 0.7);
    const bool is_packed = seed % 3 == 0;
    if (seed % 3 == 1) options.key_lengths(torch::tensor({11, 4}).to(target.device));
    SCOPED_TRACE(c10::str(seed, ": ", options.score().value_or(""), "; ", options.keep().value_or("")));

    Tensors inputs{target.randn({2, 4, 7, 5}), target.randn({2, 2, 11, 5}), target.randn({2, 2, 11, 3}),
                   target.randn({4, 9}),       target.randn({2, 7}),        target.randn({}),
                   target.randn({7, 11})};
    for (const Tensor& input : inputs) input.requires_grad_();
    const auto on = [&](const char* backend) {
      const auto attend = [&](const Tensors& x) {
        auto own =
            AttentionOptions(options).backend(backend).tensor("table", x[3]).tensor("rows", x[4]).tensor("gain", x[5]);
        const Tensor unused = 0 * (x[3].sum() + x[4].sum() + x[5] + x[6].sum());
        if (!is_packed) return Tensors{attention(x[0], x[1], x[2], x[6], own) + unused};
        const auto tokens = [&](size_t n) { return x[n].transpose(1, 2).flatten(0, 1); };
        return Tensors{packed_attention(tokens(0), tokens(1), tokens(2), torch::tensor({0, 3, 3, 13}).to(target.device),
                                        torch::tensor({0, 8, 10, 22}).to(target.device), 10, 12, own) +
                       unused};
      };
      Evaluation all = evaluate(attend, inputs);
      all.gradients.push_back(all.outputs[0]);
      return all.gradients;
    };
    const Tensors actual = on("auto");
    const Tensors expected = on("reference");
    for (size_t n = 0; n < actual.size(); ++n) EXPECT_TRUE(actual[n].allclose(expected[n], 1e-8, 1e-10)) << n;
  }
}

TEST_P(Expressions, CountEachSequencesOwnPositionsAndLengths) {
  const Target& target = GetParam();
  const Tensor zeros = torch::zeros({5, 1, 1}, target.options());
  const Tensor values = torch::arange(5, target.options()).view({5, 1, 1});
  const Tensor starts = torch::tensor({0, 3, 5}).to(target.device);
  const auto seen = [&](const char* keep) {
    return packed_attention(zeros, zeros, values, starts, starts, 3, 3, AttentionOptions().keep(keep)).flatten().cpu();
  };
  EXPECT_TRUE(seen("j == key_length - 1 - i").equal(torch::tensor({2., 1., 0., 4., 3.}, torch::kDouble)));
  EXPECT_TRUE(seen("j == query_length - 2 + b").equal(torch::tensor({1., 1., 1., 4., 4.}, torch::kDouble)));
}

TEST_P(Expressions, LeaveNoNanFromWhatIsHiddenOrNotChosen) {
  const Tensors inputs{GetParam().randn({1, 1, 6, 4}).requires_grad_(), GetParam().randn({}).requires_grad_()};
  const auto with = [&](const char* score, const char* keep) {
    const auto attend = [&](const Tensors& x) {
      return Tensors{attention(x[0], x[0], x[0], {}, AttentionOptions().score(score).keep(keep).tensor("gain", x[1]))};
    };
    return evaluate(attend, inputs);
  };
  const Evaluation expected = with("s + gain * sqrt(abs(i - j))", "j <= i");
  for (const Evaluation& actual :
       {with("s + gain * sqrt(i - j)", "j <= i"), with("where(j <= i, s + gain * sqrt(i - j), -inf)", "True")}) {
    for (size_t n = 0; n < inputs.size(); ++n) EXPECT_TRUE(actual.gradients[n].allclose(expected.gradients[n]));
  }
}

TEST(Expression, IsTheSameTreeFromALambdaAndFromText) {
  const auto tree = [](const Expression& score) {
    const expression::Program program =
        expression::compile({score.text(), {}, {{"table", expression::Type::kReal, 2}}});
    std::ostringstream nodes;
    for (expression::NodeId id = 0; id < program.graph.size(); ++id) {
      const auto& [op, type, operands, number] = program.graph[id];
      nodes << static_cast<int>(op) << ' ' << static_cast<int>(type) << ' ' << operands << ' ' << number << '\n';
    }
    return nodes.str();
  };
  const Expression table = "table";
  EXPECT_EQ(tree([&](const Symbols& x) { return x.s + table(x.h, clamp(x.j - x.i, -128, 128) + 128); }),
            tree("s + table[h, clamp(j - i, -128, 128) + 128]"));
  EXPECT_EQ(tree([](const Symbols& x) {
              return where((!(x.i > x.j) && x.b != 1) || x.h == 0, pow(-2.0, x.s) / (x.i % 3),
                           floor_divide(x.key_length, 2) * 1e-9);
            }),
            tree("where(not i > j and b != 1 or h == 0, (-2.0) ** s / (i % 3), key_length // 2 * 1e-9)"));
}

TEST(Expression, NamesThePlaceAndTheCauseOfAnError) {
  const Tensor x = torch::zeros({1, 1, 2, 2});
  const auto options = AttentionOptions().tensor("table", torch::zeros({2, 3}));
  const std::vector<std::pair<std::string, std::string>> cases{
      {"s + tabel[h, j]",
       R"(attention: score "s + tabel[h, j]", at character 5: there is no 'tabel'; the names are s, b,)"},
      {"table[h]", "an index for each of its 2 axes, but has 1"},
      {"table[h, j / 2]", "an index of table is real"},
      {"s +", "at character 4: expected a value, but found the end"},
      {"(s", "expected ')'"},
      {"", "expected a value"},
      {"s if i else 0", "a choice is where(condition, x, y)"},
      {"i < j && j < 3", "the logical operators are and, or and not"},
      {"s \u2212 1", "at character 3: expected an operator, but found a character outside printable ASCII"},
      {"sin(s)", "there is no function 'sin'"},
      {"clamp(s, 1)", "clamp takes 3 arguments, but has 2"},
      {"s; 1", "found ';'"},
      {"1e999", "no number that float64 holds"},
      {"2147483648", "below 2^31"},
      {std::string(65, '(') + "s" + std::string(65, ')'), "nested deeper than 64 levels"},
      {std::string(1 << 20, '-'), "has 1048576 characters, but the limit is 4096"}};
  for (const auto& one : cases)
    EXPECT_FAILS(one.second, attention(x, x, x, {}, AttentionOptions(options).score(one.first)));
  EXPECT_FAILS("keep cannot read the score", attention(x, x, x, {}, AttentionOptions().keep("s > 0")));
  EXPECT_FAILS("but one is \"i\"", attention(x, x, x, {}, AttentionOptions().keep("1").tensor("i", x)));
  EXPECT_FAILS("two tensors have the name table",
               attention(x, x, x, {}, AttentionOptions(options).keep("1").tensor("table", x)));
  EXPECT_FAILS("t must not be empty", attention(x, x, x, {}, AttentionOptions().keep("1").tensor("t", x.slice(3, 2))));
  EXPECT_FAILS("tiled: it has no expressions", attention(x, x, x, {}, AttentionOptions().keep("1").backend("tiled")));
  EXPECT_FAILS("no score or keep", ring_attention({}, x, x, x, AttentionOptions().keep("1")));
  EXPECT_FAILS("no score or keep", context_parallel_attention({}, x, x, x, {}, AttentionOptions().keep("1")));
}

TEST(Expression, RunsOrIsRefusedWhateverItsText) {
  const std::vector<std::string> pieces{
      "(", ")",     "[",   "]",     ",",          "-",      "**",    "//",    "% 0", "// -1", "<",
      "=", " not ", "inf", "1e308", "2147483647", "lowest", "table", "floor", ".",   "\xff",  std::string(1, '\0'),
      ""};
  const Tensor x = torch::ones({1, 1, 3, 2}).requires_grad_();
  AttentionOptions options;
  for (const char* name : {"table", "rows"}) options.tensor(name, torch::ones({2, 2}).requires_grad_());
  options.tensor("gain", torch::ones({})).tensor("counts", torch::tensor({0})).tensor("flags", torch::tensor({true}));
  options.tensor("lowest", torch::full({}, std::numeric_limits<int64_t>::min(), torch::kLong));
  EXPECT_NO_THROW(
      attention(x, x, x, {}, options.score("table[lowest // -1, lowest % -1] + i // 0 + rows[floor(0 / 0), lowest]")));
  int ran = 0;
  for (unsigned seed = 0; seed < 3000; ++seed) {
    RandomExpressions random(seed);
    std::string text = random.real(2);
    for (int edit = random.below(2); edit >= 0; --edit) {
      const int place = random.below(text.size() + 1);
      text.replace(place, random.below(2), pieces[random.below(pieces.size())]);
    }
    try {
      attention(x, x, x, {}, options.score(text)).sum().backward();
      ++ran;
    } catch (const c10::ValueError& error) {
      EXPECT_TRUE(error.msg().starts_with("attention: score \"")) << error.msg();
    }
  }
  EXPECT_GT(ran, 100);
}

}  // namespace
}  // namespace heddle::testing
