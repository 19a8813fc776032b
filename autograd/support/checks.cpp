#include <heddle/autograd/support/checks.h>

#include <cmath>

namespace heddle::autograd {
namespace {

bool is_float(at::ScalarType type) {
  return type == at::kHalf || type == at::kBFloat16 || type == at::kFloat || type == at::kDouble;
}

}  // namespace

void Checks::defined(std::string_view name, const at::Tensor& tensor) const {
  (*this)(tensor.defined(), name, " is an undefined tensor");
  (*this)(tensor.layout() == at::kStrided && !tensor.is_nested(), name,
          " must be a dense tensor, but is sparse or nested");
}

void Checks::floats(std::string_view name, const at::Tensor& tensor) const {
  defined(name, tensor);
  (*this)(is_float(tensor.scalar_type()), name, " must be float16, bfloat16, float32 or float64, but is ",
          tensor.scalar_type());
}

void Checks::same_device(std::string_view name, const at::Tensor& tensor, std::string_view other_name,
                         const at::Tensor& other) const {
  (*this)(tensor.device() == other.device(), name, " is on ", tensor.device(), ", but ", other_name, " is on ",
          other.device());
}

void Checks::same_kind(std::string_view name, const at::Tensor& tensor, std::string_view other_name,
                       const at::Tensor& other) const {
  floats(name, tensor);
  same_device(name, tensor, other_name, other);
  (*this)(tensor.scalar_type() == other.scalar_type(), name, " is ", tensor.scalar_type(), ", but ", other_name, " is ",
          other.scalar_type());
}

void Checks::float_vector(std::string_view name, const at::Tensor& tensor, const c10::SymInt& size,
                          std::string_view other_name, const at::Tensor& other) const {
  floats(name, tensor);
  same_device(name, tensor, other_name, other);
  (*this)(tensor.dim() == 1 && tensor.sym_size(0) == size, name, " must be [", size, "], but is ", tensor.sym_sizes());
}

void Checks::mask_type(const at::Tensor& mask) const {
  (*this)(mask.scalar_type() == at::kBool || is_float(mask.scalar_type()),
          "the mask must be bool, float16, bfloat16, float32 or float64, but is ", mask.scalar_type(),
          " (heddle::padding_mask converts a tokenizer's mask)");
}

void Checks::mask(const at::Tensor& mask, c10::SymIntArrayRef sizes, std::string_view meaning,
                  std::string_view other_name, const at::Tensor& other) const {
  defined("the mask", mask);
  mask_type(mask);
  same_device("the mask", mask, other_name, other);
  const auto rank = static_cast<int64_t>(sizes.size());
  bool broadcasts = mask.dim() <= rank;
  for (int64_t axis = 1; broadcasts && axis <= mask.dim(); ++axis) {
    broadcasts = mask.sym_size(-axis) == sizes[rank - axis] || mask.sym_size(-axis) == 1;
  }
  (*this)(broadcasts, "the mask must broadcast to ", meaning, " = ", sizes, ", but is ", mask.sym_sizes());
}

void Checks::probability(std::string_view name, double value) const {
  (*this)(value >= 0 && value <= 1, name, " must be in [0, 1], but is ", value);
}

void Checks::epsilon(std::string_view name, double value) const {
  (*this)(value >= 0 && std::isfinite(value), name, " must be finite and not negative, but is ", value);
}

void Checks::finite(std::string_view name, double value) const {
  (*this)(std::isfinite(value), name, " must be finite, but is ", value);
}

}  // namespace heddle::autograd
