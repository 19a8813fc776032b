#pragma once

#include <string>
#include <string_view>

namespace heddle {

/// Text as editors save it, as UTF-8 with LF line ends: drops a byte order mark, converts UTF-16 that has one, and
/// turns CRLF and CR into LF.
std::string normalize_text(std::string_view bytes);

bool is_utf8(std::string_view bytes);

}  // namespace heddle
