#pragma once

// Reading and writing whole files. A failure throws std::runtime_error that names the file and the cause.

#include <heddle/core/api.h>

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

namespace heddle {

/// Returns a file's bytes.
HEDDLE_API std::string read_file(const std::filesystem::path& file, uint64_t max_bytes);

/// Writes a temporary file, which `commit` flushes to the disk and renames to the target. Without a `commit`, the
/// temporary file is deleted and the target is unchanged.
class HEDDLE_API AtomicFile {
 public:
  /// Makes the target's parent folders.
  explicit AtomicFile(std::filesystem::path target);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  void write(const void* data, size_t bytes);
  void commit();

 private:
  void require(bool succeeded) const;

  std::filesystem::path target_;
  std::filesystem::path draft_;
  int descriptor_ = -1;
};

/// Writes a file through an AtomicFile.
HEDDLE_API void write_file(const std::filesystem::path& file, std::string_view bytes);

}  // namespace heddle
