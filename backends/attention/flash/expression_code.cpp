#include <c10/util/StringUtil.h>
#include <heddle/backends/attention/flash/expression_code.h>
#include <heddle/cuda/attention/expressions/params.h>
#include <heddle/cuda/attention/prepass/block_lists.h>

#include <algorithm>
#include <array>
#include <bit>
#include <set>
#include <span>
#include <sstream>

namespace heddle::backends::flash {
namespace {

using expression::Graph;
using expression::Node;
using expression::NodeId;
using expression::Op;
using expression::Type;

std::string variable(NodeId id) { return c10::str('x', id); }

const char* type_name(Type type) { return std::array{"bool", "int", "float"}.at(static_cast<size_t>(type)); }

class CodeWriter {
 public:
  /// `graph` is the program's own, with the derivatives after it.
  CodeWriter(const expression::Program& program, const Graph& graph, std::vector<int> first_numbers,
             const Specialization& specialization)
      : graph_(graph),
        first_numbers_(std::move(first_numbers)),
        has_aligned_strips_(specialization.has_aligned_strips),
        is_exact_(graph.size(), specialization.is_float32) {
    // A comparison or a rounding turns an error in the last place into a jump, so what it reads is exact.
    if (program.keep) is_exact_[*program.keep] = true;
    for (NodeId id = program.graph.size() - 1; id >= 0; --id) {
      const Node& node = graph[id];
      const bool rounds = node.op == Op::kFloorDivide || node.op == Op::kModulo;
      for (const NodeId operand : node.operands) {
        if (is_exact_[id] || rounds || (graph[operand].type != Type::kReal && !is_min_or_max(node)))
          is_exact_[operand] = true;
      }
    }
  }

  /// Chooses the terms of `results` that a warp's lanes share: the largest costly ones that depend on one axis.
  void share_terms(const std::vector<NodeId>& results) {
    std::ignore = graph_.needed_for(results, [&](NodeId id) {
      if (std::ranges::count(terms_, id) > 0) return true;
      if (terms_.size() < cuda::attention::Expressions::kMaxSharedTerms && is_worth_sharing(id)) terms_.push_back(id);
      return std::ranges::count(terms_, id) > 0;
    });
  }

  [[nodiscard]] const std::vector<NodeId>& terms() const { return terms_; }

  /// Returns a function's body, which computes `result`.
  [[nodiscard]] std::string body(NodeId result) const { return body({result}, variable(result)); }

  /// Returns one that computes which entry a node reads.
  [[nodiscard]] std::string entry_body(const Node& load) const { return body(load.operands, entry(load)); }

  /// Returns the name of the Axis that some nodes depend on.
  [[nodiscard]] std::string_view axis(const std::vector<NodeId>& nodes) const {
    return is_uniform_in_strip(nodes) ? "kNone" : axis_of(needed(nodes));
  }

 private:
  [[nodiscard]] std::string_view axis_of(const std::vector<bool>& used) const {
    std::set<std::string_view> axes;
    for (NodeId id = 0; id < graph_.size(); ++id) {
      if (!used[id]) continue;
      if (graph_[id].op == Op::kScore || graph_[id].op == Op::kGradient) return "kBoth";
      if (graph_[id].op == Op::kKey) axes.insert("kKey");
      if (graph_[id].op == Op::kQuery) axes.insert("kQuery");
      if (is_distance(graph_[id])) axes.insert("kDiagonal");
    }
    if (axes.empty()) return "kNone";
    return axes.size() == 1 ? *axes.begin() : "kBoth";
  }

  /// Returns whether some nodes depend on the position, but only through the numbers of blocks that hold whole strips.
  [[nodiscard]] bool is_uniform_in_strip(const std::vector<NodeId>& nodes) const {
    const auto is_block_number = [&](NodeId id) {
      if (graph_[id].op != Op::kFloorDivide || graph_[id].type != Type::kInteger) return false;
      const Op position = graph_[graph_[id].operands[0]].op;
      const Node& size = graph_[graph_[id].operands[1]];
      return (position == Op::kQuery || position == Op::kKey) && size.op == Op::kConstant && size.number > 0 &&
             static_cast<int>(size.number) % cuda::attention::kStrip == 0;
    };
    return has_aligned_strips_ && axis_of(needed(nodes)) != "kNone" &&
           axis_of(graph_.needed_for(nodes, is_block_number)) == "kNone";
  }

  /// A term must save more than the shuffle that brings it.
  [[nodiscard]] bool is_worth_sharing(NodeId term) const {
    constexpr int kFewestNodes = 5;
    if (graph_[term].type != Type::kReal || axis_of(needed({term})) == "kNone" || axis({term}) == "kBoth") return false;
    return graph_[term].op == Op::kLoad || std::ranges::count(needed({term}), true) >= kFewestNodes;
  }

