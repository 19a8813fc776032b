#include <ATen/ExpandUtils.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros_like.h>
#include <heddle/backends/attention/aten/expressions.h>

namespace heddle::backends {
namespace {

using expression::NodeId;
using expression::Op;
using expression::Type;

// A processor traps on an integer divisor of 0, and on -1 under the lowest integer.
at::Tensor divide_down(Op op, const at::Tensor& x, const at::Tensor& y) {
  if (x.is_floating_point()) return op == Op::kModulo ? x.remainder(y) : x.detach().div(y.detach(), "floor");
  const at::Tensor traps = (y == 0) | (y == -1);
  const at::Tensor safe = at::where(traps, 1, y);
  return op == Op::kModulo ? x.remainder(safe) : at::where(traps, x * y, x.div(safe, "floor"));
}

// CUDA's pow can miss by two units in the last place, so that 9 ** 1.5 would round down to 26.
at::Tensor power(const at::Tensor& x, const at::Tensor& y) {
  if (!x.is_cuda() || !x.is_floating_point()) return x.pow(y);
  const at::Tensor rough = x.to(at::kDouble).pow(y.to(at::kDouble));
  const at::Tensor miss = (rough.round() - rough).detach();
  return (rough + at::where(miss.abs() < rough.abs() * 0x1p-50, miss, 0)).to(x.scalar_type());
}

at::Tensor round_down(const at::Tensor& real) {
  return real.detach().nan_to_num().clamp(INT32_MIN, INT32_MAX).floor().to(at::kLong);
}

}  // namespace

ExpressionValues::ExpressionValues(const AttentionCall& call, Coordinates coordinates)
    : reals_(call.query.options().dtype(accumulation_type(call.query))),
      real_tables_(call.tables),
      integer_tables_(call.expressions.integer_tables),
      coordinates_(std::move(coordinates)) {
  const auto source = expression::Source::from_string(call.expressions.source);
  program_ = expression::compile(source);
  std::array<c10::SymInt, 2> ends{0, 0};
  c10::SymIntArrayRef sizes = call.expressions.table_sizes;
  for (const expression::Declaration& tensor : source.tensors) {
    c10::SymInt& end = ends[tensor.type == Type::kReal ? 1 : 0];
    tables_.push_back({end, sizes.slice(0, tensor.rank).vec()});
    sizes = sizes.slice(tensor.rank);
    c10::SymInt count = 1;
    for (const c10::SymInt& size : tables_.back().sizes) count *= size;
    end += count;
  }
}

at::Tensor ExpressionValues::hidden() { return program_.keep ? ~value_of(*program_.keep) : at::Tensor(); }

// The result need not depend on the scores, nor have all their axes. This choice gives it both.
at::Tensor ExpressionValues::replace(const at::Tensor& scores) {
  if (!program_.score) return scores;
  scores_ = scores;
  return at::where(at::scalar_tensor(1, reals_.dtype(at::kBool)), value_of(*program_.score), scores).contiguous();
}

ExpressionValues::Gradients ExpressionValues::differentiate(const at::Tensor& gradient, bool needs_tables) {
  if (!program_.score) return {gradient};
  gradient_ = gradient;
  Gradients gradients;
  for (const auto& [source, result] : expression::differentiate(program_.graph, *program_.score)) {
    const expression::Node& node = program_.graph[source];
    if (node.op == Op::kScore) {
      gradients.scores = value_of(result);
    } else if (needs_tables) {
      const at::Tensor places = places_of(node);
      gradients.places_and_values.emplace_back(places.flatten(),
                                               at::sum_to(value_of(result), places.sizes()).flatten());
    }
  }
  if (!gradients.scores.defined()) gradients.scores = at::zeros_like(gradient);
  return gradients;
}

at::Tensor ExpressionValues::value_of(NodeId result) {
  const expression::Graph& graph = program_.graph;
  values_.resize(graph.size());
  const std::vector<bool> is_needed = graph.needed_for({result}, [&](NodeId id) { return values_[id].defined(); });
  for (NodeId id = 0; id <= result; ++id) {
    if (is_needed[id] && !values_[id].defined()) values_[id] = compute(graph[id]);
  }
  return values_[result];
}

at::Tensor ExpressionValues::places_of(const expression::Node& load) const {
  const Table& table = tables_.at(static_cast<size_t>(load.number));
  at::Tensor places = at::scalar_tensor(0, reals_.dtype(at::kLong));
  for (size_t axis = 0; axis < table.sizes.size(); ++axis) {
    places = places * table.sizes[axis] + values_[load.operands[axis]].clamp(0, table.sizes[axis] - 1);
  }
  return places + table.offset;
}

at::Tensor ExpressionValues::compute(const expression::Node& node) const {
  const at::ScalarType type =
      std::array{at::kBool, at::kLong, reals_.dtype().toScalarType()}.at(static_cast<size_t>(node.type));
  const at::Tensor x = node.operands.empty() ? at::Tensor() : values_[node.operands.front()];
  const at::Tensor y = node.operands.empty() ? at::Tensor() : values_[node.operands.back()];
  // clang-format off
  switch (node.op) {
    case Op::kScore: return scores_;
    case Op::kGradient: return gradient_;
    case Op::kConstant: return at::scalar_tensor(node.number, reals_.dtype(at::kDouble)).to(type);
    case Op::kLoad: {
      const at::Tensor places = places_of(node);
      const at::Tensor& all = node.type == Type::kReal ? real_tables_ : integer_tables_;
      return all.index_select(0, places.flatten()).view_as(places).to(type);
    }
    case Op::kConvert: return x.is_floating_point() && node.type == Type::kInteger ? round_down(x) : x.to(type);
    case Op::kAdd: return x + y;
    case Op::kSubtract: return x - y;
    case Op::kMultiply: return x * y;
    case Op::kDivide: return x / y;
    case Op::kFloorDivide:
    case Op::kModulo: return divide_down(node.op, x, y);
    case Op::kPower: return power(x, y);
    case Op::kLess: return x < y;
    case Op::kLessEqual: return x <= y;
    case Op::kEqual: return x == y;
    case Op::kWhere: return at::where(x, values_[node.operands[1]], y);
    case Op::kAbs: return x.abs();
    case Op::kExp: return x.exp();
    case Op::kExp2: return x.exp2();
    case Op::kLog: return x.log();
    case Op::kLog1p: return x.log1p();
    case Op::kSqrt: return x.sqrt();
    case Op::kTanh: return x.tanh();
    case Op::kSigmoid: return x.sigmoid();
    default: return coordinates_.at(static_cast<size_t>(node.op) - static_cast<size_t>(Op::kBatch));
  }
  // clang-format on
}

}  // namespace heddle::backends
