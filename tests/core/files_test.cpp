#include <heddle/core/files.h>
#include <heddle/tests/support/errors.h>
#include <heddle/tests/support/files.h>

namespace heddle::testing {
namespace {

TEST(Files, ATargetChangesOnlyAtTheCommit) {
  const TemporaryFolder folder;
  const std::filesystem::path file = folder / "new/file";
  write_file(file, "old");
  AtomicFile(file).write("lost", 4);
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder / "new"), {}), 1);

  AtomicFile draft(file);
  draft.write("new", 3);
  EXPECT_EQ(read_file(file, 3), "old");
  draft.commit();
  EXPECT_EQ(read_file(file, 3), "new");
}

TEST(Files, ErrorsNameTheFile) {
  const TemporaryFolder folder;
  write_file(folder / "file", "four");
  EXPECT_FAILS((folder / "file").string(), read_file(folder / "file", 3));
  EXPECT_FAILS(folder.path().string(), read_file(folder.path(), 100));
  EXPECT_FAILS((folder / "file").string(), write_file(folder / "file/below", ""));
}

}  // namespace
}  // namespace heddle::testing