  [[nodiscard]] bool is_constant(NodeId id, double number) const {
    return graph_[id].op == Op::kConstant && graph_[id].number == number;
  }

  /// A minimum or a maximum compares, but has no jump.
  [[nodiscard]] bool is_min_or_max(const Node& node) const {
    return node.op == Op::kWhere && graph_[node.operands[0]].op == Op::kLess &&
           std::ranges::is_permutation(graph_[node.operands[0]].operands, std::span(node.operands).subspan(1));
  }

  /// Returns whether a node is j - i or i - j.
  [[nodiscard]] bool is_distance(const Node& node) const {
    return node.op == Op::kSubtract &&
           std::minmax({graph_[node.operands[0]].op, graph_[node.operands[1]].op}) == std::pair(Op::kQuery, Op::kKey);
  }

  [[nodiscard]] std::vector<bool> needed(const std::vector<NodeId>& results) const {
    return graph_.needed_for(results, [&](NodeId id) { return is_distance(graph_[id]); });
  }

  [[nodiscard]] std::string body(const std::vector<NodeId>& results, const std::string& returned) const {
    const std::vector<bool> used = needed(results);
    std::string text = "{\nusing namespace operations;\n";
    for (NodeId id = 0; id < graph_.size(); ++id) {
      if (!used[id]) continue;
      text += c10::str("const ", type_name(graph_[id].type), ' ', variable(id), " = ");
      if (const auto term = std::ranges::find(terms_, id); term != terms_.end()) {
        text += c10::str("at.has_terms ? at.terms[", term - terms_.begin(), "] : ");
      }
      text += value(id) + ";\n";
    }
    return text + "return " + returned + ";\n}";
  }

  [[nodiscard]] std::string entry(const Node& load) const {
    std::string text = c10::str("entry(at, ", first_numbers_.at(static_cast<size_t>(load.number)));
    for (const NodeId index : load.operands) text += ", " + variable(index);
    return text + ')';
  }

  /// Returns a sum as one FMA, if it adds a product and need not round as ATen does.
  [[nodiscard]] std::optional<std::string> fused_sum(NodeId id) const {
    const Node& sum = graph_[id];
    if (sum.type != Type::kReal || is_exact_[id]) return std::nullopt;
    for (const int side : {0, 1}) {
      const Node& product = graph_[sum.operands[side]];
      if (product.op != Op::kMultiply || std::ranges::count(terms_, sum.operands[side]) > 0) continue;
      return c10::str("fmaf(", variable(product.operands[0]), ", ", variable(product.operands[1]), ", ",
                      variable(sum.operands[1 - side]), ')');
    }
    return std::nullopt;
  }

  [[nodiscard]] std::string value(NodeId id) const {
    const Node& node = graph_[id];
    std::string x = node.operands.empty() ? "" : variable(node.operands.front());
    const std::string y = node.operands.empty() ? "" : variable(node.operands.back());
    const bool is_real = node.type == Type::kReal;
    const auto call = [&](const char* name) {
      return c10::str(name, '(', x, node.operands.size() > 1 ? ", " + y : "", ')');
    };
    const char* const precision = is_exact_[id] ? "Exact::" : "Fast::";
    const auto rounded = [&](const char* name) { return precision + call(name); };
    if (is_distance(node)) return graph_[node.operands[0]].op == Op::kKey ? "at.distance" : "-at.distance";
    // clang-format off
    switch (node.op) {
      case Op::kScore: return "s";
      case Op::kGradient: return "g";
      case Op::kBatch: return "at.b";
      case Op::kHead: return "at.h";
      case Op::kQuery: return "at.i";
      case Op::kKey: return "at.j";
      case Op::kQueryLength: return "at.query_length";
      case Op::kKeyLength: return "at.key_length";
      case Op::kConstant:
        if (!is_real) return c10::str(static_cast<int>(node.number));
        return c10::str("__int_as_float(", std::bit_cast<int>(static_cast<float>(node.number)), ')');
      case Op::kLoad: return (is_real ? "read_real(at, " : "read_integer(at, ") + entry(node) + ')';
      case Op::kConvert:
        return node.type == Type::kInteger && graph_[node.operands[0]].type == Type::kReal ? call("__float2int_rd") : x;
      case Op::kAdd: return fused_sum(id).value_or(call("add"));
      case Op::kSubtract: return call("subtract");
      case Op::kMultiply: return call("multiply");
      case Op::kDivide: return rounded("divide");
      case Op::kFloorDivide: return call("floor_divide");
      case Op::kModulo: return call("modulo");
      case Op::kPower:
        if (is_constant(node.operands[1], 1)) return x;
        if (is_constant(node.operands[1], 2)) return c10::str("multiply(", x, ", ", x, ')');
        if (is_constant(node.operands[1], 0.5)) return c10::str(precision, "sqrt(", x, ')');
        return is_real ? rounded("power") : call("power");
      case Op::kLess: return x + " < " + y;
      case Op::kLessEqual: return x + " <= " + y;
      case Op::kEqual: return x + " == " + y;
      case Op::kWhere: return c10::str(x, " ? ", variable(node.operands[1]), " : ", y);
      case Op::kAbs: return call("absolute");
      case Op::kExp: return rounded("exp");
      case Op::kExp2: return rounded("exp2");
      case Op::kLog: return rounded("log");
      case Op::kLog1p: return rounded("log1p");
      case Op::kSqrt: return rounded("sqrt");
      case Op::kTanh: return rounded("tanh");
      case Op::kSigmoid: return rounded("sigmoid");
    }
    // clang-format on
    throw std::logic_error("an expression has an unknown operation");
  }

