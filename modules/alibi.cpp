#include <ATen/ops/tensor.h>
#include <heddle/modules/alibi.h>

#include <bit>
#include <cmath>

namespace heddle {

AlibiImpl::AlibiImpl(int64_t num_heads) : num_heads_(num_heads) { AlibiImpl::reset(); }

// A power of two of heads gets a geometric series down to 2^-8. Any further heads get the values between its terms.
void AlibiImpl::reset() {
  TORCH_CHECK_VALUE(num_heads_ > 0, "Alibi: num_heads must be positive, but is ", num_heads_);
  const auto series = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(num_heads_)));
  std::vector<float> values;
  for (int64_t head = 0; head < num_heads_; ++head) {
    const double term = head < series ? static_cast<double>(head + 1) : static_cast<double>(head - series) + 0.5;
    values.push_back(static_cast<float>(std::exp2(-8 * term / static_cast<double>(series))));
  }
  slopes = register_buffer("slopes", at::tensor(values));
}

void AlibiImpl::to(torch::Device device, torch::Dtype /*dtype*/, bool non_blocking) { to(device, non_blocking); }

void AlibiImpl::to(torch::Dtype /*dtype*/, bool /*non_blocking*/) {}

}  // namespace heddle
