#pragma once

#include <heddle/autograd/attention.h>

namespace heddle::autograd {

/// heddle::packed_attention with symbolic lengths, so that one traced graph serves every `max_seqlen`.
at::Tensor packed_attention(const AttentionOptions& options, const at::Tensor& query, const at::Tensor& key,
                            const at::Tensor& value, const at::Tensor& cu_seqlens_q, const at::Tensor& cu_seqlens_k,
                            const c10::SymInt& max_seqlen_q, const c10::SymInt& max_seqlen_k);

}  // namespace heddle::autograd
