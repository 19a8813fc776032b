#include <heddle/core/expression.h>

#include <array>
#include <charconv>

namespace heddle {

Expression::Expression(double number) {
  std::array<char, 32> digits{};
  text_.assign(digits.data(), std::to_chars(digits.begin(), digits.end(), number).ptr);
  if (text_.find_first_not_of("-0123456789") == std::string::npos) text_ += ".0";
}

const Symbols& Expression::symbols() {
  static const Symbols kSymbols;
  return kSymbols;
}

std::string Expression::listed(char opening, std::initializer_list<Expression> items, char closing) {
  std::string list{opening};
  for (const Expression& item : items) list.append(list.size() > 1 ? ", " : "").append(item.text_);
  return list + closing;
}

std::string Expression::operand() const {
  const bool is_word = text_.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_.") == std::string::npos;
  return is_word ? text_ : "(" + text_ + ")";
}

Expression Expression::joined(std::string_view sign, const Expression& other) const {
  return operand().append(" ").append(sign).append(" ").append(other.operand());
}

}  // namespace heddle
