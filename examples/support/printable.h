#pragma once

#include <array>
#include <cerrno>
#include <cstdio>
#include <iostream>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <system_error>

namespace heddle::programs {

/// Makes a user's text safe for a terminal. Control characters other than those in `allowed` are spelt out, as in
/// "\x1b", and bytes that are not UTF-8 become U+FFFD.
inline std::string printable(const std::string& bytes, std::string_view allowed = "") {
  const std::string text =
      nlohmann::json::parse(nlohmann::json(bytes).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace));
  std::string shown;
  for (size_t i = 0; i < text.size(); ++i) {
    // UTF-8 writes the C1 controls, U+0080 to U+009F, as 0xC2 and their own number.
    const bool is_c1 = text[i] == '\xC2' && static_cast<unsigned char>(text[i + 1]) < 0xA0;
    if (is_c1) ++i;
    const auto code = static_cast<unsigned char>(text[i]);
    if (is_c1 || code == 0x7F || (code < 0x20 && allowed.find(text[i]) == std::string_view::npos)) {
      std::array<char, sizeof("\\x00")> escape{};
      std::snprintf(escape.data(), escape.size(), "\\x%02x", code);
      shown += escape.data();
    } else {
      shown += text[i];
    }
  }
  return shown;
}

/// Writes a part of a program's result to standard output. Throws if it does not arrive, as on a full disk.
inline void print_result(const std::string& text) {
  if (!(std::cout << text << std::flush)) {
    throw std::system_error(errno, std::generic_category(), "cannot write to standard output");
  }
}

}  // namespace heddle::programs
