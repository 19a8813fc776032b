#pragma once

// From a call's `score` and `keep` to their tree. Nothing else reads their text.

#include <heddle/core/expression/graph.h>

#include <optional>
#include <stdexcept>
#include <string>

namespace heddle::expression {

inline constexpr size_t kMaxLength = 4096;  ///< characters
inline constexpr int kMaxDepth = 64;        ///< levels of brackets, signs, `not` and `**`

/// The error's message opens with "score" or "keep", and gives the text, the place in it and the cause.
class Error : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

struct Declaration {
  std::string name;
  Type type;
  int rank;
};

/// A call's expressions, and all that their tree depends on. The tensors' sizes and values are no part of that.
struct Source {
  std::optional<std::string> score;
  std::optional<std::string> keep;
  std::vector<Declaration> tensors;

  /// A source that has compiled passes through operators as one string.
  [[nodiscard]] std::string to_string() const;
  static Source from_string(const std::string& text);
};

struct Program {
  Graph graph;
  std::optional<NodeId> score;  ///< real
  std::optional<NodeId> keep;   ///< bool
};

/// Throws Error. With `allows_unknown`, a name that is not declared passes for a tensor that will be.
Program compile(const Source& source, bool allows_unknown = false);

/// Whether a tensor can have this name.
bool is_free_name(std::string_view name);

}  // namespace heddle::expression
