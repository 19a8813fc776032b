#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

namespace heddle {

/// Text as editors save it, as UTF-8 with LF line ends: drops a byte order mark, converts UTF-16 that has one, and
/// turns CRLF and CR into LF.
std::string normalize_text(std::string_view bytes);

/// A file's bytes. Throws std::runtime_error, naming the file and the cause, when it cannot be read or is too long.
std::string read_file(const std::filesystem::path& file, uint64_t max_bytes);

}  // namespace heddle
