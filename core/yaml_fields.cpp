#include <heddle/core/yaml_fields.h>

#include <algorithm>
#include <numeric>
#include <tuple>

namespace heddle::yaml {
namespace {

// Counts insertions, deletions, replacements, and swaps of two neighbouring letters.
size_t edit_distance(const std::string& a, const std::string& b) {
  std::vector<size_t> before_last;
  std::vector<size_t> last;
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (size_t i = 1; i <= a.size(); ++i) {
    before_last = std::exchange(last, row);
    row[0] = i;
    for (size_t j = 1; j <= b.size(); ++j) {
      row[j] = std::min({last[j] + 1, row[j - 1] + 1, last[j - 1] + (a[i - 1] == b[j - 1] ? 0 : 1)});
      const bool is_swap = i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1];
      if (is_swap) row[j] = std::min(row[j], before_last[j - 2] + 1);
    }
  }
  return row.back();
}

// Two words are near if one is a slip for the other, or a short form of it: `causal` of `is_causal`, and `bf16` of
// `bfloat16`. A short form is a prefix, or keeps half of the letters, with the first of them or as an unbroken run.
bool are_near(const std::string& a, const std::string& b) {
  const auto& [shorter, longer] = a.size() <= b.size() ? std::tie(a, b) : std::tie(b, a);
  const size_t distance = edit_distance(a, b);
  const bool is_short_form = distance == longer.size() - shorter.size() && 2 * shorter.size() >= longer.size() &&
                             (shorter[0] == longer[0] || longer.find(shorter) != std::string::npos);
  const bool is_prefix = shorter.size() >= 3 && longer.starts_with(shorter);
  return 3 * distance <= longer.size() || is_short_form || is_prefix;
}

std::string in_lower_case(std::string word) {
  for (char& letter : word) {
    if (letter >= 'A' && letter <= 'Z') letter = static_cast<char>(letter - 'A' + 'a');
  }
  return word;
}

std::string listed(const std::vector<std::string>& known) {
  std::string all;
  for (const std::string& word : known) all += (all.empty() ? "" : ", ") + word;
  return " (valid: " + all + ")";
}

std::string suggestion(const std::string& word, const std::vector<std::string>& known) {
  if (known.empty()) return "";
  const std::string typed = in_lower_case(word);
  std::vector<std::string> near = known;
  std::erase_if(near, [&](const std::string& other) { return !are_near(typed, in_lower_case(other)); });
  if (near.empty()) return listed(known);
  const auto distance = [&](const std::string& other) { return edit_distance(typed, in_lower_case(other)); };
  return "; did you mean '" + *std::ranges::min_element(near, {}, distance) + "'?" + listed(known);
}

}  // namespace

void read(const Node& map, const Description& describe) {
  if (map.kind() != Node::Kind::kMap && map.kind() != Node::Kind::kNull) {
    map.fail("expected a map of 'key: value' lines");
  }
  Fields fields(&map);
  describe(fields);
  fields.reject_unknown_keys();
  if (fields.first_fault_) fields.first_fault_->first.fail(fields.first_fault_->second);
}

std::string read_choice(const Node& map, const std::string& key, const std::vector<std::string>& choices) {
  const Node* node = map.find(key);
  if (node == nullptr) map.fail("the key '" + key + "' is missing" + listed(choices));
  std::string value = node->as_string();
  if (std::ranges::find(choices, value) == choices.end()) {
    node->fail("unknown value '" + value + "'" + suggestion(value, choices));
  }
  return value;
}

Node write(const Description& describe) {
  Fields fields(nullptr);
  describe(fields);
  return std::move(fields.written_);
}

void Fields::choice(const std::string& key, std::string& value, const std::vector<std::string>& choices) {
  optional(key, value);
  if (has(key)) read_choice(*source_, key, choices);
}

void Fields::section(const std::string& key, const Description& describe) {
  if (!is_reading()) return written_.set(key, write(describe));
  if (const Node* node = take(key)) return read(*node, describe);
  // An empty section in the right place, so that its faults name it.
  Node parent = *source_;
  parent.set(key, source_->emptied());
  read(*parent.find(key), describe);
}

void Fields::check(bool holds, const std::string& key, const std::string& message) {
  if (is_reading() && !holds) defer(key, has(key) ? message : key + " " + message);
}

const Node* Fields::take(const std::string& key) {
  if (std::ranges::count(known_keys_, key) == 0) known_keys_.push_back(key);
  return source_->find(key);
}

void Fields::defer(const std::string& key, const std::string& message) {
  if (!first_fault_) first_fault_.emplace(has(key) ? *source_->find(key) : source_->emptied(), message);
}

void Fields::reject_unknown_keys() const {
  for (const Node& child : source_->children()) {
    if (std::ranges::find(known_keys_, child.key()) == known_keys_.end()) {
      child.fail("unknown key" + suggestion(child.key(), known_keys_));
    }
  }
}

}  // namespace heddle::yaml
