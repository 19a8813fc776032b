#pragma once

// Binds a struct to a YAML map. One description serves reading and writing, so the two cannot drift apart:
//
//   const auto describe = [&](yaml::Fields& fields) {
//     fields.required("steps", config.steps);
//     fields.check(config.steps > 0, "steps", "must be positive");
//     fields.choice("precision", config.precision, {"float32", "bfloat16"});
//     fields.section("data", [&](yaml::Fields& data) { data.optional("path", config.path); });
//   };
//   yaml::read(yaml::load("run.yaml"), describe);
//   std::cout << yaml::write(describe).dump();

#include <heddle/core/api.h>
#include <heddle/core/yaml.h>

#include <algorithm>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace heddle::yaml {

class Fields;
using Description = std::function<void(Fields&)>;

/// Fills the described values from `map`. Throws Error for an unknown key (suggesting a similar one, if there is one),
/// a value of the wrong type, a missing required key or a failed check.
HEDDLE_API void read(const Node& map, const Description& describe);

/// Reads only the map's required `key`, which must be one of `choices`. Use it for a key such as `type`, which decides
/// how the other keys are read.
HEDDLE_API std::string read_choice(const Node& map, const std::string& key, const std::vector<std::string>& choices);

/// The described values as a map, in the order of their description.
HEDDLE_API Node write(const Description& describe);

/// The keys of one map. A value is a bool, int64_t, double, std::string or Node (taken as it is), or a std::vector or
/// std::optional of one. An empty optional is `null`.
class HEDDLE_API Fields {
 public:
  /// A key that may be left out, which leaves `value` as it was.
  template <typename T>
  void optional(const std::string& key, T& value) {
    if (!is_reading()) return written_.set(key, encode(value));
    if (const Node* node = take(key)) decode(*node, value);
  }

  template <typename T>
  void required(const std::string& key, T& value) {
    optional(key, value);
    if (is_reading() && !has(key)) defer(key, "the key '" + key + "' is missing");
  }

  /// An optional key whose value is one of `choices`.
  void choice(const std::string& key, std::string& value, const std::vector<std::string>& choices);

  /// An optional key for an enum, or for a std::optional of one. `names` spells the enum's values in their order.
  template <typename Enum>
    requires std::is_enum_v<Enum>
  void choice(const std::string& key, Enum& value, const std::vector<std::string>& names) {
    std::string name = names.at(static_cast<size_t>(value));
    choice(key, name, names);
    value = static_cast<Enum>(std::ranges::find(names, name) - names.begin());
  }
  template <typename Enum>
  void choice(const std::string& key, std::optional<Enum>& value, const std::vector<std::string>& names) {
    if (is_set(key, value) && value) choice(key, *value, names);
  }

  /// A nested map. One that is left out reads as empty.
  void section(const std::string& key, const Description& describe);

  /// A nested map that is `null` when `value` is empty, and that may be left out. `bind(fields, *value)` describes it.
  template <typename T, typename Bind>
  void optional_section(const std::string& key, std::optional<T>& value, Bind bind) {
    if (Node absent; is_reading() && !has(key)) return optional(key, absent);
    if (is_set(key, value) && value) section(key, [&](Fields& fields) { bind(fields, *value); });
  }
  /// A nested map that may be `null` or left out, and that the type's own `describe` binds.
  template <typename T>
  void optional_section(const std::string& key, std::optional<T>& value) {
    optional_section(key, value, [](Fields& fields, T& options) { describe(fields, options); });
  }

  /// Unless `holds` is true, makes the read fail with `message` at `key`'s line. Unknown keys are reported first, since
  /// they are often the cause.
  void check(bool holds, const std::string& key, const std::string& message);

  [[nodiscard]] bool is_reading() const { return source_ != nullptr; }
  /// Whether the map being read has the key.
  [[nodiscard]] bool has(const std::string& key) const { return is_reading() && source_->find(key) != nullptr; }

 private:
  friend void read(const Node& map, const Description& describe);
  friend Node write(const Description& describe);

  explicit Fields(const Node* source) : source_(source) {}

  /// Makes `value` empty or not, as the map being read says. An empty one is then described in full.
  template <typename T>
  bool is_set(const std::string& key, std::optional<T>& value) {
    if (has(key) && source_->find(key)->kind() == Node::Kind::kNull) {
      value.reset();
    } else if (has(key) && !value) {
      value.emplace();
    }
    if (Node null; !value) optional(key, null);
    return value.has_value();
  }

  const Node* take(const std::string& key);
  void defer(const std::string& key, const std::string& message);
  void reject_unknown_keys() const;

  static void decode(const Node& node, bool& value) { value = node.as_bool(); }
  static void decode(const Node& node, int64_t& value) { value = node.as_integer(); }
  static void decode(const Node& node, double& value) { value = node.as_number(); }
  static void decode(const Node& node, std::string& value) { value = node.as_string(); }
  static void decode(const Node& node, Node& value) { value = node; }
  template <typename T>
  static void decode(const Node& node, std::optional<T>& value) {
    value.reset();
    if (node.kind() != Node::Kind::kNull) decode(node, value.emplace());
  }
  template <typename T>
  static void decode(const Node& node, std::vector<T>& values) {
    if (node.kind() != Node::Kind::kList) node.fail("expected a list, such as [a, b]");
    values.clear();
    for (const Node& item : node.children()) {
      T value{};
      decode(item, value);
      values.push_back(std::move(value));
    }
  }

  static Node encode(const Node& value) { return value; }
  template <typename T>
  static Node encode(const T& value) {
    return Node::of(value);
  }
  template <typename T>
  static Node encode(const std::optional<T>& value) {
    return value ? encode(*value) : Node();
  }
  template <typename T>
  static Node encode(const std::vector<T>& values) {
    Node list(Node::Kind::kList);
    for (const T& value : values) list.append(encode(value));
    return list;
  }

  const Node* source_;  ///< null while writing
  Node written_{Node::Kind::kMap};
  std::vector<std::string> known_keys_;
  std::optional<std::pair<Node, std::string>> first_fault_;
};

}  // namespace heddle::yaml
