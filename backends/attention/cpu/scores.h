#pragma once

// What `tiled` does to a tile of scores between the product and the softmax, and what it drops.

#include <heddle/backends/attention/cpu/matrix.h>
#include <heddle/backends/attention/cpu/pass.h>

namespace heddle::backends::tiled {

/// One thread's tile of scores. With the queries along the columns it has one head, and a row for each key. With the
/// queries along the rows it has the same queries of several heads in turn, and a column for each key.
class ScoreTile {
 public:
  ScoreTile(const Pass& pass, Along queries) : pass_(pass), along_(queries) {}

  Matrix scores;

  /// Returns false when every score there is hidden. The ranges may reach past the sequence's ends.
  bool move_to(const Sequence& sequence, Range heads, Range queries, Range keys);

  /// Turns the scaled product in `scores` into the softmax's input, and draws the tile's dropout bits.
  void modify();

  /// Applies dropout to the tile's probabilities, or to their gradients.
  void drop(Matrix& values) const {
    if (pass_.dropout_p > 0) values.multiply(dropout_factors_);
  }

  /// Turns the gradient of the softmax's input into that of the scaled product.
  void differentiate(Matrix& gradients) const {
    if (pass_.softcap != 0) gradients.multiply(cap_gradients_);
  }

 private:
  /// A row of the tile begins at this score, and the band shows its columns `shown`.
  struct Line {
    int head;
    int query;
    int key;
    Range shown;
  };

  [[nodiscard]] Line line(int row) const;
  void fill_bias();
  void draw_dropout();

  const Pass& pass_;
  Along along_;
  Sequence sequence_{};
  Range heads_{};
  Range queries_{};
  Range keys_{};
  bool is_biased_ = false;
  Matrix bias_;  ///< -inf where a score is hidden
  Matrix dropout_factors_;
  Matrix cap_gradients_;
};

}  // namespace heddle::backends::tiled
