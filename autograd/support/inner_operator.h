#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

namespace heddle::autograd {

/// Puts a kernel in LibTorch's dispatcher, where the profiler and tracers see it. The kernel returns nothing and fills
/// tensors that its caller has allocated, so on meta tensors there is nothing to do.
template <auto& kKernel>
class InnerOperator {
 public:
  explicit InnerOperator(const char* schema) : handle_(define(schema)) {}

  template <typename... Arguments>
  void operator()(const Arguments&... arguments) const {
    handle_.call(arguments...);
  }

 private:
  using Signature = std::remove_reference_t<decltype(kKernel)>;

  static void do_nothing(const c10::OperatorHandle& handle, c10::Stack* stack) {
    torch::jit::drop(*stack, handle.schema().arguments().size());
  }

  c10::TypedOperatorHandle<Signature> define(const char* schema) {
    const std::string name(schema, std::string_view(schema).find('('));
    library_.def(schema);
    library_.impl(name.c_str(), c10::DispatchKey::CompositeExplicitAutograd, &kKernel);
    library_.impl(name.c_str(), c10::DispatchKey::Meta, torch::CppFunction::makeFromBoxedFunction<&do_nothing>());
    library_.impl(name.c_str(), c10::DispatchKey::Autograd, torch::CppFunction::makeFallthrough());
    return c10::Dispatcher::singleton().findSchemaOrThrow(("heddle::" + name).c_str(), "").typed<Signature>();
  }

  torch::Library library_{torch::Library::FRAGMENT, "heddle", std::nullopt, __FILE__, __LINE__};
  c10::TypedOperatorHandle<Signature> handle_;
};

/// Operators take and give absent tensors as empty optionals; the rest of the library, as undefined tensors.
using MaybeTensor = std::optional<at::Tensor>;

inline MaybeTensor maybe(const at::Tensor& tensor) { return tensor.defined() ? MaybeTensor(tensor) : std::nullopt; }
inline at::Tensor plain(const MaybeTensor& tensor) { return tensor.value_or(at::Tensor()); }

}  // namespace heddle::autograd
