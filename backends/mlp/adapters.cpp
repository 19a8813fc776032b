#include <heddle/backends/mlp/adapters.h>
#include <heddle/cuda/mlp/activation.h>

namespace heddle::backends::mlp {

bool fuses_adapters(const Mlp::Call& call) {
  const Linear::Layer& first = call.expand;
  const Linear::Layer& second = call.contract;
  constexpr int64_t kLeastTokens = 128;  // Fewer, as in decoding, do not pay for gathering the weights.
  const auto suits_rank = [](int64_t rank) { return rank > 0 && rank % 2 == 0 && rank <= cuda::mlp::kMaxAdapterRank; };
  return kWithCuda && call.is_gated && first.lora_a.defined() && second.lora_a.defined() &&
         !second.dropout_mask.defined() && !first.weight.values.requires_grad() &&
         !second.weight.values.requires_grad() && call.input.element_size() == 2 && suits_kernels(call.input) &&
         call.input.numel() >= kLeastTokens * call.input.size(-1) && second.in_features() % 8 == 0 &&
         suits_rank(first.lora_a.size(0) / 2) && suits_rank(second.lora_a.size(0));
}

}  // namespace heddle::backends::mlp
