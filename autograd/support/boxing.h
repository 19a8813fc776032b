#pragma once

// Moves plain structs on and off the stack of IValues on which LibTorch's dispatcher passes an operator's arguments.

#include <ATen/core/stack.h>
#include <heddle/core/support/fields.h>
#include <torch/library.h>

#include <functional>
#include <span>

namespace heddle::autograd {

using c10::IValue;
using torch::jit::Stack;

/// Operators take an absent tensor as None; the rest of the library, as an undefined tensor.
template <typename T>
IValue box(const T& value) {
  if constexpr (std::is_same_v<T, at::Tensor>) {
    if (!value.defined()) return {};
  }
  return value;
}

template <typename T>
T unbox(const IValue& value) {
  if constexpr (std::is_same_v<T, at::Tensor>) {
    if (value.isNone()) return {};
  }
  return value.to<T>();
}

template <HasFields... Structs>
void push_fields(Stack& stack, const Structs&... values) {
  (for_each_field(values, [&](const auto& member) { stack.push_back(box(member)); }), ...);
}

/// Reads structs from a stack, one after another.
class StackReader {
 public:
  explicit StackReader(std::span<const IValue> values) : next_(values.begin()) {}

  template <HasFields Struct>
  Struct read() {
    Struct value;
    for_each_field(value, [&]<typename T>(T& member) { member = unbox<T>(*next_++); });
    return value;
  }

 private:
  std::span<const IValue>::iterator next_;
};

/// The name of a C++ type in an operator's schema.
template <typename T>
inline constexpr const char* kSchemaType = nullptr;
// clang-format off
template <> inline constexpr const char* kSchemaType<at::Tensor> = "Tensor?";
template <> inline constexpr const char* kSchemaType<bool> = "bool";
template <> inline constexpr const char* kSchemaType<int64_t> = "int";
template <> inline constexpr const char* kSchemaType<c10::SymInt> = "SymInt";
template <> inline constexpr const char* kSchemaType<double> = "float";
template <> inline constexpr const char* kSchemaType<std::optional<double>> = "float?";
template <> inline constexpr const char* kSchemaType<std::optional<at::ScalarType>> = "ScalarType?";
template <> inline constexpr const char* kSchemaType<std::string> = "str";
// clang-format on

/// Returns a struct's members as arguments of a schema, such as {"Tensor? input", "float epsilon"}.
template <HasFields Struct>
std::vector<std::string> schema_arguments() {
  std::vector<std::string> arguments;
  for_each_named_field<Struct>([&]<typename T>(std::string_view name, const T& /*member*/) {
    static_assert(kSchemaType<T> != nullptr, "add this member's type to kSchemaType");
    arguments.push_back(std::string(kSchemaType<T>).append(" ").append(name));
  });
  return arguments;
}

/// A kernel that is given an operator's arguments, and returns its results.
using BoxedKernel = std::function<Stack(const Stack&)>;

inline torch::CppFunction as_kernel(BoxedKernel kernel) {
  struct Functor : c10::OperatorKernel {
    explicit Functor(BoxedKernel given) : run(std::move(given)) {}

    void operator()(const c10::OperatorHandle& handle, c10::DispatchKeySet /*keys*/, Stack* stack) const {
      for (IValue& result : run(torch::jit::pop(*stack, handle.schema().arguments().size()))) {
        stack->push_back(std::move(result));
      }
    }

    BoxedKernel run;
  };
  return torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Functor>(std::move(kernel)));
}

}  // namespace heddle::autograd
