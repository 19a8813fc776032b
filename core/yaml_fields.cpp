#include <heddle/core/yaml_fields.h>

#include <algorithm>
#include <numeric>

namespace heddle::yaml {
namespace {

size_t edit_distance(const std::string& a, const std::string& b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j < row.size(); ++j) {
      diagonal = std::exchange(row[j], std::min({row[j] + 1, row[j - 1] + 1, diagonal + (letter == b[j - 1] ? 0 : 1)}));
    }
  }
  return row.back();
}

std::string listed(const std::vector<std::string>& known) {
  std::string all;
  for (const std::string& word : known) all += (all.empty() ? "" : ", ") + word;
  return " (valid: " + all + ")";
}

// A word that holds the other, as `dropout_p` holds `dropout`, is nearer than its edits say.
std::string suggestion(const std::string& word, const std::vector<std::string>& known) {
  if (known.empty()) return "";
  const auto distance = [&](const std::string& other) {
    const bool related = word.find(other) != std::string::npos || other.find(word) != std::string::npos;
    return edit_distance(word, other) * (related ? 1 : 3);
  };
  return "; did you mean '" + *std::ranges::min_element(known, {}, distance) + "'?" + listed(known);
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
  known_keys_.push_back(key);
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
