#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace heddle {

/// Turns text as editors save it into UTF-8 with LF line ends. It drops a byte order mark, converts UTF-16 that has
/// one, and turns CRLF and CR into LF. It returns nothing for UTF-16 that is damaged.
std::optional<std::string> normalize_text(std::string_view bytes);

bool is_utf8(std::string_view bytes);

}  // namespace heddle
