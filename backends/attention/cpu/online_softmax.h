#pragma once

// The softmax of `tiled` and its derivative, a tile of scores at a time. `queries` says how the queries lie in a tile.

#include <heddle/backends/attention/cpu/matrix.h>

namespace heddle::backends::tiled {

/// The state of the forward pass. Each matrix has one entry for each query.
struct OnlineSoftmax {
  Matrix max;
  Matrix sum;
  Matrix factors;  ///< what the output so far has to be multiplied by, after `exponentiate` or `finish`

  /// A sink is a first score, whose value is zero. It is -inf where there is none.
  void start(int64_t first_query, int64_t count, float sink);
  /// Turns scores into weights relative to the largest score so far.
  void exponentiate(Matrix& scores, Along queries);
  /// Leaves the shift in `max`, and the logarithm of the sum in `sum`.
  void finish();

  void reshape(int64_t rows, int64_t columns) {
    for (Matrix* matrix : {&max, &sum, &factors}) matrix->reshape(rows, columns);
  }
};

/// The state of the backward pass. Each matrix has one entry for each query.
struct SoftmaxGradient {
  Matrix shift;
  Matrix log_sum;
  Matrix delta;  ///< is loaded with -dLSE

  /// Adds dO . O to `delta`, and makes the queries that saw nothing harmless.
  void start(const Matrix& outputs, const Matrix& grad_outputs, Along queries);
  /// Turns scores into probabilities.
  void recover_probabilities(Matrix& scores, Along queries);
  /// Turns dP into dS = P (dP - delta).
  void differentiate(Matrix& gradients, const Matrix& probabilities, Along queries);

  void reshape(int64_t rows, int64_t columns) {
    for (Matrix* matrix : {&shift, &log_sum, &delta}) matrix->reshape(rows, columns);
  }
};

/// Turns each score s into cap * tanh(s / cap), and writes the derivative of that to `slopes`.
void apply_softcap(Matrix& scores, Matrix& gradients, float cap);

}  // namespace heddle::backends::tiled
