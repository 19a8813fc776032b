#pragma once

#include <heddle/tests/support/targets.h>

namespace heddle::testing {

struct Sizes {
  int64_t length;
  int64_t key_channels = 16;
  int64_t value_channels = 24;
  int64_t key_heads = 1;
  int64_t value_heads = 2;
  int64_t batch = 1;
  int64_t states = 1;  ///< the rule's initial states, or 0
  int64_t taps = 4;    ///< of the mixer's convolution
};

/// The gated delta rule, one token at a time and in the heads' type. `x` has Q, K, V, the two gates and perhaps a
/// state.
inline Tensors by_tokens(const Tensors& x, std::optional<double> scale = {}, bool normalize = true) {
  const Tensor& v = x[2];
  const auto prepared = [&](const Tensor& heads) {
    const Tensor wide = heads.to(torch::promote_types(heads.scalar_type(), torch::kFloat));
    const Tensor unit = normalize ? wide * (wide.square().sum(-1, true) + 1e-6).rsqrt() : wide;
    return unit.to(v.scalar_type()).repeat_interleave(v.size(1) / heads.size(1), 1);
  };
  const Tensors queries = (prepared(x[0]) * scale.value_or(1 / std::sqrt(x[0].size(3)))).split(1, 2);
  const Tensors keys = prepared(x[1]).split(1, 2);
  const Tensors values = v.split(1, 2);
  const Tensors decays = x[3].exp().to(v.scalar_type()).unsqueeze(3).split(1, 2);
  const Tensors betas = x[4].to(v.scalar_type()).unsqueeze(3).split(1, 2);
  Tensor state = x.size() > 5 ? x[5].to(v.scalar_type()) : v.new_zeros({v.size(0), v.size(1), x[0].size(3), v.size(3)});
  Tensors rows{v.slice(2, 0, 0)};
  for (int64_t t = 0; t < v.size(2); ++t) {
    state = state * decays[t];
    state = state + (keys[t].mT() * (betas[t] * (values[t] - keys[t].matmul(state))));
    rows.push_back(queries[t].matmul(state));
  }
  return {torch::cat(rows, 2), state.to(torch::promote_types(v.scalar_type(), torch::kFloat))};
}

/// What Gated DeltaNet does between its projections, for a batch of whole sequences. `x` has the results of `qkvz` and
/// `ba`, the convolution's weight, A_log, dt_bias and the norm's weight.
inline Tensor mixer_formula(const Tensors& x, int64_t key_heads, double eps) {
  const int64_t channels = x[2].size(0);
  const int64_t heads = x[3].size(0);
  const int64_t values = heads * x[5].size(0);
  const auto split = [](const Tensor& merged, int64_t count) {
    return merged.unflatten(2, {count, -1}).transpose(1, 2);
  };
  const Tensor windows =
      torch::constant_pad_nd(x[0].slice(2, 0, channels), {0, 0, x[2].size(2) - 1, 0}).unfold(1, x[2].size(2), 1);
  const Tensors qkv = torch::silu((windows * x[2].squeeze(1)).sum(3))
                          .split({(channels - values) / 2, (channels - values) / 2, values}, 2);
  const Tensors ba = x[1].chunk(2, 2);
  const Tensor log_decay = -x[3].exp() * torch::softplus(ba[1] + x[4], 1, 40);
  const Tensor context = by_tokens({split(qkv[0], key_heads), split(qkv[1], key_heads), split(qkv[2], heads),
                                    log_decay.mT(), ba[0].sigmoid().mT()})[0];
  const Tensor wide = context.to(torch::promote_types(context.scalar_type(), torch::kFloat));
  const Tensor normed = (wide * (wide.square().mean(3, true) + eps).rsqrt()).to(context.scalar_type()) * x[5];
  return normed.transpose(1, 2).flatten(2) * torch::silu(x[0].slice(2, channels));
}

}  // namespace heddle::testing
