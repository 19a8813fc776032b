#pragma once

// A strict YAML tree: whatever could be read in two ways is an error that names the file and the line.

#include <heddle/core/api.h>

#include <cstdint>
#include <filesystem>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace heddle::yaml {

/// An error in a document, whose message has the form "file:line: key.path: what is wrong".
class HEDDLE_API Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Limits on a document, far above any config's.
inline constexpr size_t kMaxBytes = size_t{1} << 20U;
inline constexpr int kMaxDepth = 32;

/// A value in a document. Copies are independent.
class HEDDLE_API Node {
 public:
  enum class Kind : uint8_t { kNull, kScalar, kList, kMap };

  Node() = default;
  explicit Node(Kind kind) : kind_(kind) {}
  static Node of(bool value);
  static Node of(int64_t value);
  static Node of(double value);
  static Node of(std::string value);
  static Node of(const char* value) { return of(std::string(value)); }

  [[nodiscard]] Kind kind() const { return kind_; }
  /// The key under which the enclosing map holds this value.
  [[nodiscard]] const std::string& key() const { return key_; }
  /// A list's items or a map's values, in the document's order.
  [[nodiscard]] const std::vector<Node>& children() const { return children_; }
  /// A map's value, or null when it has no such key.
  [[nodiscard]] const Node* find(std::string_view key) const;

  /// The scalar as a type; each throws Error when it is not one. Numbers ignore the locale. An integer is decimal
  /// whatever its leading zeros, and may be written `10_000` or `1e4`.
  [[nodiscard]] bool as_bool() const;
  [[nodiscard]] int64_t as_integer() const;
  [[nodiscard]] double as_number() const;
  [[nodiscard]] std::string as_string() const;

  /// Adds or replaces a map's value. A null node becomes a map.
  void set(std::string key, Node value);
  /// Adds an item to a list.
  void append(Node item);
  /// Applies a command line's `key.path=value`, making the maps on the way. The value is a scalar as typed, unless it
  /// opens with a quote, `[` or `{` and is valid YAML. `as_string` still gives such a list or map as it was typed.
  /// Later errors about the value name the assignment.
  void apply_override(std::string_view assignment);

  /// Returns an empty map that reports errors with this value's file, line and key path.
  [[nodiscard]] Node emptied() const;

  /// YAML text that `parse` reads back to the same values.
  [[nodiscard]] std::string dump() const;

  /// Throws Error with this value's file, line and key path before `message`.
  [[noreturn]] void fail(const std::string& message) const;

 private:
  friend class TreeBuilder;
  friend class Writer;

  static Node plain(std::string text);
  [[nodiscard]] std::string path_of(const std::string& key) const;
  void place(const std::string& path);
  [[noreturn]] void fail_to_be(const std::string& expected) const;

  Kind kind_ = Kind::kNull;
  bool quoted_ = false;  ///< a scalar that is text whatever it looks like
  std::string text_;     ///< a scalar's text, or what was typed for an override's list or map
  std::vector<Node> children_;
  std::string key_;
  std::string path_;    ///< "train.steps"
  std::string source_;  ///< "run.yaml:12"
};

/// Parses one document; `name` stands for the file in errors. Aliases and `<<` merges are expanded. Throws Error for
/// bad syntax, a duplicate key, a second document, a tab as indentation, an unclosed quote that swallows later keys, a
/// tag, nesting deeper than kMaxDepth, and aliases that expand too far. An empty document is a null node, which reads
/// as an empty map.
HEDDLE_API Node parse(std::string_view text, const std::string& name = "<text>");

/// `parse` on a file in UTF-8 or UTF-16. Also throws Error when the file cannot be read.
HEDDLE_API Node load(const std::filesystem::path& file);

}  // namespace heddle::yaml
