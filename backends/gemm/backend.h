#pragma once

// The ways to compute a GEMM. gemm.cpp has their table.

#include <heddle/backends/gemm/gemm.h>
#include <heddle/core/support/enum_set.h>

namespace heddle::backends::gemm {

/// The members of an Epilogue.
enum class EpilogueFeature : uint8_t { kFactor, kBias, kAddend, kGelu };

/// A backend sees only the formats and the epilogues that it declares.
struct Backend {
  EnumSet<WeightFormat> formats;
  EnumSet<EpilogueFeature> epilogues;
  /// Does what `gemm::multiply` does, or returns false and writes nothing if the device, a type or a size is beyond it.
  bool (*multiply)(const Operand& left, const Operand& right, const at::Tensor& result, const Epilogue& epilogue);
};

bool multiply_in_cublas_lt(const Operand& left, const Operand& right, const at::Tensor& result,
                           const Epilogue& epilogue);

/// Takes FP8 operands that are dense along the summed axis. Only `left` may have a scale for each row.
bool multiply_float8_in_cublas_lt(const Operand& left, const Operand& right, const at::Tensor& result,
                                  const Epilogue& epilogue);

/// Takes every GEMM of float operands.
bool multiply_in_aten(const Operand& left, const Operand& right, const at::Tensor& result, const Epilogue& epilogue);

}  // namespace heddle::backends::gemm
