// Each rule's keys, and what makes their values valid.

#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>
#include <heddle/core/block_pattern.h>

#include <algorithm>
#include <functional>

namespace heddle::patterns {
namespace {

using Kind = yaml::Node::Kind;

constexpr int64_t kMaxCount = 1 << 24;  // keeps sums and products from overflowing
constexpr int64_t kMaxAxes = 4;

std::string range_from(int64_t lowest) { return "in [" + std::to_string(lowest) + ", 2^24]"; }

void count(yaml::Fields& fields, const std::string& key, int64_t& value, int64_t lowest) {
  fields.optional(key, value);
  fields.check(value >= lowest && value <= kMaxCount, key,
               "must be " + range_from(lowest) + ", but is " + std::to_string(value));
}

void counts(yaml::Fields& fields, const std::string& key, std::vector<int64_t>& values, int64_t lowest) {
  fields.optional(key, values);
  fields.check(std::ranges::all_of(values, [&](int64_t value) { return value >= lowest && value <= kMaxCount; }), key,
               "must all be " + range_from(lowest));
}

template <typename Windowed>
void describe_window(yaml::Fields& fields, Windowed& rule) {
  count(fields, "num_sliding_window_blocks", rule.num_sliding_window_blocks, 1);
}

template <typename WithGlobals>
void describe_globals(yaml::Fields& fields, WithGlobals& rule) {
  const std::vector<int64_t>& ends = rule.global_block_end_indices;
  counts(fields, "global_block_indices", rule.global_block_indices, 0);
  counts(fields, "global_block_end_indices", rule.global_block_end_indices, 1);
  fields.check(ends.empty() || std::ranges::equal(rule.global_block_indices, ends, std::less()),
               "global_block_end_indices", "must have a larger entry for each of global_block_indices");
}

yaml::Node grid_to_yaml(const at::Tensor& grid) {
  if (grid.dim() == 1) {
    std::string row;
    const bool* const entries = grid.const_data_ptr<bool>();
    for (int64_t i = 0; i < grid.size(0); ++i) row += entries[i] ? 'x' : '.';
    return yaml::Node::of(row);
  }
  yaml::Node list(Kind::kList);
  for (const at::Tensor& part : grid.unbind()) list.append(grid_to_yaml(part));
  return list;
}

bool is_drawn_row(const yaml::Node& node) {
  return node.kind() == Kind::kScalar && node.as_string().find_first_not_of("x.") == std::string::npos;
}

at::Tensor grid_from_yaml(const yaml::Node& node) {
  std::vector<uint8_t> row;
  if (is_drawn_row(node)) {
    for (const char entry : node.as_string()) row.push_back(entry == 'x' ? 1 : 0);
    return at::tensor(row);
  }
  const std::vector<yaml::Node>& items = node.children();
  if (node.kind() != Kind::kList || items.empty()) node.fail("expected rows, such as [1, 1, 0] or xx.");
  if (items[0].kind() == Kind::kScalar && !is_drawn_row(items[0])) {
    for (const yaml::Node& item : items) {
      if (item.as_string() != "0" && item.as_string() != "1") item.fail("expected 0 or 1, or a row such as xx.");
      row.push_back(item.as_string() == "1" ? 1 : 0);
    }
    return at::tensor(row);
  }
  std::vector<at::Tensor> parts;
  for (const yaml::Node& item : items) {
    parts.push_back(grid_from_yaml(item));
    if (parts.back().sizes() != parts[0].sizes()) {
      item.fail(c10::str("its size is ", parts.back().sizes(), ", but the first one's is ", parts[0].sizes()));
    }
  }
  return at::stack(parts);
}

void describe_grid(yaml::Fields& fields, const std::string& key, at::Tensor& grid) {
  yaml::Node node;
  if (!fields.is_reading() && grid.defined() && grid.dim() > 0) node = grid_to_yaml(grid.ne(0).cpu().contiguous());
  fields.required(key, node);
  if (!fields.has(key)) return;
  grid = grid_from_yaml(node).ne(0);
  fields.check(grid.dim() >= 2 && grid.dim() <= kMaxAxes, key,
               c10::str("must have rows and columns, after optional batch and head axes, but is ", grid.sizes()));
}

void describe_rule(yaml::Fields& /*fields*/, Dense& /*rule*/) {}

void describe_rule(yaml::Fields& fields, SlidingWindow& rule) { describe_window(fields, rule); }

void describe_rule(yaml::Fields& fields, Strided& rule) {
  describe_window(fields, rule);
  count(fields, "stride", rule.stride, 1);
}

void describe_rule(yaml::Fields& fields, Fixed& rule) {
  count(fields, "num_local_blocks", rule.num_local_blocks, 1);
  count(fields, "num_global_blocks", rule.num_global_blocks, 0);
  fields.optional("horizontal_global_attention", rule.horizontal_global_attention);
  count(fields, "num_different_global_patterns", rule.num_different_global_patterns, 1);
  fields.check(
      rule.num_global_blocks <= rule.num_local_blocks / std::max<int64_t>(rule.num_different_global_patterns, 1),
      "num_global_blocks", "times num_different_global_patterns must not exceed num_local_blocks");
}

void describe_rule(yaml::Fields& fields, Variable& rule) {
  counts(fields, "local_window_blocks", rule.local_window_blocks, 1);
  fields.check(!rule.local_window_blocks.empty(), "local_window_blocks", "must not be empty");
  describe_globals(fields, rule);
  fields.optional("horizontal_global_attention", rule.horizontal_global_attention);
  count(fields, "num_random_blocks", rule.num_random_blocks, 0);
}

void describe_rule(yaml::Fields& fields, BigBird& rule) {
  describe_window(fields, rule);
  count(fields, "num_global_blocks", rule.num_global_blocks, 0);
  count(fields, "num_random_blocks", rule.num_random_blocks, 0);
}

void describe_rule(yaml::Fields& fields, Longformer& rule) {
  describe_window(fields, rule);
  describe_globals(fields, rule);
}

void describe_rule(yaml::Fields& fields, Neighborhood& rule) {
  count(fields, "width", rule.width, 1);
  count(fields, "radius", rule.radius, 0);
}

void describe_rule(yaml::Fields& fields, TokenMask& rule) { describe_grid(fields, "mask", rule.mask); }

void describe_rule(yaml::Fields& fields, Literal& rule) { describe_grid(fields, "layout", rule.layout); }

void describe_rule(yaml::Fields& fields, TopK& rule) { count(fields, "k", rule.k, 1); }

void describe_rule(yaml::Fields& fields, Union& rule) {
  std::vector<yaml::Node> nodes(rule.patterns.size());
  const auto description = [&](size_t i) {
    return [&rule, i](yaml::Fields& member) { describe(member, rule.patterns[i]); };
  };
  for (size_t i = 0; i < rule.patterns.size(); ++i) nodes[i] = yaml::write(description(i));
  fields.optional("patterns", nodes);
  fields.check(!nodes.empty(), "patterns", "must list at least one pattern");
  if (!fields.has("patterns")) return;
  rule.patterns.assign(nodes.size(), {});
  for (size_t i = 0; i < nodes.size(); ++i) yaml::read(nodes[i], description(i));
}

// A rule that stays the same keeps its values.
template <typename... Rules>
void describe_type(yaml::Fields& fields, std::variant<Rules...>& rule) {
  const std::string current = std::visit([](const auto& held) { return held.kType; }, rule);
  std::string type = current;
  fields.choice("type", type, {Rules::kType...});
  fields.check(fields.has("type"), "type", "must name a pattern, such as bigbird");
  if (type != current) ((type == Rules::kType ? void(rule = Rules{}) : void()), ...);
}

}  // namespace
}  // namespace heddle::patterns

void heddle::describe(yaml::Fields& fields, BlockPattern& pattern) {
  patterns::describe_type(fields, pattern.rule);
  std::visit([&](auto& rule) { patterns::describe_rule(fields, rule); }, pattern.rule);
  std::string attention = pattern.unidirectional ? "unidirectional" : "bidirectional";
  fields.choice("attention", attention, {"bidirectional", "unidirectional"});
  pattern.unidirectional = attention == "unidirectional";
  fields.optional("different_layout_per_head", pattern.different_layout_per_head);
  fields.optional("seed", pattern.seed);
}
