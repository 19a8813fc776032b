// Builds a tree from yaml-cpp's events. Its own tree keeps duplicate keys, and expands no merges.

#include <heddle/core/files.h>
#include <heddle/core/yaml.h>
#include <heddle/core/yaml/text.h>
#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/exceptions.h>
#include <yaml-cpp/mark.h>
#include <yaml-cpp/parser.h>

#include <algorithm>
#include <map>
#include <optional>
#include <set>
#include <sstream>
#include <utility>

namespace heddle::yaml {

constexpr size_t kNone = std::string_view::npos;

// The text of a document, for the faults that yaml-cpp lets through or words badly.
class Source {
 public:
  Source(std::string name, std::string text) : name_(std::move(name)), text_(std::move(text)) {}

  [[nodiscard]] const std::string& text() const { return text_; }
  [[nodiscard]] std::string at(const YAML::Mark& mark) const {
    return name_ + ":" + std::to_string(std::max(mark.line, 0) + 1);
  }
  [[noreturn]] void fail(const YAML::Mark& mark, const std::string& message) const {
    throw Error(at(mark) + ": " + message);
  }

  void reject_tabs(const YAML::Mark& mark) const {
    if (indentation(line_start(mark)).find('\t') != kNone) {
      fail(mark, "a tab is used as indentation; YAML needs spaces");
    }
  }

  /// What text copied from a web page or a chat brings along. Only for a document that has failed to parse.
  void reject_pasted_marks() const {
    constexpr const char* kSpace = "a no-break space (U+00A0) stands where YAML needs a plain one";
    const std::string lines = '\n' + text_;
    for (const auto& [marks, message] : {std::pair{":\u00A0", kSpace},
                                         {"\n\u00A0", kSpace},
                                         {"\n```", "a Markdown fence is no part of YAML; remove the lines of ```"}}) {
      if (const size_t found = lines.find(marks); found != kNone) {
        const auto line = std::ranges::count(std::string_view(lines).substr(0, found + 1), '\n');
        throw Error(name_ + ":" + std::to_string(line) + ": " + message);
      }
    }
  }

  /// A quote that is never closed runs to the next one or to the end, and takes the keys on the way for text.
  void reject_open_quote(const YAML::Mark& mark) const {
    size_t position = offset(mark);
    if (text_[position] == '&') position = text_.find_first_not_of(" \n", text_.find_first_of(" \n", position));
    if (position == kNone || (text_[position] != '"' && text_[position] != '\'')) return;
    const char quote = text_[position];
    while (++position < text_.size()) {
      const char c = text_[position];
      const bool escaped = quote == '"' ? c == '\\' : c == quote && text_[position + 1] == quote;
      if (c == quote && !escaped) return;
      if (c == '\n' && opens_a_key(position + 1, indentation(line_start(mark)).size())) break;
      if (escaped) ++position;
    }
    fail(mark, "the quote that opens here is not closed");
  }

 private:
  [[nodiscard]] size_t offset(const YAML::Mark& mark) const {
    return std::min<size_t>(std::max(mark.pos, 0), text_.size());
  }
  [[nodiscard]] size_t line_start(const YAML::Mark& mark) const {
    return offset(mark) - std::min<size_t>(std::max(mark.column, 0), offset(mark));
  }

  [[nodiscard]] std::string_view indentation(size_t start) const {
    const std::string_view line = std::string_view(text_).substr(start);
    return line.substr(0, line.find_first_not_of(" \t"));
  }

  [[nodiscard]] bool opens_a_key(size_t start, size_t max_indentation) const {
    const size_t depth = indentation(start).size();
    const size_t end = text_.find_first_of(": \n", start + depth);
    return depth <= max_indentation && end != kNone && text_[end] == ':';
  }

  std::string name_;
  std::string text_;
};

class TreeBuilder final : public YAML::EventHandler {
 public:
  explicit TreeBuilder(const Source& source) : source_(source) {}

  Node take_root() {
    root_.place("");
    return std::move(root_);
  }

  void OnDocumentStart(const YAML::Mark& /*mark*/) override { ++documents_; }
  void OnDocumentEnd() override {}
  void OnNull(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    add({located(Node(), mark, "?")}, mark, anchor);
  }

  void OnAlias(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    const auto found = anchors_.find(anchor);
    if (found == anchors_.end()) source_.fail(mark, "an alias refers to the value that holds it");
    charge(found->second, mark);
    add(found->second, mark, YAML::NullAnchor);
  }

  void OnScalar(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                const std::string& text) override {
    if (tag == "!") source_.reject_open_quote(mark);
    add({located(tag == "!" ? Node::of(text) : Node::plain(text), mark, tag), kNodeBytes + text.size()}, mark, anchor);
  }

  void OnSequenceStart(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                       YAML::EmitterStyle::value style) override {
    open(Node::Kind::kList, mark, tag, anchor, style);
  }
  void OnMapStart(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                  YAML::EmitterStyle::value style) override {
    open(Node::Kind::kMap, mark, tag, anchor, style);
  }
  void OnSequenceEnd() override { close(); }
  void OnMapEnd() override { close(); }

 private:
  static constexpr size_t kNodeBytes = 256;
  static constexpr size_t kMaxCopiedBytes = size_t{64} << 20U;
  static constexpr size_t kMaxKeyLength = 128;