  const Graph& graph_;
  std::vector<int> first_numbers_;
  bool has_aligned_strips_;
  std::vector<bool> is_exact_;
  std::vector<NodeId> terms_;
};

}  // namespace

std::vector<int> first_numbers(const expression::Source& source) {
  std::vector<int> firsts{0};
  for (const expression::Declaration& tensor : source.tensors) firsts.push_back(firsts.back() + 1 + tensor.rank);
  return firsts;
}

std::string generate_code(const Specialization& specialization) {
  const auto source = expression::Source::from_string(specialization.source);
  const expression::Program program = expression::compile(source);
  Graph graph = program.graph;
  const NodeId input = graph.add({Op::kScore, Type::kReal});
  const NodeId score = program.score.value_or(input);
  const NodeId keep = program.keep.value_or(graph.constant(1, Type::kBool));
  std::map<NodeId, NodeId> gradients = expression::differentiate(graph, score);
  const NodeId grad_score = gradients.contains(input) ? gradients[input] : graph.constant(0);
  gradients.erase(input);
  if (!specialization.sums_tables) gradients.clear();

  CodeWriter writer(program, graph, first_numbers(source), specialization);
  writer.share_terms({score});
  if (specialization.has_aligned_strips) {
    for (const auto& [load, gradient] : gradients) writer.share_terms({gradient});
  }
  const auto is_uniform = [&](const std::vector<NodeId>& nodes) { return writer.axis(nodes) == "kNone"; };
  const bool has_block_gates =
      specialization.has_aligned_strips && program.score && !program.keep && !specialization.has_other_rules &&
      std::ranges::all_of(writer.terms(), [&](NodeId term) { return is_uniform({term}); }) &&
      std::ranges::all_of(gradients, [&](const auto& read) { return is_uniform(graph[read.first].operands); });
  std::ostringstream code;
  code << "#pragma once\n#include <heddle/cuda/attention/expressions/operations.cuh>\n"
       << "namespace heddle::cuda::attention {\nstruct Generated {\n";
  for (const auto& [name, holds] : {std::pair{"kHasScore", program.score.has_value()},
                                    {"kHasKeep", program.keep.has_value()},
                                    {"kHasSlope", graph[grad_score].op != Op::kGradient},
                                    {"kHasOtherRules", specialization.has_other_rules || !program.score},
                                    {"kSumsTables", !gradients.empty()},
                                    {"kHasBlockGates", has_block_gates},
                                    {"kSumsExactly", specialization.sums_exactly}}) {
    code << "static constexpr bool " << name << " = " << holds << ";\n";
  }
  code << "HEDDLE_DEVICE static float score(const Point& at, float s) " << writer.body(score)
       << "\nHEDDLE_DEVICE static bool keep(const Point& at) " << writer.body(keep)
       << "\nHEDDLE_DEVICE static float gradient(const Point& at, float s, float g) " << writer.body(grad_score)
       << "\ntemplate <typename Visit> HEDDLE_DEVICE static void for_each_shared_term(Visit visit) {\n";
  constexpr const char* kInlined = " __attribute__((always_inline)) ";
  for (int number = 0; const NodeId term : writer.terms()) {
    code << "visit(Along<Axis::" << writer.axis({term}) << ">(), " << number++ << ", [](const Point& at)" << kInlined
         << writer.body(term) << ");\n";
  }
  code << "}\ntemplate <typename Visit> HEDDLE_DEVICE static void for_each_table_read(Visit visit) {\n";
  for (const auto& [load, gradient] : gradients) {
    code << "visit(Along<Axis::" << writer.axis(graph[load].operands) << ">(), [](const Point& at, float s)" << kInlined
         << writer.entry_body(graph[load]) << ", [](const Point& at, float s, float g)" << kInlined
         << writer.body(gradient) << ");\n";
  }
  return code.str() + "}\n};\n}\n";
}

}  // namespace heddle::backends::flash
