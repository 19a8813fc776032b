// A recursive-descent parser for a subset of Python's expressions, with a function for each level of precedence.

#include <heddle/core/expression/program.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <sstream>
#include <utility>

namespace heddle::expression {
namespace {

constexpr std::string_view kBlanks = " \t\r\n";
constexpr std::string_view kDigits = "0123456789";
constexpr std::string_view kWordCharacters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ_0123456789";

// The names are in the order of their Ops, from kScore and from kAbs on.
constexpr std::array<std::string_view, 7> kVariables{"s", "b", "h", "i", "j", "query_length", "key_length"};
constexpr std::array<std::string_view, 8> kUnaryFunctions{"abs",   "exp",  "exp2", "log",
                                                          "log1p", "sqrt", "tanh", "sigmoid"};
constexpr std::array<std::string_view, 5> kOtherFunctions{"floor", "min", "max", "clamp", "where"};
constexpr std::array<std::string_view, 8> kKeywords{"and", "or", "not", "if", "else", "True", "False", "inf"};

std::optional<int> place_in(const auto& names, std::string_view name) {
  const auto found = std::ranges::find(names, name);
  return found != names.end() ? std::optional(static_cast<int>(found - names.begin())) : std::nullopt;
}

// NOLINTBEGIN(misc-no-recursion): kMaxDepth bounds it
class Parser {
 public:
  Parser(std::string role, std::string_view text, const Source& source, bool allows_unknown, Graph& graph)
      : role_(std::move(role)), text_(text), tensors_(source.tensors), allows_unknown_(allows_unknown), graph_(graph) {}

  NodeId parse(Type type) {
    if (text_.size() > kMaxLength) {
      throw Error(role_ + " has " + std::to_string(text_.size()) + " characters, but the limit is " +
                  std::to_string(kMaxLength));
    }
    const NodeId result = disjunction();
    if (!rest().empty()) unexpected("an operator");
    return graph_.convert(result, type);
  }

 private:
  NodeId disjunction() {
    NodeId x = conjunction();
    while (take_word("or")) x = graph_.where(x, x, conjunction());
    return x;
  }

  NodeId conjunction() {
    NodeId x = inversion();
    while (take_word("and")) x = graph_.where(x, inversion(), x);
    return x;
  }

  NodeId inversion() { return take_word("not") ? inverse(deeper(&Parser::inversion)) : comparison(); }

  // `x < y < z` is `x < y and y < z`.
  NodeId comparison() {
    NodeId x = sum();
    std::optional<NodeId> all;
    while (const std::optional<std::string_view> sign = take_one_of({"<=", ">=", "==", "!=", "<", ">"})) {
      const NodeId y = sum();
      const Op op = sign->size() == 1 ? Op::kLess : *sign == "<=" || *sign == ">=" ? Op::kLessEqual : Op::kEqual;
      NodeId holds = graph_.apply(op, sign->front() == '>' ? std::vector{y, x} : std::vector{x, y});
      if (*sign == "!=") holds = inverse(holds);
      all = all ? graph_.where(*all, holds, *all) : holds;
      x = y;
    }
    return all.value_or(x);
  }

  NodeId sum() {
    NodeId x = product();
    while (const std::optional<std::string_view> sign = take_one_of({"+", "-"})) {
      x = graph_.apply(*sign == "+" ? Op::kAdd : Op::kSubtract, {x, product()});
    }
    return x;
  }

  NodeId product() {
    NodeId x = signed_value();
    while (const std::optional<std::string_view> sign = take_one_of({"*", "//", "/", "%"})) {
      const Op division = *sign == "/" ? Op::kDivide : *sign == "//" ? Op::kFloorDivide : Op::kModulo;
      x = graph_.apply(*sign == "*" ? Op::kMultiply : division, {x, signed_value()});
    }
    return x;
  }

  NodeId signed_value() {
    if (take("-")) return graph_.negate(deeper(&Parser::signed_value));
    if (take("+")) return deeper(&Parser::signed_value);
    const NodeId base = atom();
    return take("**") ? graph_.apply(Op::kPower, {base, deeper(&Parser::signed_value)}) : base;
  }

