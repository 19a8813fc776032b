#include <fcntl.h>
#include <heddle/core/files.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <fstream>
#include <stdexcept>
#include <system_error>
#include <utility>

namespace heddle {

std::string read_file(const std::filesystem::path& file, uint64_t max_bytes) {
  const auto fault = [&](const std::string& cause) {
    return std::runtime_error("cannot read " + file.string() + ": " + cause);
  };
  std::ifstream stream(file, std::ios::binary);
  std::string bytes;
  std::array<char, 1U << 16U> block{};
  while (stream) {
    stream.read(block.data(), block.size());
    bytes.append(block.data(), stream.gcount());
    if (bytes.size() > max_bytes) throw fault("it is longer than the limit of " + std::to_string(max_bytes) + " bytes");
  }
  if (!stream.eof()) throw fault(std::generic_category().message(errno));
  return bytes;
}

AtomicFile::AtomicFile(std::filesystem::path target)
    : target_(std::move(target)), draft_(target_.string() + ".partial") {
  std::error_code ignored;  // `open` reports the cause
  std::filesystem::create_directories(target_.parent_path(), ignored);
  descriptor_ = open(draft_.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
  require(descriptor_ >= 0);
}

AtomicFile::~AtomicFile() {
  if (descriptor_ < 0) return;
  close(descriptor_);
  unlink(draft_.c_str());
}

void AtomicFile::write(const void* data, size_t bytes) {
  for (size_t done = 0; done < bytes;) {
    const ssize_t written = ::write(descriptor_, static_cast<const char*>(data) + done, bytes - done);
    require(written >= 0 || errno == EINTR);
    if (written > 0) done += written;
  }
}

void AtomicFile::commit() {
  require(fsync(descriptor_) == 0 && rename(draft_.c_str(), target_.c_str()) == 0);
  close(std::exchange(descriptor_, -1));
  // The new name reaches the disk before the caller removes an older file. Not every file system can promise that.
  const int folder = open((target_.parent_path() / ".").c_str(), O_RDONLY | O_CLOEXEC);
  if (folder < 0) return;
  fsync(folder);
  close(folder);
}

void AtomicFile::require(bool succeeded) const {
  if (!succeeded) {
    throw std::runtime_error("cannot write " + target_.string() + ": " + std::generic_category().message(errno));
  }
}

void write_file(const std::filesystem::path& file, std::string_view bytes) {
  AtomicFile output(file);
  output.write(bytes.data(), bytes.size());
  output.commit();
}

}  // namespace heddle
