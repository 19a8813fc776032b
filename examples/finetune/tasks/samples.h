#pragma once

// Shows what a language model has learned, by what it writes after a held-out prompt before and after training.

#include <heddle/examples/finetune/tasks/token_rows.h>
#include <heddle/examples/finetune/tasks/vocabulary.h>

namespace heddle::finetune {

class Sample {
 public:
  Sample() = default;
  /// Takes the question of the first held-out example. Of plain text, it takes the opening of a paragraph.
  Sample(const TokenRows& held_out, Vocabulary vocabulary, int64_t positions);

  /// Notes what the model writes before training, and returns that as lines to print.
  std::string before(models::LanguageModel& model);
  /// Returns lines with the prompt, what the model wrote before, if that was noted, and what it writes now.
  [[nodiscard]] std::string after(models::LanguageModel& model) const;

 private:
  void choose_opening(const TokenRows& held_out, int64_t positions);
  [[nodiscard]] std::string heading() const;
  [[nodiscard]] std::string written_by(models::LanguageModel& model) const;

  Vocabulary vocabulary_;
  models::Tokens prompt_;
  bool is_question_ = false;
  std::string before_;
};

}  // namespace heddle::finetune
