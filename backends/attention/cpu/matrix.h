#pragma once

// Small float32 matrices, and the arithmetic of `tiled` on them. A tile of scores has a row for each key and a column
// for each query, so that every loop runs along the queries and no sum crosses a vector's lanes.

#include <ATen/core/Tensor.h>
#include <heddle/cuda/dropout/bits.h>

#include <vector>

namespace heddle::backends::tiled {

/// The rows from `first` of one head of a [B, H, S, D] tensor.
struct Tokens {
  int64_t batch;
  int64_t head;
  int first;
};

/// Whether a matrix has a row or a column for each token.
enum class Along : uint8_t { kRows, kColumns };

class Matrix {
 public:
  /// Zeros.
  Matrix(int64_t rows, int64_t columns) : rows_(rows), columns_(columns), lines_(((rows * columns) + 15) / 16) {}

  [[nodiscard]] int64_t rows() const { return rows_; }
  [[nodiscard]] int64_t columns() const { return columns_; }
  [[nodiscard]] float* row(int64_t index) { return lines_.front().values + (index * columns_); }
  [[nodiscard]] const float* row(int64_t index) const { return lines_.front().values + (index * columns_); }

  void fill(float value) { std::fill_n(row(0), rows_ * columns_, value); }

  /// Tokens past the tensor's end are read as zeros, and are not written.
  void load(const at::Tensor& tensor, Tokens tokens, Along along, float factor = 1);
  void store(const at::Tensor& tensor, Tokens tokens, Along along, float factor = 1) const;

  /// Sums in runs of `terms` products. Shorter runs lose fewer digits, and take longer.
  void set_product(const Matrix& left, const Matrix& right, int64_t terms);
  void add_product(const Matrix& left, const Matrix& right);

  /// Element by element.
  void add(const Matrix& other);
  void multiply(const Matrix& other);
  /// By a matrix of one row.
  void scale_columns(const Matrix& factors);

 private:
  struct alignas(64) CacheLine {
    float values[16];
  };

  int64_t rows_;
  int64_t columns_;
  std::vector<CacheLine> lines_;
};

/// A softmax's state: one row each, with a column for each query.
struct RowStats {
  Matrix max;
  Matrix sum;
};

/// Turns scores into weights relative to the largest score so far. `correction` brings earlier weights to that scale.
void weigh(Matrix& scores, RowStats& stats, Matrix& correction);

/// Turns scores into exp(score - shift - log_sum).
void recover_probabilities(Matrix& scores, const Matrix& shift, const Matrix& log_sum);

/// Turns dP into dS = P (dP - delta).
void differentiate_softmax(Matrix& gradients, const Matrix& probabilities, const Matrix& delta);

/// The sum of each column of `left * right`.
void dot_columns(Matrix& sums, const Matrix& left, const Matrix& right);

/// Fills the tile at (`query`, `key`) with `kept` where dropout keeps a score, and with 0 elsewhere.
void draw_dropout(Matrix& factors, const cuda::dropout::Stream& bits, cuda::dropout::Threshold threshold, float kept,
                  int query, int key);

}  // namespace heddle::backends::tiled
