#include <c10/util/ScopeExit.h>
#include <fcntl.h>
#include <heddle/examples/finetune/run/replacement.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>

namespace heddle::finetune {
namespace {

namespace fs = std::filesystem;

// The name is hidden, so that a run whose data lies in the same folder does not read what a killed run left.
fs::path hidden_beside(const fs::path& folder, const char* suffix) {
  return folder.parent_path() / ("." + folder.filename().string() + suffix);
}

// Hard links take no time or space, and leave the old folder whole.
void carry_over(const fs::path& entry, const fs::path& copy) {
  constexpr auto kWhole = fs::copy_options::recursive | fs::copy_options::copy_symlinks;
  std::error_code cannot_link;
  fs::copy(entry, copy, kWhole | fs::copy_options::create_hard_links, cannot_link);
  if (!cannot_link) return;
  fs::remove_all(copy);
  fs::copy(entry, copy, kWhole);
}

// NFS cannot exchange two names. There a kill between two renames leaves the old folder at `aside`.
void exchange_folders(const fs::path& draft, const fs::path& target, const fs::path& aside) {
  if (renameat2(AT_FDCWD, draft.c_str(), AT_FDCWD, target.c_str(), RENAME_EXCHANGE) == 0) return;
  fs::remove_all(aside);
  fs::rename(target, aside);
  fs::rename(draft, target);
  fs::rename(aside, draft);
}

void flush_names_in(const fs::path& folder) {
  const int descriptor = open(folder.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) return;
  fsync(descriptor);
  close(descriptor);
}

}  // namespace

void replace_folder(const fs::path& folder, const std::vector<const char*>& names, const FillFolder& fill) {
  const fs::path target = fs::weakly_canonical(fs::absolute(folder));
  const fs::path draft = hidden_beside(target, ".partial");
  const fs::path aside = hidden_beside(target, ".previous");
  if (!fs::exists(target) && fs::exists(aside)) fs::rename(aside, target);
  fs::remove_all(draft);
  fs::create_directory(draft);
  const auto remove_draft = c10::make_scope_exit([&] {
    std::error_code ignored;
    fs::remove_all(draft, ignored);
  });
  fill(draft);
  if (!fs::exists(target)) return fs::rename(draft, target);

  for (const fs::path& entry : fs::directory_iterator(target)) {
    const std::string name = entry.filename().string();
    if (std::ranges::count(names, name) == 0 && !fs::exists(draft / name)) carry_over(entry, draft / name);
  }
  fs::permissions(draft, fs::status(target).permissions());
  flush_names_in(draft);
  exchange_folders(draft, target, aside);
  // The new folder's name reaches the disk before the old files are removed.
  flush_names_in(target.parent_path());
}

void clear_folder(const fs::path& folder, const std::vector<const char*>& names) {
  if (!fs::exists(folder)) return;
  replace_folder(folder, names, [](const fs::path& /*draft*/) {});
  rmdir(folder.c_str());
}

}  // namespace heddle::finetune
