#include <heddle/core/yaml/text.h>
#include <iconv.h>

#include <cstdint>
#include <memory>
#include <tuple>

namespace heddle {
namespace {

void append_utf8(std::string& text, uint32_t code) {
  if (code < 0x80) return text.push_back(static_cast<char>(code));
  const uint32_t trailing = 1 + (code >= 0x800 ? 1 : 0) + (code >= 0x10000 ? 1 : 0);
  text.push_back(static_cast<char>((0xFF80U >> trailing) | (code >> (6 * trailing))));
  for (uint32_t i = trailing; i > 0; --i) text.push_back(static_cast<char>(0x80U | ((code >> (6 * (i - 1))) & 0x3FU)));
}

std::string from_utf16(std::string_view bytes, bool big_endian) {
  const auto unit = [&](size_t at) -> uint32_t {
    if (at + 1 >= bytes.size()) return 0;
    const auto byte = [&](bool second) {
      return static_cast<uint32_t>(static_cast<uint8_t>(bytes[at + (second ? 1 : 0)]));
    };
    return (byte(!big_endian) << 8U) | byte(big_endian);
  };
  std::string text;
  for (size_t at = 0; at + 1 < bytes.size(); at += 2) {
    uint32_t code = unit(at);
    if (code >> 10U == 0x36 && unit(at + 2) >> 10U == 0x37) {  // a surrogate pair
      at += 2;
      code = 0x10000 + ((code & 0x3FFU) << 10U) + (unit(at) & 0x3FFU);
    }
    append_utf8(text, code);
  }
  return text;
}

}  // namespace

std::string normalize_text(std::string_view bytes) {
  std::string converted;
  if (bytes.starts_with("\xFF\xFE") || bytes.starts_with("\xFE\xFF")) {
    converted = from_utf16(bytes, bytes.front() == '\xFE');
    bytes = converted;
  }
  if (bytes.starts_with("\xEF\xBB\xBF")) bytes.remove_prefix(3);
  std::string text;
  text.reserve(bytes.size());
  for (size_t i = 0; i < bytes.size(); ++i) {
    if (bytes[i] != '\n' || i == 0 || bytes[i - 1] != '\r') text.push_back(bytes[i] == '\r' ? '\n' : bytes[i]);
  }
  return text;
}

bool is_utf8(std::string_view bytes) {
  std::string source(bytes);
  std::string wide(4 * bytes.size(), '\0');
  auto [from, from_left, to, to_left] = std::tuple(source.data(), source.size(), wide.data(), wide.size());
  const std::unique_ptr<void, int (*)(iconv_t)> converter(iconv_open("WCHAR_T", "UTF-8"), iconv_close);
  iconv(converter.get(), &from, &from_left, &to, &to_left);
  return from_left == 0;
}

}  // namespace heddle
