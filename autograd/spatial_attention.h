#pragma once

// Attention on feature maps. A call that is wrong throws c10::ValueError, which names the function and the argument.

#include <ATen/core/Tensor.h>
#include <heddle/autograd/attention_options.h>
#include <heddle/core/api.h>
#include <torch/arg.h>

#include <cstdint>
#include <optional>
#include <string>

namespace heddle {

/// The options of SharedOptions, with positions counted in row-major order.
struct SpatialAttentionFuncOptions : FunctionOptions<SpatialAttentionFuncOptions> {};

/// `attention` among the positions of [B, C, ...] tensors, such as images, videos or [B, C, 1, S]. A head is C /
/// `num_heads` consecutive channels. `key` and `value` have one shape, whose trailing axes may differ from the query's.
/// The result has the query's shape and memory format.
///
/// `mask` is [Sq, Sk], [B, Sq, Sk] or [B, num_heads, Sq, Sk], with positions counted in row-major order.
HEDDLE_API at::Tensor spatial_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                                        int64_t num_heads = 1, const std::optional<at::Tensor>& mask = {},
                                        const SpatialAttentionFuncOptions& options = {});

}  // namespace heddle
