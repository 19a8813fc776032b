#include <heddle/core/yaml/text.h>
#include <iconv.h>

#include <memory>
#include <tuple>

namespace heddle {
namespace {

// Returns nothing unless all of `bytes` is valid in the encoding `from`.
std::optional<std::string> convert(std::string_view bytes, const char* from, const char* to) {
  constexpr size_t kMostBytesPerCharacter = 4;
  std::string source(bytes);
  std::string target(kMostBytesPerCharacter * bytes.size(), '\0');
  auto [in, in_left, out, out_left] = std::tuple(source.data(), source.size(), target.data(), target.size());
  const std::unique_ptr<void, int (*)(iconv_t)> converter(iconv_open(to, from), iconv_close);
  iconv(converter.get(), &in, &in_left, &out, &out_left);
  if (in_left > 0) return std::nullopt;
  target.resize(target.size() - out_left);
  return target;
}

}  // namespace

std::optional<std::string> normalize_text(std::string_view bytes) {
  std::optional<std::string> converted;
  if (bytes.starts_with("\xFF\xFE") || bytes.starts_with("\xFE\xFF")) {
    // A tool that takes the file for bytes may have added a line feed of one byte.
    converted = convert(bytes.substr(0, bytes.size() / 2 * 2), "UTF-16", "UTF-8");
    if (!converted) return std::nullopt;
    bytes = *converted;
  }
  if (bytes.starts_with("\xEF\xBB\xBF")) bytes.remove_prefix(3);
  std::string text;
  text.reserve(bytes.size());
  for (size_t i = 0; i < bytes.size(); ++i) {
    if (bytes[i] != '\n' || i == 0 || bytes[i - 1] != '\r') text.push_back(bytes[i] == '\r' ? '\n' : bytes[i]);
  }
  return text;
}

bool is_utf8(std::string_view bytes) { return convert(bytes, "UTF-8", "WCHAR_T").has_value(); }

}  // namespace heddle
