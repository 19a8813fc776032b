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
  if (value.isNone()) return T();
  if constexpr (std::is_same_v<T, std::vector<c10::SymInt>>) {
    return value.toSymIntVector();
  } else {
    return value.to<T>();
  }
}

/// The dispatcher takes at most 64 arguments. So the plain numbers, flags and enums of structs that are pushed together
/// share one list of doubles, which follows their other members.
template <typename T>
inline constexpr bool kIsNumber = std::is_arithmetic_v<T> || std::is_enum_v<T>;
template <typename T>
inline constexpr bool kIsNumber<std::optional<T>> = kIsNumber<T>;

template <typename T>
void push_number(std::vector<double>& numbers, const T& value) {
  if constexpr (std::is_arithmetic_v<T> || std::is_enum_v<T>) {
    numbers.push_back(static_cast<double>(value));
  } else {
    numbers.push_back(value ? 1 : 0);
    if (value) push_number(numbers, *value);
  }
}

template <typename T>
void read_number(const c10::List<double>& numbers, size_t& next, T& value) {
  if constexpr (std::is_enum_v<T>) {
    value = static_cast<T>(static_cast<int>(numbers.get(next++)));
  } else if constexpr (std::is_arithmetic_v<T>) {
    value = static_cast<T>(numbers.get(next++));
  } else if (numbers.get(next++) != 0) {
    read_number(numbers, next, value.emplace());
  }
}

template <HasFields... Structs>
void push_fields(Stack& stack, const Structs&... values) {
  std::vector<double> numbers;
  const auto push = [&]<typename T>(const T& member) {
    if constexpr (kIsNumber<T>) {
      push_number(numbers, member);
    } else {
      stack.push_back(box(member));
    }
  };
  (for_each_field(values, push), ...);
  if (!numbers.empty()) stack.emplace_back(numbers);
}

class StackReader {
 public:
  explicit StackReader(std::span<const IValue> values) : next_(values.begin()) {}

  /// Reads the structs that the next call of `push_fields` has put on the stack.
  template <HasFields... Structs>
  void read(Structs&... values) {
    bool has_numbers = false;
    const auto read_boxed = [&]<typename T>([[maybe_unused]] T& member) {
      has_numbers |= kIsNumber<T>;
      if constexpr (!kIsNumber<T>) member = unbox<T>(*next_++);
    };
    (for_each_field(values, read_boxed), ...);
    if (!has_numbers) return;
    const c10::List<double> numbers = next_++->toDoubleList();
    size_t place = 0;
    const auto read_listed = [&]<typename T>([[maybe_unused]] T& member) {
      if constexpr (kIsNumber<T>) read_number(numbers, place, member);
    };
    (for_each_field(values, read_listed), ...);
  }

 private:
  std::span<const IValue>::iterator next_;
};

/// The name of a C++ type in an operator's schema.
template <typename T>
inline constexpr const char* kSchemaType = nullptr;
// clang-format off
template <> inline constexpr const char* kSchemaType<at::Tensor> = "Tensor?";
template <> inline constexpr const char* kSchemaType<c10::SymInt> = "SymInt";
template <> inline constexpr const char* kSchemaType<std::vector<c10::SymInt>> = "SymInt[]";
template <> inline constexpr const char* kSchemaType<std::string> = "str";
// clang-format on

/// Returns the structs' members as arguments of a schema, such as {"Tensor? input", "float[] numbers"}.
template <HasFields... Structs>
std::vector<std::string> schema_arguments() {
  std::vector<std::string> arguments;
  bool has_numbers = false;
  const auto add = [&]<typename T>(std::string_view name, const T& /*member*/) {
    static_assert(kIsNumber<T> || kSchemaType<T> != nullptr, "add this member's type to kSchemaType");
    has_numbers |= kIsNumber<T>;
    if constexpr (!kIsNumber<T>) arguments.push_back(std::string(kSchemaType<T>).append(" ").append(name));
  };
  (for_each_named_field<Structs>(add), ...);
  if (has_numbers) arguments.emplace_back("float[] numbers");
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
