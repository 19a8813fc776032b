#include <heddle/backends/gemm/narrow_copy.h>

namespace heddle::backends::gemm {
namespace {

struct NarrowCopy : c10::BackendMeta {
  const c10::TensorImpl* owner = nullptr;
  const void* source = nullptr;
  int64_t version = 0;
  at::Tensor values;

  [[nodiscard]] bool is_current(const at::Tensor& weight) const {
    return version == weight._version() && source == weight.const_data_ptr();
  }
};

// A weight's aliases inherit what it carries, and `set_data` may give it another layout.
NarrowCopy* find_copy(const at::Tensor& weight) {
  auto* const copy = dynamic_cast<NarrowCopy*>(weight.unsafeGetTensorImpl()->get_backend_meta());
  if (copy == nullptr || copy->owner != weight.unsafeGetTensorImpl()) return nullptr;
  const at::Tensor& values = copy->values;
  const bool fits =
      values.device() == weight.device() && values.sizes() == weight.sizes() && values.strides() == weight.strides();
  return fits ? copy : nullptr;
}

}  // namespace

void keep_narrow_copy(const at::Tensor& weight, at::ScalarType type) {
  // A CUDA graph may read the copy that the weight has.
  if (const at::Tensor kept = narrow_copy_of(weight); kept.defined() && kept.scalar_type() == type) {
    kept.copy_(weight.detach());
    return mark_copy_current(weight);
  }
  c10::intrusive_ptr<NarrowCopy> copy;
  if (type != weight.scalar_type()) {
    copy = c10::make_intrusive<NarrowCopy>();
    copy->owner = weight.unsafeGetTensorImpl();
    copy->values = weight.detach().to(type);
  }
  weight.unsafeGetTensorImpl()->set_backend_meta(std::move(copy));
  mark_copy_current(weight);
}

at::Tensor narrow_copy_of(const at::Tensor& weight) {
  const NarrowCopy* const copy = find_copy(weight);
  return copy != nullptr ? copy->values : at::Tensor();
}

void mark_copy_current(const at::Tensor& weight) {
  if (NarrowCopy* const copy = find_copy(weight)) {
    copy->source = weight.const_data_ptr();
    copy->version = weight._version();
  }
}

void refresh_narrow_copy(const at::Tensor& weight) {
  const NarrowCopy* const copy = find_copy(weight);
  if (copy == nullptr || copy->is_current(weight)) return;
  copy->values.copy_(weight.detach());
  mark_copy_current(weight);
}

at::Tensor current_copy_of(const at::Tensor& weight, at::ScalarType type) {
  const NarrowCopy* const copy = find_copy(weight);
  return copy != nullptr && copy->is_current(weight) && copy->values.scalar_type() == type ? copy->values
                                                                                           : at::Tensor();
}

at::Tensor narrowed(const at::Tensor& weight, at::ScalarType type) {
  if (!weight.defined() || weight.scalar_type() == type) return weight;
  const at::Tensor copy = current_copy_of(weight, type);
  return copy.defined() ? copy : weight.to(type);
}

}  // namespace heddle::backends::gemm
