#pragma once

#include <heddle/cuda/runtime/element_type.h>
#include <heddle/cuda/ptx/warp/math.cuh>

namespace heddle::cuda {

/// The `with_` functions turn a run-time value into a template argument of the generic lambda `body`.
template <typename Body>
void with_flag(bool flag, Body body) {
  flag ? body.template operator()<true>() : body.template operator()<false>();
}

template <typename Body>
void with_16_bit_type(ElementType type, Body body) {
  type == ElementType::kFloat16 ? body.template operator()<__half>() : body.template operator()<__nv_bfloat16>();
}

template <typename Body>
void with_float_type(ElementType type, Body body) {
  type == ElementType::kFloat32 ? body.template operator()<float>() : with_16_bit_type(type, body);
}

}  // namespace heddle::cuda
