#pragma once

// The tree of a call's expressions and of their derivatives. Equal subtrees are one node, and a node comes after its
// operands, so the nodes are also a program that runs from first to last.

#include <cstdint>
#include <functional>
#include <map>
#include <tuple>
#include <vector>

namespace heddle::expression {

/// Each type converts to those after it without a change of meaning.
enum class Type : uint8_t { kBool, kInteger, kReal };

// clang-format off
enum class Op : uint8_t {
  kScore, kBatch, kHead, kQuery, kKey, kQueryLength, kKeyLength,
  kGradient,  ///< that of the `score` expression's result
  kConstant,
  kLoad,      ///< A load's operands are indices, each clamped to its axis.
  kConvert,   ///< A real becomes an integer by rounding down.
  kAdd, kSubtract, kMultiply, kDivide, kFloorDivide, kModulo, kPower,
  kLess, kLessEqual, kEqual, kWhere,
  kAbs, kExp, kExp2, kLog, kLog1p, kSqrt, kTanh, kSigmoid,
};
// clang-format on

using NodeId = int;

/// Operands have their node's type, but for a conversion's, a comparison's, indices and a condition.
struct Node {
  Op op;
  Type type;
  std::vector<NodeId> operands;
  double number = 0;  ///< a constant's value, or which tensor is loaded
};

class Graph {
 public:
  [[nodiscard]] const Node& operator[](NodeId id) const { return nodes_.at(id); }
  [[nodiscard]] int size() const { return static_cast<int>(nodes_.size()); }

  /// Marks the nodes that `results` are computed from, themselves included. It goes no further than one that
  /// `is_known`.
  [[nodiscard]] std::vector<bool> needed_for(const std::vector<NodeId>& results,
                                             const std::function<bool(NodeId)>& is_known = nullptr) const;

  NodeId add(Node node);
  NodeId constant(double value, Type type = Type::kReal) { return add({Op::kConstant, type, {}, value}); }
  NodeId convert(NodeId value, Type type);

  /// Converts the operands as Python would. Only a power whose exponent is a whole constant stays an integer.
  NodeId apply(Op op, std::vector<NodeId> operands);
  NodeId where(NodeId condition, NodeId x, NodeId y);
  NodeId negate(NodeId x) { return apply(Op::kMultiply, {constant(-1, Type::kInteger), x}); }

 private:
  std::vector<Node> nodes_;
  std::map<std::tuple<Op, Type, std::vector<NodeId>, double>, NodeId> ids_;
};

/// Adds the nodes that carry Op::kGradient back from `result`. Returns the gradient of Op::kScore and of each real
/// load that it reaches, by their nodes. A gradient of 0 stays 0 on its way, even past an infinite slope, so neither a
/// hidden score nor the other branch of a `where` leaves a NaN.
std::map<NodeId, NodeId> differentiate(Graph& graph, NodeId result);

}  // namespace heddle::expression
