#pragma once

// The small float32 matrices of `tiled`, and their products.

#include <heddle/backends/attention/cpu/tokens.h>
#include <heddle/backends/attention/cpu/vectorized.h>

#include <vector>

namespace heddle::backends::tiled {

/// Whether a matrix has a row or a column for each token.
enum class Along : uint8_t { kRows, kColumns };

constexpr int64_t in_whole_lanes(int64_t count) { return (count + kLanes - 1) / kLanes * kLanes; }

class Matrix {
 public:
  /// Keeps its memory where that is enough, and leaves its entries unspecified.
  Matrix& reshape(int64_t rows, int64_t columns) {
    rows_ = rows;
    columns_ = columns;
    if (size() > std::ssize(lines_) * kLanes) lines_.resize(in_whole_lanes(size()) / kLanes);
    return *this;
  }

  [[nodiscard]] int64_t rows() const { return rows_; }
  [[nodiscard]] int64_t columns() const { return columns_; }
  [[nodiscard]] int64_t size() const { return rows_ * columns_; }
  [[nodiscard]] float* row(int64_t index) { return lines_.front().values + (index * columns_); }
  [[nodiscard]] const float* row(int64_t index) const { return lines_.front().values + (index * columns_); }
  [[nodiscard]] float& operator[](int64_t index) { return row(0)[index]; }

  /// Views it as tokens.
  [[nodiscard]] Tokens tokens(Along along = Along::kRows);

  void fill(float value);

  /// What the tokens leave of the matrix is zero, so nothing beside them is ever felt.
  void load(const Tokens& source, Along along, float factor = 1);
  void store(const Tokens& target, Along along, float factor = 1);

  /// Sums in runs of `terms` products. Shorter runs lose fewer digits, and take longer.
  void set_product(const Matrix& left, const Matrix& right, int64_t terms);
  void add_product(const Matrix& left, const Matrix& right);

  /// `add` and `multiply` work element by element.
  void add(const Matrix& other);
  void multiply(const Matrix& other);
  /// Multiplies each token's row or column by its own factor.
  void scale(const Matrix& factors, Along along);

 private:
  struct alignas(64) CacheLine {
    float values[kLanes];
  };

  int64_t rows_ = 0;
  int64_t columns_ = 0;
  std::vector<CacheLine> lines_;
};

}  // namespace heddle::backends::tiled
