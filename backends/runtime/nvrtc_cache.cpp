// A file of the cache is a hash of the rest of it, the symbol and the cubin, with a line feed after each of the first
// two. Threads and ranks take no lock. They write the same bytes, and whoever reads a file too early sees the wrong
// hash.

#include <c10/util/Exception.h>
#include <c10/util/env.h>
#include <c10/util/hash.h>
#include <heddle/backends/runtime/nvrtc.h>
#include <heddle/core/files.h>

#include <optional>

namespace heddle::backends::nvrtc {
namespace {

std::filesystem::path cache_folder() {
  const std::string given = c10::utils::get_env("XDG_CACHE_HOME").value_or("");
  const std::filesystem::path home = c10::utils::get_env("HOME").value_or("/");
  return (given.empty() ? home / ".cache" : std::filesystem::path(given)) / "heddle" / "kernels";
}

std::string encode(const Binary& binary) {
  const std::string contents = binary.symbol + '\n' + binary.cubin;
  return c10::sha1(contents).str() + '\n' + contents;
}

std::optional<Binary> read_entry(const std::filesystem::path& file) {
  constexpr uint64_t kMaxBytes = 1 << 26;
  try {
    const std::string bytes = read_file(file, kMaxBytes);
    const size_t symbol = bytes.find('\n') + 1;
    const size_t cubin = bytes.find('\n', symbol) + 1;
    Binary binary{bytes.substr(symbol, cubin - symbol - 1), bytes.substr(cubin)};
    return encode(binary) == bytes ? std::optional(std::move(binary)) : std::nullopt;
  } catch (const std::runtime_error&) {
    return std::nullopt;
  }
}

}  // namespace

Binary cached(const std::string& fingerprint, const std::function<Binary()>& make) {
  const std::filesystem::path file = cache_folder() / fingerprint;
  if (std::optional<Binary> stored = read_entry(file)) return *std::move(stored);
  Binary binary = make();
  try {
    write_file(file, encode(binary));
  } catch (const std::runtime_error& error) {
    std::error_code ignored;  // The write also fails when another process has just stored the same file.
    if (!std::filesystem::is_regular_file(file, ignored)) {
      TORCH_WARN_ONCE("heddle: each process will compile its expressions anew: ", error.what());
    }
  }
  return binary;
}

}  // namespace heddle::backends::nvrtc
