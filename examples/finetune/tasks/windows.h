#pragma once

#include <heddle/examples/finetune/tasks/token_rows.h>

namespace heddle::finetune {

/// Cuts stretches of a stream of `tokens` into windows of `length` inputs, so that each of their tokens is a target
/// once. The last window of a stretch may be short.
std::unique_ptr<TokenRows> cut_into_windows(const at::Tensor& tokens, const std::vector<Stretch>& stretches,
                                            const Leading& leading, int64_t length);

}  // namespace heddle::finetune
