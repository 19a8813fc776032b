#pragma once

// A caller's own `score` or `keep`, as text or as a lambda over symbolic values. The two calls below mean the same:
//
//   options.score("s + table[h, clamp(j - i, -128, 128) + 128]");
//
//   const heddle::Expression table = "table";
//   options.score([&](const heddle::Symbols& x) { return x.s + table(x.h, clamp(x.j - x.i, -128, 128) + 128); });
//
// The operators have Python's meaning: `/` is true division, and `floor_divide` and `%` round down.

#include <heddle/core/api.h>

#include <concepts>
#include <initializer_list>
#include <string>
#include <string_view>

namespace heddle {

struct Symbols;

/// The text of an expression. The attention call that gets it parses it, and throws c10::ValueError if it is wrong.
// NOLINTBEGIN(google-explicit-constructor): each of these is an expression
class HEDDLE_API Expression {
 public:
  Expression(std::string text) : text_(std::move(text)) {}
  Expression(const char* text) : text_(text) {}
  Expression(double number);
  template <std::integral Integer>
  Expression(Integer number) : text_(std::to_string(number)) {}
  /// Builds the expression by calling `function` once, on symbolic values.
  template <typename Function>
    requires(!std::same_as<Function, Expression> && std::invocable<Function&, const Symbols&>)
  Expression(Function function) : Expression(function(symbols())) {}

  [[nodiscard]] const std::string& text() const { return text_; }

  /// Indexes the tensor that this expression names, with an index for each axis.
  Expression operator()(const auto&... indices) const { return text_ + listed('[', {indices...}, ']'); }

  friend Expression operator-(const Expression& x) { return "-" + x.operand(); }
  friend Expression operator!(const Expression& x) { return "not " + x.operand(); }
  friend Expression operator+(const Expression& x, const Expression& y) { return x.joined("+", y); }
  friend Expression operator-(const Expression& x, const Expression& y) { return x.joined("-", y); }
  friend Expression operator*(const Expression& x, const Expression& y) { return x.joined("*", y); }
  friend Expression operator/(const Expression& x, const Expression& y) { return x.joined("/", y); }
  friend Expression operator%(const Expression& x, const Expression& y) { return x.joined("%", y); }
  friend Expression operator<(const Expression& x, const Expression& y) { return x.joined("<", y); }
  friend Expression operator<=(const Expression& x, const Expression& y) { return x.joined("<=", y); }
  friend Expression operator>(const Expression& x, const Expression& y) { return x.joined(">", y); }
  friend Expression operator>=(const Expression& x, const Expression& y) { return x.joined(">=", y); }
  friend Expression operator==(const Expression& x, const Expression& y) { return x.joined("==", y); }
  friend Expression operator!=(const Expression& x, const Expression& y) { return x.joined("!=", y); }
  friend Expression operator&&(const Expression& x, const Expression& y) { return x.joined("and", y); }
  friend Expression operator||(const Expression& x, const Expression& y) { return x.joined("or", y); }
  friend Expression floor_divide(const Expression& x, const Expression& y) { return x.joined("//", y); }
  friend Expression pow(const Expression& x, const Expression& y) { return x.joined("**", y); }

  friend Expression abs(const Expression& x) { return call("abs", {x}); }
  friend Expression floor(const Expression& x) { return call("floor", {x}); }
  friend Expression exp(const Expression& x) { return call("exp", {x}); }
  friend Expression exp2(const Expression& x) { return call("exp2", {x}); }
  friend Expression log(const Expression& x) { return call("log", {x}); }
  friend Expression log1p(const Expression& x) { return call("log1p", {x}); }
  friend Expression sqrt(const Expression& x) { return call("sqrt", {x}); }
  friend Expression tanh(const Expression& x) { return call("tanh", {x}); }
  friend Expression sigmoid(const Expression& x) { return call("sigmoid", {x}); }
  friend Expression min(const Expression& x, const Expression& y) { return call("min", {x, y}); }
  friend Expression max(const Expression& x, const Expression& y) { return call("max", {x, y}); }
  friend Expression clamp(const Expression& x, const Expression& low, const Expression& high) {
    return call("clamp", {x, low, high});
  }
  friend Expression where(const Expression& condition, const Expression& x, const Expression& y) {
    return call("where", {condition, x, y});
  }

 private:
  static const Symbols& symbols();
  static std::string listed(char opening, std::initializer_list<Expression> items, char closing);
  static Expression call(const char* name, std::initializer_list<Expression> arguments) {
    return name + listed('(', arguments, ')');
  }
  /// Returns the text, in parentheses unless it is one word.
  [[nodiscard]] std::string operand() const;
  [[nodiscard]] Expression joined(std::string_view sign, const Expression& other) const;

  std::string text_;
};
// NOLINTEND(google-explicit-constructor)

struct Symbols {
  Expression s = "s";                        ///< the scaled score, which `keep` cannot read
  Expression b = "b";                        ///< the batch entry, or the packed sequence
  Expression h = "h";                        ///< the query's head
  Expression i = "i";                        ///< the query's position, which `bottom_right` shifts
  Expression j = "j";                        ///< the key's position
  Expression query_length = "query_length";  ///< the sequence's own number of queries
  Expression key_length = "key_length";
};

}  // namespace heddle
