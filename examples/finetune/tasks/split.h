#pragma once

// Decides which of a run's data is held out, whatever the seed. A row is held out if the hash of its contents is under
// a limit, so it stays on its side when other rows come, go or move. Of plain text, the end is held out, and a resumed
// run finds that stretch again by its first tokens. Checkpoints note what that takes.
//
// Releases 0.1 and 0.2 chose rows by their position, and their runs go on so.

#include <heddle/examples/finetune/tasks/data_source.h>
#include <heddle/examples/finetune/tasks/task.h>

namespace heddle::finetune {

/// The tokens of a stream from `first` up to `end`.
struct Stretch {
  [[nodiscard]] int64_t size() const { return end - first; }

  int64_t first;
  int64_t end;
};

class Split {
 public:
  /// The numbers of rows, examples or images, as int32. When `data.eval_path` is set, none is held out.
  struct Rows {
    at::Tensor training;
    at::Tensor held_out;
  };

  Split() = default;
  /// `resumed` is empty unless the run resumes.
  Split(DataSource data, const DataNotes& resumed, const ModelSource& model);

  /// Throws if a side would be empty, or if a resumed run cannot tell which rows it has held out.
  Rows of_rows();
  /// Returns the held-out part of a stream's `targets`, which is whole windows of `length` at a run's start. Throws if
  /// the text is too short, or if a resumed run's text has lost that part.
  Stretch of_stream(Stretch targets, int64_t length);

  /// Whether the run began under release 0.1 or 0.2, and so keeps the batches that those made.
  [[nodiscard]] bool is_released() const { return note_.contains("released"); }
  /// The value of `DataNotes::split`.
  [[nodiscard]] std::string note() const { return note_.dump(); }

 private:
  void follow_pretrained_run(const std::filesystem::path& run);
  Rows by_hash(int64_t count);
  Rows by_position(int64_t count);

  DataSource data_;
  nlohmann::json note_ = nlohmann::json::object();
  /// The data that a release prepared for the checkpoint, if that is still there.
  std::optional<DataSource> released_data_;
  std::optional<std::filesystem::path> pretrained_run_;  ///< the folder above that of `model.pretrained`
};

}  // namespace heddle::finetune
