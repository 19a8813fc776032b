// A node's values, and editing a tree.

#include <heddle/core/yaml.h>
#include <heddle/core/yaml/text.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <optional>

namespace heddle::yaml {
namespace {

// from_chars ignores the locale, but takes neither a plus sign nor underscores.
template <typename Number>
std::optional<Number> number_in(std::string text) {
  if (text.starts_with('_')) return std::nullopt;
  std::erase(text, '_');
  const char* const begin = text.data() + (text.starts_with('+') && !text.starts_with("+-") ? 1 : 0);
  const char* const end = text.data() + text.size();
  Number value{};
  const auto [stop, fault] = std::from_chars(begin, end, value);
  return fault == std::errc() && stop == end ? std::optional(value) : std::nullopt;
}

}  // namespace

Node Node::of(std::string value) {
  Node node(Kind::kScalar);
  node.text_ = std::move(value);
  node.quoted_ = true;
  return node;
}

Node Node::plain(std::string text) {
  Node node = of(std::move(text));
  node.quoted_ = false;
  return node;
}

Node Node::of(bool value) { return plain(value ? "true" : "false"); }

Node Node::of(int64_t value) { return plain(std::to_string(value)); }

Node Node::of(double value) {
  std::array<char, 32> digits{};
  std::string text(digits.data(), std::to_chars(digits.data(), digits.data() + digits.size(), value).ptr);
  // Readers of YAML 1.1 take 1e-05 for text, and 1.0e-05 for a number.
  if (std::isfinite(value) && text.find('.') == std::string::npos) {
    text.insert(std::min(text.find('e'), text.size()), ".0");
  }
  return plain(text);
}

const Node* Node::find(std::string_view key) const {
  if (kind_ != Kind::kMap) return nullptr;
  const auto found = std::ranges::find(children_, key, &Node::key_);
  return found == children_.end() ? nullptr : &*found;
}

bool Node::as_bool() const {
  std::string word = text_;
  std::ranges::transform(word, word.begin(),
                         [](char c) { return c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c; });
  if (!quoted_ && (word == "true" || word == "yes" || word == "on")) return true;
  if (!quoted_ && (word == "false" || word == "no" || word == "off")) return false;
  fail_to_be("true or false");
}

int64_t Node::as_integer() const {
  constexpr double kLargestExact = 0x1p53;
  if (!quoted_) {
    if (const auto integer = number_in<int64_t>(text_)) return *integer;
    const auto number = number_in<double>(text_);
    if (number && std::abs(*number) <= kLargestExact && *number == std::trunc(*number)) {
      return static_cast<int64_t>(*number);
    }
  }
  fail_to_be("a whole number");
}

double Node::as_number() const {
  const auto number = quoted_ ? std::nullopt : number_in<double>(text_);
  if (!number || !std::isfinite(*number)) fail_to_be("a finite number, such as 0.5 or 1e-4");
  return *number;
}

std::string Node::as_string() const {
  if (kind_ != Kind::kScalar && text_.empty()) fail_to_be("text");
  if (!is_utf8(text_)) fail("this text is in another encoding than UTF-8");
  return text_;
}

void Node::set(std::string key, Node value) {
  if (kind_ == Kind::kNull) kind_ = Kind::kMap;
  if (kind_ != Kind::kMap) fail_to_be("a map, to hold the key '" + key + "'");
  text_.clear();
  value.place(path_of(key));
  const auto found = std::ranges::find(children_, key, &Node::key_);
  value.key_ = std::move(key);
  (found == children_.end() ? children_.emplace_back() : *found) = std::move(value);
}

void Node::append(Node item) {
  if (kind_ != Kind::kList) fail_to_be("a list");
  text_.clear();
  item.key_.clear();
  item.place(path_ + "[" + std::to_string(children_.size()) + "]");
  children_.push_back(std::move(item));
}

void Node::apply_override(std::string_view assignment) {
  const std::string source = "argument '" + std::string(assignment) + "'";
  const size_t equals = assignment.find('=');
  const std::string_view path = assignment.substr(0, equals);
  if (equals == std::string_view::npos || path.empty() || path.starts_with('.') || path.ends_with('.') ||
      path.find("..") != std::string_view::npos || std::ranges::count(path, '.') >= kMaxDepth) {
    throw Error(source + ": expected key.path=value");
  }
  const std::string text(assignment.substr(equals + 1));
  Node value = text.empty() || text == "null" || text == "~" ? Node() : plain(text);
  value.source_ = source;
  // The name of a file may open as YAML does, and only the key's reader knows whether it wants text.
  if (text.find_first_of("\"'[{") == 0) {
    try {
      value = parse(text, source);
      value.source_ = source;
      if (value.kind_ != Kind::kScalar) value.text_ = text;
    } catch (const Error& error) {
      const std::string fault = error.what();
      value.source_ += " (taken as text, since as YAML" + fault.substr(fault.find(": ", source.size())) + ")";
    }
  }

  Node* map = this;
  size_t start = 0;
  for (size_t dot = path.find('.'); dot != std::string_view::npos; start = dot + 1, dot = path.find('.', start)) {
    const std::string key(path.substr(start, dot - start));
    if (map->find(key) == nullptr) {
      Node section(Kind::kMap);
      section.source_ = source;
      map->set(key, std::move(section));
    }
    map = &*std::ranges::find(map->children_, key, &Node::key_);
  }
  map->set(std::string(path.substr(start)), std::move(value));
}

Node Node::emptied() const {
  Node map(Kind::kMap);
  map.path_ = path_;
  map.source_ = source_;
  return map;
}

void Node::fail(const std::string& message) const {
  throw Error((source_.empty() ? "" : source_ + ": ") + (path_.empty() ? "" : path_ + ": ") + message);
}

std::string Node::path_of(const std::string& key) const { return path_.empty() ? key : path_ + "." + key; }

void Node::place(const std::string& path) {
  path_ = path;
  for (size_t i = 0; i < children_.size(); ++i) {
    children_[i].place(kind_ == Kind::kMap ? path_of(children_[i].key_) : path + "[" + std::to_string(i) + "]");
  }
}

void Node::fail_to_be(const std::string& expected) const {
  const std::array<std::string, 4> found{"no value", quoted_ ? "the quoted text \"" + text_ + "\"" : "'" + text_ + "'",
                                         "a list", "a map"};
  fail("expected " + expected + ", but found " + found.at(static_cast<size_t>(kind_)));
}

}  // namespace heddle::yaml