  NodeId atom() {
    if (take("(")) {
      const NodeId inner = deeper(&Parser::disjunction);
      if (!take(")")) unexpected("')'");
      return inner;
    }
    if (rest().starts_with('.') || rest().find_first_of(kDigits) == 0) return number();
    if (take_word("True")) return graph_.constant(1, Type::kBool);
    if (take_word("False")) return graph_.constant(0, Type::kBool);
    if (take_word("inf")) return graph_.constant(INFINITY);
    const std::string name(word());
    if (name.empty() || place_in(kKeywords, name)) unexpected("a value");
    const size_t start = std::exchange(place_, place_ + name.size());
    if (take("(")) return function(name, start);
    const std::optional<int> variable = place_in(kVariables, name);
    if (!variable) return load(name, start);
    if (name == "s" && role_ == "keep") fail(start, "keep cannot read the score; to hide by it, let score give -inf");
    return graph_.add({static_cast<Op>(*variable), name == "s" ? Type::kReal : Type::kInteger});
  }

  NodeId number() {
    const std::string_view all = rest();
    double value = 0;
    const auto [end, status] = std::from_chars(all.begin(), all.end(), value);
    if (status != std::errc()) fail(place_, "this is no number that float64 holds");
    const std::string_view digits(all.begin(), end);
    const bool is_integer = digits.find_first_not_of(kDigits) == std::string_view::npos;
    if (is_integer && value > INT32_MAX) fail(place_, "an integer must be below 2^31; end a real number with .0");
    place_ += digits.size();
    return graph_.constant(value, is_integer ? Type::kInteger : Type::kReal);
  }

  NodeId function(const std::string& name, size_t start) {
    const std::optional<int> unary = place_in(kUnaryFunctions, name);
    if (!unary && !place_in(kOtherFunctions, name)) {
      fail(start, "there is no function '" + name + "'; there are " + listed(kUnaryFunctions) + ", " +
                      listed(kOtherFunctions));
    }
    const std::vector<NodeId> x = list(")");
    const size_t count = unary || name == "floor"         ? 1
                         : name == "min" || name == "max" ? std::max<size_t>(x.size(), 2)
                                                          : 3;
    if (x.size() != count) {
      fail(start, name + " takes " + std::to_string(count) + (count > 1 ? " arguments" : " argument") + ", but has " +
                      std::to_string(x.size()));
    }
    if (unary) return graph_.apply(static_cast<Op>(static_cast<int>(Op::kAbs) + *unary), x);
    if (name == "floor") return graph_.convert(x[0], Type::kInteger);
    if (name == "where") return graph_.where(x[0], x[1], x[2]);
    // As in Python, a tie gives the first, so a value at a bound of `clamp` keeps its gradient.
    NodeId result = x[0];
    for (size_t n = 1; n < count; ++n) {
      const bool takes_larger = name == "max" || (name == "clamp" && n == 1);
      result = graph_.where(
          graph_.apply(Op::kLess, takes_larger ? std::vector{result, x[n]} : std::vector{x[n], result}), x[n], result);
    }
    return result;
  }

  NodeId load(const std::string& name, size_t start) {
    if (!is_free_name(name)) fail(start, name + " is a function, and needs its arguments in parentheses");
    const auto tensor = std::ranges::find(tensors_, name, &Declaration::name);
    if (tensor == tensors_.end() && !allows_unknown_) {
      std::string known = listed(kVariables);
      for (const Declaration& other : tensors_) known += ", " + other.name;
      fail(start, "there is no '" + name + "'; the names are " + known);
    }
    std::vector<NodeId> indices = take("[") ? list("]") : std::vector<NodeId>();
    for (NodeId& index : indices) {
      if (graph_[index].type == Type::kReal)
        fail(start, "an index of " + name + " is real; use // or floor for an integer");
      index = graph_.convert(index, Type::kInteger);
    }
    if (tensor == tensors_.end()) return graph_.constant(0, Type::kInteger);
    if (std::ssize(indices) != tensor->rank) {
      fail(start, name + " takes an index for each of its " + std::to_string(tensor->rank) + " axes, but has " +
                      std::to_string(indices.size()));
    }
    return graph_.add({Op::kLoad, tensor->type, indices, static_cast<double>(tensor - tensors_.begin())});
  }

  std::vector<NodeId> list(const std::string& closing) {
    std::vector<NodeId> items{deeper(&Parser::disjunction)};
    while (take(",")) items.push_back(deeper(&Parser::disjunction));
    if (!take(closing)) unexpected("',' or '" + closing + "'");
    return items;
  }

