#pragma once

#include <heddle/modules/batch_layout.h>
#include <torch/nn/modules/container/modulelist.h>

namespace heddle::models {

/// Returns the layout for each of a model's TransformerBlocks, with the rotary tables of its attention for these
/// `tokens` [B, S]. Blocks that have the same angles share their tables. Tables that `batch` has already serve all.
std::vector<BatchLayout> with_rotary_tables(const BatchLayout& batch, const at::Tensor& tokens,
                                            const torch::nn::ModuleListImpl& blocks);

}  // namespace heddle::models
