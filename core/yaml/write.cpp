#include <heddle/core/yaml.h>
#include <yaml-cpp/emitter.h>
#include <yaml-cpp/null.h>

#include <algorithm>
#include <set>

namespace heddle::yaml {

class Writer {
 public:
  static void write(YAML::Emitter& out, const Node& node) {
    const bool is_flat = std::ranges::all_of(node.children_, [](const Node& child) { return child.children_.empty(); });
    switch (node.kind_) {
      case Node::Kind::kNull:
        out << YAML::Null;
        break;
      case Node::Kind::kScalar:
        if (node.quoted_ && could_pass_for_a_value(node.text_)) out << YAML::DoubleQuoted;
        out << node.text_;
        break;
      case Node::Kind::kList:
        out << (is_flat ? YAML::Flow : YAML::Block) << YAML::BeginSeq;
        for (const Node& item : node.children_) write(out, item);
        out << YAML::EndSeq;
        break;
      case Node::Kind::kMap:
        out << YAML::BeginMap;
        for (const Node& child : node.children_) write(out << YAML::Key << child.key_ << YAML::Value, child);
        out << YAML::EndMap;
        break;
    }
  }

 private:
  static bool could_pass_for_a_value(const std::string& text) {
    static const std::set<std::string> kWords{"true", "false", "yes", "no", "on", "off"};
    std::string word = text;
    std::ranges::transform(word, word.begin(),
                           [](char c) { return static_cast<char>(static_cast<uint8_t>(c) | 0x20U); });
    return kWords.contains(word) || text.find_first_of("0123456789+-.") == 0;
  }
};

std::string Node::dump() const {
  YAML::Emitter out;
  out.SetNullFormat(YAML::LowerNull);
  Writer::write(out, *this);
  return std::string(out.c_str()) + "\n";
}

}  // namespace heddle::yaml