  NodeId deeper(NodeId (Parser::*level)()) {
    if (++depth_ > kMaxDepth) fail(place_, "it is nested deeper than " + std::to_string(kMaxDepth) + " levels");
    const NodeId result = (this->*level)();
    --depth_;
    return result;
  }

  NodeId inverse(NodeId x) { return graph_.where(x, graph_.constant(0, Type::kBool), graph_.constant(1, Type::kBool)); }

  /// Skips blanks, and returns the text that is left.
  std::string_view rest() {
    place_ = std::min(text_.find_first_not_of(kBlanks, place_), text_.size());
    return text_.substr(place_);
  }

  std::string_view word() { return rest().substr(0, rest().find_first_not_of(kWordCharacters)); }
  bool take_word(std::string_view wanted) { return word() == wanted && take(wanted); }

  bool take(std::string_view sign) {
    const bool is_next = rest().starts_with(sign);
    if (is_next) place_ += sign.size();
    return is_next;
  }

  std::optional<std::string_view> take_one_of(std::initializer_list<std::string_view> signs) {
    for (const std::string_view sign : signs) {
      if (take(sign)) return sign;
    }
    return std::nullopt;
  }

  static std::string listed(const auto& names) {
    std::string all;
    for (const std::string_view name : names) all.append(all.empty() ? "" : ", ").append(name);
    return all;
  }

  [[noreturn]] void unexpected(const std::string& wanted) {
    const std::string_view found = word().empty() ? rest().substr(0, 1) : word();
    std::string cause = "expected " + wanted + ", but found ";
    if (found.empty()) fail(place_, cause + "the end");
    if (!is_printable(found[0])) fail(place_, cause + "a character outside printable ASCII");
    cause.append("'").append(found).append("'");
    if (found == "if" || found == "?") cause += "; a choice is where(condition, x, y)";
    if (found.find_first_of("&|!~") == 0) cause += "; the logical operators are and, or and not";
    fail(place_, found == "^" ? cause + "; a power is **" : cause);
  }

  [[noreturn]] void fail(size_t place, const std::string& cause) const {
    std::string shown(text_);
    for (char& character : shown) {
      if (!is_printable(character)) character = kBlanks.find(character) != std::string_view::npos ? ' ' : '?';
    }
    throw Error(role_ + " \"" + shown + "\", at character " + std::to_string(place + 1) + ": " + cause);
  }

  static bool is_printable(char character) { return character >= ' ' && character <= '~'; }

  std::string role_;
  std::string_view text_;
  const std::vector<Declaration>& tensors_;
  bool allows_unknown_;
  Graph& graph_;
  size_t place_ = 0;
  int depth_ = 0;
};
// NOLINTEND(misc-no-recursion)

}  // namespace

Program compile(const Source& source, bool allows_unknown) {
  Program program;
  if (source.keep)
    program.keep = Parser("keep", *source.keep, source, allows_unknown, program.graph).parse(Type::kBool);
  if (source.score)
    program.score = Parser("score", *source.score, source, allows_unknown, program.graph).parse(Type::kReal);
  return program;
}

bool is_free_name(std::string_view name) {
  const bool is_word = name.find_first_of(kWordCharacters) == 0 && name.find_first_of(kDigits) != 0 &&
                       name.find_first_not_of(kWordCharacters) == std::string_view::npos;
  return is_word && !place_in(kVariables, name) && !place_in(kUnaryFunctions, name) &&
         !place_in(kOtherFunctions, name) && !place_in(kKeywords, name);
}

// No expression has a semicolon, or is empty.
std::string Source::to_string() const {
  std::ostringstream text;
  text << score.value_or("") << ';' << keep.value_or("") << ';';
  for (const auto& [name, type, rank] : tensors) text << ' ' << name << ' ' << static_cast<int>(type) << ' ' << rank;
  return text.str();
}

Source Source::from_string(const std::string& text) {
  std::istringstream stream(text);
  Source source;
  for (std::optional<std::string>* const part : {&source.score, &source.keep}) {
    if (std::string line; std::getline(stream, line, ';') && !line.empty()) *part = line;
  }
  std::string name;
  for (int type = 0, rank = 0; stream >> name >> type >> rank;)
    source.tensors.push_back({name, static_cast<Type>(type), rank});
  return source;
}

}  // namespace heddle::expression
