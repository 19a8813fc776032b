#include <heddle/core/expression/graph.h>

#include <algorithm>

namespace heddle::expression {

std::vector<bool> Graph::needed_for(const std::vector<NodeId>& results,
                                    const std::function<bool(NodeId)>& is_known) const {
  std::vector<bool> is_needed(nodes_.size());
  for (const NodeId result : results) is_needed[result] = true;
  for (NodeId id = size() - 1; id >= 0; --id) {
    if (!is_needed[id] || (is_known && is_known(id))) continue;
    for (const NodeId operand : nodes_[id].operands) is_needed[operand] = true;
  }
  return is_needed;
}

NodeId Graph::add(Node node) {
  const auto [entry, is_new] = ids_.try_emplace({node.op, node.type, node.operands, node.number}, size());
  if (is_new) nodes_.push_back(std::move(node));
  return entry->second;
}

NodeId Graph::convert(NodeId value, Type type) {
  const Node& node = nodes_[value];
  if (node.type == type) return value;
  return node.op == Op::kConstant && node.type < type ? constant(node.number, type)
                                                      : add({Op::kConvert, type, {value}});
}

NodeId Graph::apply(Op op, std::vector<NodeId> operands) {
  const Node& last = nodes_[operands.back()];
  const bool is_whole_power = last.op == Op::kConstant && last.number >= 0;
  const bool is_real = op == Op::kDivide || op >= Op::kExp || (op == Op::kPower && !is_whole_power);
  Type type = is_real ? Type::kReal : Type::kInteger;
  for (const NodeId operand : operands) type = std::max(type, nodes_[operand].type);
  for (NodeId& operand : operands) operand = convert(operand, type);
  const bool compares = op == Op::kLess || op == Op::kLessEqual || op == Op::kEqual;
  return add({op, compares ? Type::kBool : type, std::move(operands)});
}

NodeId Graph::where(NodeId condition, NodeId x, NodeId y) {
  const Type type = std::max(nodes_[x].type, nodes_[y].type);
  return add({Op::kWhere, type, {convert(condition, Type::kBool), convert(x, type), convert(y, type)}});
}

}  // namespace heddle::expression
