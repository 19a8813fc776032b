#pragma once

#include <random>
#include <string>
#include <vector>

namespace heddle::testing {

/// Makes expressions that are finite everywhere, with finite slopes, since autograd has no answer elsewhere.
// NOLINTBEGIN(misc-no-recursion): the depth falls
class RandomExpressions {
 public:
  explicit RandomExpressions(unsigned seed) : random_(seed) {}

  int below(size_t bound) { return static_cast<int>(random_() % bound); }

  std::string integer(int depth) {
    if (depth == 0) return pick({"b", "h", "i", "j", "i - j", "query_length", "key_length", "3", "counts[b]"});
    return filled({"I + I", "I * I", "I // I", "I % I", "abs(I)", "min(I, I)", "floor(I / 4)", "-I", "I ** 2", "C"},
                  depth);
  }

  std::string condition(int depth) {
    if (depth == 0) return pick({"j <= i + 2", "flags[j]", "h != b"});
    return filled({"I < I", "I >= I", "I == I", "C or C", "C and C", "not C", "0 <= I < 5"}, depth);
  }

  std::string real(int depth) {
    if (depth == 0) return pick({"s", "s", "gain", "0.75", "table[h, j - i + 4]", "rows[b, i]"});
    return filled(
        {"R + R", "R - R", "R * R", "R / (2 + abs(R))", "tanh(R)", "sigmoid(R)", "exp(-abs(R))", "exp2(tanh(R))",
         "log(1 + R ** 2)", "log1p(abs(R))", "sqrt(1 + abs(R))", "(1.5 + tanh(R)) ** tanh(R)", "min(R, R)",
         "clamp(R, -0.5, R)", "where(C, R, R)", "R + table[I, I]", "R + tanh(I)", "R % (2 + tanh(R))", "R + R // 2"},
        depth);
  }

 private:
  std::string pick(const std::vector<std::string>& choices) { return choices[below(choices.size())]; }

  std::string filled(const std::vector<std::string>& patterns, int depth) {
    std::string text;
    for (const char letter : pick(patterns)) {
      const int less = std::max(depth - 1 - (below(4) / 3), 0);
      const std::string part = letter == 'I'   ? integer(less)
                               : letter == 'C' ? condition(less)
                               : letter == 'R' ? real(less)
                                               : "";
      text += part.empty() ? std::string{letter} : "(" + part + ")";
    }
    return text;
  }

  std::mt19937 random_;
};
// NOLINTEND(misc-no-recursion)

}  // namespace heddle::testing
