#pragma once

// Rules that give a block-sparse layout for any length. Sizes count blocks unless they say otherwise. The names and
// defaults are those of DeepSpeed's and xFormers' sparsity configs.

#include <ATen/core/Tensor.h>
#include <heddle/core/api.h>
#include <heddle/core/yaml_fields.h>

#include <cstdint>
#include <variant>
#include <vector>

namespace heddle {

struct BlockPattern;

namespace patterns {

struct Dense {
  static constexpr const char* kType = "dense";

  bool operator==(const Dense&) const = default;
};

/// Each row sees `num_sliding_window_blocks / 2` blocks on either side of its own.
struct SlidingWindow {
  static constexpr const char* kType = "sliding_window";
  int64_t num_sliding_window_blocks = 3;

  bool operator==(const SlidingWindow&) const = default;
};

/// A sliding window, and every block at a multiple of `stride` from the row's own. Under `different_layout_per_head`,
/// head h shifts those blocks by h.
struct Strided {
  static constexpr const char* kType = "strided";
  int64_t num_sliding_window_blocks = 3;
  int64_t stride = 4;

  bool operator==(const Strided&) const = default;
};

/// Disjoint windows of `num_local_blocks`. Every row also sees the last `num_global_blocks` of each window.
struct Fixed {
  static constexpr const char* kType = "fixed";
  int64_t num_local_blocks = 4;
  int64_t num_global_blocks = 1;
  bool horizontal_global_attention = false;   ///< whether the global blocks also see every column
  int64_t num_different_global_patterns = 1;  ///< The heads cycle through this many places for the global blocks.

  bool operator==(const Fixed&) const = default;
};

/// Disjoint windows of several sizes, global columns and random blocks.
struct Variable {
  static constexpr const char* kType = "variable";
  std::vector<int64_t> local_window_blocks{4};  ///< the windows' sizes, of which the last repeats
  std::vector<int64_t> global_block_indices{0};
  std::vector<int64_t> global_block_end_indices;  ///< optional: the exclusive end of each global index's range
  bool horizontal_global_attention = false;
  int64_t num_random_blocks = 0;  ///< in each row

  bool operator==(const Variable&) const = default;
};

/// A sliding window, leading global rows and columns, and random blocks.
struct BigBird {
  static constexpr const char* kType = "bigbird";
  int64_t num_sliding_window_blocks = 3;
  int64_t num_global_blocks = 1;
  int64_t num_random_blocks = 1;

  bool operator==(const BigBird&) const = default;
};

/// A sliding window, and global rows and columns.
struct Longformer {
  static constexpr const char* kType = "longformer";
  int64_t num_sliding_window_blocks = 3;
  std::vector<int64_t> global_block_indices{0};
  std::vector<int64_t> global_block_end_indices;

  bool operator==(const Longformer&) const = default;
};

/// For an image whose tokens come row by row: the blocks that hold any token within `radius` rows and columns.
struct Neighborhood {
  static constexpr const char* kType = "neighborhood";
  int64_t width = 0;   ///< of the image, in tokens
  int64_t radius = 3;  ///< in tokens

  bool operator==(const Neighborhood&) const = default;
};

/// The blocks in which a bool or integer [Sq, Sk] mask, with optional head and batch axes, has any nonzero entry. The
/// pattern works only at the mask's own lengths.
struct TokenMask {
  static constexpr const char* kType = "token_mask";
  at::Tensor mask;

  bool operator==(const TokenMask& other) const { return mask.is_same(other.mask); }
};

/// A fixed layout tensor, which works only for inputs with the same number of blocks.
struct Literal {
  static constexpr const char* kType = "literal";
  at::Tensor layout;

  bool operator==(const Literal& other) const { return layout.is_same(other.layout); }
};

/// The `k` blocks of each row that `top_k_layout` chooses from Q and K, anew in every call.
struct TopK {
  static constexpr const char* kType = "top_k";
  int64_t k = 16;

  bool operator==(const TopK&) const = default;
};

/// The blocks that any of `patterns` has. Each of them inherits the union's `unidirectional` and
/// `different_layout_per_head`, and adds the union's seed to its own.
struct Union {
  static constexpr const char* kType = "union";
  std::vector<BlockPattern> patterns;

  bool operator==(const Union&) const = default;
};

using Rule = std::variant<Dense, SlidingWindow, Strided, Fixed, Variable, BigBird, Longformer, Neighborhood, TokenMask,
                          Literal, Union, TopK>;

}  // namespace patterns

///   BlockPattern{.rule = patterns::BigBird{.num_random_blocks = 2}, .unidirectional = true, .seed = 7}
struct HEDDLE_API BlockPattern {
  patterns::Rule rule;
  /// Whether each row sees no block past the diagonal, and has the same blocks at every sequence length. A causal
  /// module always sets it. Masking inside the diagonal blocks is left to attention's own causal option.
  bool unidirectional = false;
  /// Gives each head its own random blocks, or its own offset in `Strided`.
  bool different_layout_per_head = false;
  /// The seed of the random blocks. They also depend on the head, the row and the number of columns that the row may
  /// see.
  int64_t seed = 0;

  /// Returns the bool layout on the CPU, [heads or 1, query blocks, key blocks], with a leading batch axis if the
  /// pattern's own tensor has one. `queries` and `keys` count tokens. Throws c10::ValueError for bad values, for
  /// lengths that the rule does not serve, and for a pattern that depends on the input.
  [[nodiscard]] at::Tensor layout(int64_t heads, int64_t queries, int64_t keys, int64_t block_size) const;

  /// Whether the pattern has a layout for every length. A Literal or a TokenMask does not.
  [[nodiscard]] bool serves_any_length() const;

  /// Whether the pattern is a TopK, or has one among its members.
  [[nodiscard]] bool depends_on_input() const;

  /// Tensors are compared by identity, not by their values.
  bool operator==(const BlockPattern&) const = default;
};

/// Binds a pattern to YAML: `type`, the rule's members by their names, `attention` (bidirectional or unidirectional),
/// `different_layout_per_head` and `seed`. A tensor is nested lists of 0 and 1, whose rows may be written as "xx..x".
HEDDLE_API void describe(yaml::Fields& fields, BlockPattern& pattern);

}  // namespace heddle
