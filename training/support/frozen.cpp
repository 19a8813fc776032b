#include <ATen/ATen.h>
#include <heddle/training/support/frozen.h>

namespace heddle::training {
namespace {

at::Tensor sample_of(const at::Tensor& parameter) {
  constexpr int64_t kValues = 64;
  const int64_t stride = (parameter.numel() / kValues) + 1;
  return parameter.detach().flatten().slice(0, 0, std::nullopt, stride).to(at::kCPU, at::kFloat);
}

// The digest is a sum of the values' 16-bit words, each times an odd number that follows from its place. Integer sums
// are exact in any order, so every device gives the same digest, and no parameter has to travel to the host.
at::Tensor digest_of(const at::Tensor& parameter, at::ScalarType type) {
  constexpr int64_t kChunk = 1U << 20U;
  constexpr int64_t kOdd = 0x2545F4914F6CDD1D;
  const at::ScalarType word_type = c10::elementSize(type) > 1 ? at::kShort : at::kByte;
  at::Tensor digest = at::zeros({}, parameter.options().dtype(at::kLong));
  at::Tensor factors;
  for (const at::Tensor& chunk : parameter.detach().flatten().split(kChunk)) {
    const at::Tensor words = chunk.to(type).contiguous().view(word_type);
    if (!factors.defined()) {
      const at::Tensor spread = at::arange(1, words.numel() + 1, digest.options()) * kOdd;
      factors = (spread.bitwise_xor(spread.bitwise_right_shift(29)) * kOdd).bitwise_or(1);
    }
    digest = (digest * kOdd) + (factors.slice(0, 0, words.numel()) * words).sum();
  }
  return digest.cpu();
}

std::vector<at::ScalarType> own_and_smaller_types(const at::Tensor& parameter) {
  std::vector<at::ScalarType> types{parameter.scalar_type()};
  for (const at::ScalarType type : {at::kFloat, at::kBFloat16, at::kHalf}) {
    if (parameter.is_floating_point() && c10::elementSize(type) < parameter.itemsize()) types.push_back(type);
  }
  return types;
}

std::string digest_name(const std::string& name, at::ScalarType type) {
  return c10::str("digest/", c10::getDtypeNames(type).first, "/", name);
}

}  // namespace

TensorMap fingerprint_of(const std::string& name, const at::Tensor& parameter) {
  TensorMap tensors{{"frozen/" + name, sample_of(parameter)}};
  for (const at::ScalarType type : own_and_smaller_types(parameter)) {
    tensors[digest_name(name, type)] = digest_of(parameter, type);
  }
  return tensors;
}

bool has_fingerprint(const std::string& name, const at::Tensor& parameter, const LazyTensors& checkpoint) {
  for (const at::ScalarType type : own_and_smaller_types(parameter)) {
    const auto saved = checkpoint.find(digest_name(name, type));
    if (saved != checkpoint.end()) return digest_of(parameter, type).equal(saved->second.read());
  }
  // Release 0.2 wrote no digests, and none leads from one 16-bit type to the other. The tolerance covers bfloat16.
  const at::Tensor saved = checkpoint.at("frozen/" + name).read();
  const at::Tensor now = sample_of(parameter);
  return now.sizes() == saved.sizes() && now.allclose(saved, 1.0 / 64, 1e-6);
}

}  // namespace heddle::training