  struct Value {
    Node node;
    size_t bytes = kNodeBytes;  ///< roughly what a copy takes
    int height = 0;
  };

  struct Collection {
    Value value;
    YAML::Mark mark;
    YAML::anchor_t anchor = YAML::NullAnchor;
    bool is_block = false;
    std::optional<Node> key;  ///< that waits for its value
    std::set<std::string> keys;
    std::vector<Node> merged;
  };

  [[nodiscard]] Node located(Node node, const YAML::Mark& mark, const std::string& tag) const {
    if (tag != "?" && tag != "!") source_.fail(mark, "tags such as '" + tag + "' are not supported");
    node.source_ = source_.at(mark);
    return node;
  }

  void charge(const Value& copied, const YAML::Mark& mark) {
    copied_bytes_ += copied.bytes;
    if (copied_bytes_ > kMaxCopiedBytes) source_.fail(mark, "anchors and aliases expand to more than 64 MiB");
    check_depth(copied.height, mark);
  }

  void check_depth(int height, const YAML::Mark& mark) const {
    if (static_cast<int>(open_.size()) + height > kMaxDepth) {
      source_.fail(mark, "nested deeper than " + std::to_string(kMaxDepth) + " levels");
    }
  }

  void open(Node::Kind kind, const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
            YAML::EmitterStyle::value style) {
    check_depth(1, mark);
    open_.push_back({.value = {located(Node(kind), mark, tag), kNodeBytes, 1},
                     .mark = mark,
                     .anchor = anchor,
                     .is_block = style == YAML::EmitterStyle::Block});
  }

  void close() {
    Collection done = std::move(open_.back());
    open_.pop_back();
    // A map's own keys win over merged ones, and an earlier merge over a later.
    for (Node& map : done.merged) {
      if (map.kind_ != Node::Kind::kMap) source_.fail(done.mark, "'<<' takes a map or a list of maps");
      for (Node& child : map.children_) {
        if (done.keys.insert(child.key_).second) done.value.node.children_.push_back(std::move(child));
      }
    }
    add(std::move(done.value), done.mark, done.anchor);
  }

  void add(Value value, const YAML::Mark& mark, YAML::anchor_t anchor) {
    if (documents_ > 1 && value.node.kind_ != Node::Kind::kNull) {
      source_.fail(mark, "a second document starts here; a file holds one");
    }
    if (anchor != YAML::NullAnchor) {
      charge(value, mark);
      anchors_[anchor] = value;
    }
    if (open_.empty()) {
      if (documents_ == 1) root_ = std::move(value.node);
      return;
    }
    Collection& parent = open_.back();
    parent.value.bytes += value.bytes;
    parent.value.height = std::max(parent.value.height, value.height + 1);
    if (parent.value.node.kind_ == Node::Kind::kList) {
      value.node.key_.clear();
      parent.value.node.children_.push_back(std::move(value.node));
    } else if (auto key = std::exchange(parent.key, std::nullopt)) {
      add_entry(parent, *key, std::move(value.node));
    } else {
      if (parent.is_block) source_.reject_tabs(mark);
      if (value.node.kind_ != Node::Kind::kScalar || value.node.text_.size() > kMaxKeyLength) {
        source_.fail(mark, "a key must be a short text");
      }
      if (!parent.keys.insert(value.node.text_).second) {
        source_.fail(mark, "the key '" + value.node.text_ + "' appears twice");
      }
      parent.key = std::move(value.node);
    }
  }

  static void add_entry(Collection& map, const Node& key, Node value) {
    if (key.text_ == "<<" && !key.quoted_) {
      map.merged = value.kind_ == Node::Kind::kList ? std::move(value.children_) : std::vector{std::move(value)};
      return;
    }
    value.key_ = key.text_;
    value.source_ = key.source_;
    map.value.node.children_.push_back(std::move(value));
  }

  const Source& source_;
  Node root_;
  std::vector<Collection> open_;
  std::map<YAML::anchor_t, Value> anchors_;
  size_t copied_bytes_ = 0;
  int documents_ = 0;
};

Node parse(std::string_view text, const std::string& name) {
  if (text.size() > kMaxBytes) throw Error(name + ": longer than the limit of " + std::to_string(kMaxBytes) + " bytes");
  const std::optional<std::string> normalized = normalize_text(text);
  if (!normalized || normalized->find('\0') != kNone) {
    throw Error(name + ": not text in UTF-8, or in UTF-16 with a byte order mark");
  }
  const Source source(name, *normalized);
  std::istringstream stream(source.text());
  TreeBuilder builder(source);
  try {
    YAML::Parser parser(stream);
    // On some stray characters yaml-cpp reports empty documents without end.
    for (int documents = 0; parser.HandleNextDocument(builder); ++documents) {
      if (documents == 2) throw Error(name + ": expected one document, but found more, or a stray ',' or '?'");
    }
  } catch (const YAML::Exception& error) {
    source.reject_tabs(error.mark);
    source.reject_pasted_marks();
    source.fail(error.mark, "not valid YAML: " + error.msg);
  }
  return builder.take_root();
}

Node load(const std::filesystem::path& file) {
  std::string bytes;
  try {
    bytes = read_file(file, kMaxBytes);
  } catch (const std::runtime_error& error) {
    throw Error(error.what());
  }
  return parse(bytes, file.string());
}

}  // namespace heddle::yaml
