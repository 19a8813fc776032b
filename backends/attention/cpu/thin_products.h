#pragma once

// Products in which one side has only a few rows. A GEMM would leave most of its lanes empty, and would want the other
// side transposed first. These run along the channels, so they read keys and values as they lie. `tokens` are float32
// with dense channels, and their count and their channels are multiples of kLanes.

#include <heddle/backends/attention/cpu/matrix.h>

namespace heddle::backends::tiled {

/// Sets `result` to `rows` times the transpose of `tokens`.
void dot_tokens(Matrix& result, const Matrix& rows, const Tokens& tokens);

/// Adds `weights` times `tokens` to `result`.
void add_weighted_tokens(Matrix& result, const Matrix& weights, const Tokens& tokens);

/// Sets `result` to the transpose of `weights`, times `rows`.
void sum_outer_products(Matrix& result, const Matrix& weights, const Matrix& rows);

}  // namespace heddle::backends::tiled
