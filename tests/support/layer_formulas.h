#pragma once

// The layers around attention in plain LibTorch, which shares no code with the library.

#include <heddle/tests/support/targets.h>

namespace heddle::testing {

inline Tensor rms_formula(const Tensor& x, const Tensor& weight, double eps) {
  const Tensor wide = x.to(torch::promote_types(x.scalar_type(), torch::kFloat));
  return (wide / (wide.square().mean(-1, /*keepdim=*/true) + eps).sqrt()).to(x.scalar_type()) * weight;
}

/// Returns fixed angles on the device of `like`. Their values are exact in float32.
inline RotaryTables some_tables(at::IntArrayRef sizes, const Tensor& like, bool interleaved) {
  const Tensor angles = torch::arange(c10::multiply_integers(sizes), torch::kFloat).view(sizes) * 0.7;
  return {angles.cos().to(like.device()), angles.sin().to(like.device()), interleaved};
}

/// Rotates [B, H, S, D] by gathering each channel's partner.
inline Tensor rotary_formula(const Tensor& x, const RotaryTables& tables) {
  if (!tables.cos.defined()) return x;
  const int64_t pairs = tables.cos.size(-1);
  const Tensor channel = torch::arange(2 * pairs, x.device());
  const Tensor pair = tables.interleaved ? channel.floor_divide(2) : channel % pairs;
  const Tensor is_second = tables.interleaved ? channel % 2 : channel.floor_divide(pairs);
  const Tensor sign = (2 * is_second) - 1;
  const Tensor partner = x.index_select(3, channel - (sign * (tables.interleaved ? 1 : pairs)));
  const auto spread = [&](const Tensor& table) {
    return table.index_select(-1, pair).unsqueeze(-3).to(x.scalar_type());
  };
  const Tensor turned = (x.slice(3, 0, 2 * pairs) * spread(tables.cos)) + (partner * spread(tables.sin) * sign);
  return torch::cat({turned, x.slice(3, 2 * pairs)}, 3);
}

inline Tensor lora_formula(const Tensor& x, const Tensor& weight, const Tensor& bias, const Tensor& down,
                           const Tensor& up) {
  return torch::linear(x, weight, bias) + x.matmul(down.t()).matmul(up.t());
}

/// Returns small normal values that require a gradient.
inline Tensors leaves_of(const Target& target, const std::vector<std::vector<int64_t>>& shapes) {
  Tensors tensors;
  for (const auto& sizes : shapes) tensors.push_back(target.randn(sizes).mul(0.5).requires_grad_());
  return tensors;
}

}  // namespace heddle::testing
