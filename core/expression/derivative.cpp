// Reverse-mode differentiation, from nodes to further nodes.

#include <heddle/core/expression/graph.h>

#include <algorithm>
#include <numbers>

namespace heddle::expression {
namespace {

class Differentiation {
 public:
  explicit Differentiation(Graph& graph) : graph_(graph), zero_(graph.constant(0)), one_(graph.constant(1)) {}

  /// Returns what the gradient of the node `result` gives its operand at `place`.
  NodeId pass_back(NodeId result, size_t place, NodeId gradient) {
    const Node node = graph_[result];
    if (node.op == Op::kAdd || (place == 0 && (node.op == Op::kSubtract || node.op == Op::kModulo))) return gradient;
    if (node.op == Op::kSubtract) return graph_.negate(gradient);
    if (node.op == Op::kWhere) {
      return graph_.where(node.operands[0], place == 1 ? gradient : zero_, place == 1 ? zero_ : gradient);
    }
    return times(gradient, partial_derivative(node, result, place));
  }

 private:
  /// The product is 0 wherever `x` is.
  NodeId times(NodeId x, NodeId y) { return graph_.where(x, of(Op::kMultiply, x, y), zero_); }
  NodeId of(Op op, NodeId x, NodeId y) { return graph_.apply(op, {x, y}); }
  NodeId less_one(NodeId x) {
    return graph_[x].op == Op::kConstant ? graph_.constant(graph_[x].number - 1) : of(Op::kSubtract, x, one_);
  }

  NodeId partial_derivative(const Node& node, NodeId result, size_t place) {
    using enum Op;
    const NodeId x = node.operands.front();
    const NodeId y = node.operands.back();
    switch (node.op) {
      case kMultiply:
        return place == 0 ? y : x;
      case kDivide:
        return of(kDivide, place == 0 ? one_ : graph_.negate(result), y);
      case kModulo:
        return graph_.negate(of(kFloorDivide, x, y));
      case kPower:
        return place == 0 ? times(y, of(kPower, x, less_one(y))) : times(result, graph_.apply(kLog, {x}));
      case kAbs:
        return of(kSubtract, of(kLess, zero_, x), of(kLess, x, zero_));
      case kExp:
        return result;
      case kExp2:
        return of(kMultiply, result, graph_.constant(std::numbers::ln2));
      case kLog:
        return of(kDivide, one_, x);
      case kLog1p:
        return of(kDivide, one_, of(kAdd, one_, x));
      case kSqrt:
        return of(kDivide, graph_.constant(0.5), result);
      case kTanh:
        return of(kSubtract, one_, of(kMultiply, result, result));
      case kSigmoid:
        return of(kMultiply, result, of(kSubtract, one_, result));
      default:
        return zero_;
    }
  }

  Graph& graph_;
  NodeId zero_;
  NodeId one_;
};

}  // namespace

std::map<NodeId, NodeId> differentiate(Graph& graph, NodeId result) {
  const auto is_source = [](const Node& node) { return node.op == Op::kScore || node.op == Op::kLoad; };
  std::vector<bool> varies;
  for (NodeId id = 0; id <= result; ++id) {
    const Node& node = graph[id];
    const bool is_smooth = node.type == Type::kReal && node.op != Op::kFloorDivide;
    varies.push_back(is_smooth && (is_source(node) || std::ranges::any_of(node.operands, [&](NodeId operand) {
                                     return static_cast<bool>(varies[operand]);
                                   })));
  }

  Differentiation rules(graph);
  std::map<NodeId, NodeId> gradients;
  if (varies[result]) gradients[result] = graph.add({Op::kGradient, Type::kReal});
  for (NodeId id = result; id >= 0; --id) {
    const Node node = graph[id];
    if (!gradients.contains(id) || is_source(node)) continue;
    for (size_t place = 0; place < node.operands.size(); ++place) {
      if (!varies[node.operands[place]]) continue;
      const NodeId part = rules.pass_back(id, place, gradients[id]);
      const auto [sum, is_first] = gradients.try_emplace(node.operands[place], part);
      if (!is_first) sum->second = graph.apply(Op::kAdd, {sum->second, part});
    }
    gradients.erase(id);
  }
  return gradients;
}

}  // namespace heddle::expression
