#include <c10/util/Exception.h>
#include <heddle/core/files.h>
#include <heddle/examples/finetune/tasks/keys.h>
#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

namespace heddle::finetune {
namespace {

std::string with_home_folder(const std::string& path) {
  if (!path.starts_with('~')) return path;
  const size_t end = std::min(path.find('/'), path.size());
  const char* const home = std::getenv("HOME");
  if (end == 1 && home != nullptr) return home + path.substr(end);
  const passwd* const user = end == 1 ? getpwuid(getuid()) : getpwnam(path.substr(1, end - 1).c_str());
  return user != nullptr ? user->pw_dir + path.substr(end) : path;
}

}  // namespace

const yaml::Node* find_key(const yaml::Node& document, const std::string& key_path) {
  const size_t dot = key_path.find('.');
  const yaml::Node* child = document.find(key_path.substr(0, dot));
  return child == nullptr || dot == std::string::npos ? child : find_key(*child, key_path.substr(dot + 1));
}

std::optional<std::string> text_at(const yaml::Node& document, const std::string& key_path) {
  const yaml::Node* node = find_key(document, key_path);
  return node == nullptr || node->kind() == yaml::Node::Kind::kNull ? std::nullopt : std::optional(node->as_string());
}

std::optional<std::string> path_at(const yaml::Node& document, const std::string& key_path) {
  const std::optional<std::string> text = text_at(document, key_path);
  return text ? std::optional(with_home_folder(*text)) : std::nullopt;
}

void set_key(yaml::Node& document, const std::string& key_path, const yaml::Node& value) {
  const size_t dot = key_path.find('.');
  if (dot == std::string::npos) return document.set(key_path, value);
  const yaml::Node* const present = document.find(key_path.substr(0, dot));
  yaml::Node section = present != nullptr ? *present : yaml::Node();
  set_key(section, key_path.substr(dot + 1), value);
  document.set(key_path.substr(0, dot), section);
}

void describe_path(yaml::Fields& fields, const std::string& key, std::optional<std::string>& path) {
  fields.optional(key, path);
  if (!path) return;
  fields.check(!path->empty(), key, "is empty; to set none, write null");
  path = with_home_folder(*path);
}

std::string read_text(const std::filesystem::path& file) {
  constexpr uint64_t kMaxBytes = uint64_t{1} << 36U;
  return read_file(file, kMaxBytes);
}

nlohmann::json read_json(const std::filesystem::path& file) {
  nlohmann::json parsed = nlohmann::json::parse(read_text(file), nullptr, /*allow_exceptions=*/false);
  TORCH_CHECK(parsed.is_structured(), file.string(), " is not valid JSON");
  return parsed;
}

}  // namespace heddle::finetune
