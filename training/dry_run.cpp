// A dry run puts a dispatch key between autograd and the CPU's kernels. LibTorch treats that key as a backend without
// kernels of its own, so most operators come down to allocating a result, and an `out=` or in-place call that writes
// it. The key's fallback skips such a call if it involves a large tensor. The meta device cannot serve instead: in C++
// it lacks autocast and many operators, and no parameter can be moved to it.

#include <ATen/native/ConvUtils.h>
#include <ATen/ops/index_select_cpu_dispatch.h>
#include <heddle/autograd/support/boxing.h>
#include <heddle/autograd/support/dry_run.h>
#include <heddle/training/dry_run.h>
#include <heddle/training/support/counting_allocator.h>
#include <heddle/training/support/random_state.h>

namespace heddle {
namespace {

using autograd::Stack;

// A key that LibTorch leaves to extensions.
constexpr c10::DispatchKey kDryRunKey = c10::DispatchKey::CustomRNGKeyId;

// Smaller tensors are computed, since code may read their values, as it does the lengths of packed sequences.
constexpr int64_t kMostComputed = 1 << 14;

void skip_large_writes(const c10::OperatorHandle& handle, c10::DispatchKeySet keys, Stack* stack) {
  const c10::FunctionSchema& schema = handle.schema();
  const at::ArrayRef<c10::IValue> arguments = torch::jit::last(*stack, schema.arguments().size());
  Stack written;
  bool is_large = false;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!arguments[i].isTensor()) continue;
    const int64_t size = arguments[i].toTensor().numel();
    is_large = is_large || size > kMostComputed;
    // An empty result has yet to be given its shape.
    if (size > 0 && schema.is_mutable({c10::SchemaArgType::input, i})) written.push_back(arguments[i]);
  }
  if (!is_large || written.empty() || written.size() != schema.returns().size() ||
      handle.hasTag(at::Tag::inplace_view)) {
    return handle.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kDryRunKey), stack);
  }
  torch::jit::drop(*stack, arguments.size());
  stack->insert(stack->end(), written.begin(), written.end());
}

// The operators below allocate and compute in one kernel, so they need their shapes spelled out.

Stack dry_index_select(const Stack& arguments) {
  const at::Tensor& source = arguments[0].toTensor();
  const at::Tensor& index = arguments[2].toTensor();
  if (source.numel() <= kMostComputed && index.numel() <= kMostComputed) {
    return {at::cpu::index_select(source, arguments[1].toInt(), index)};
  }
  std::vector<int64_t> sizes = source.sizes().vec();
  sizes[at::maybe_wrap_dim(arguments[1].toInt(), source.dim())] = index.numel();
  return {source.new_empty(sizes)};
}

Stack dry_embedding_backward(const Stack& arguments) {
  const at::Tensor& gradient = arguments[0].toTensor();
  return {gradient.new_empty({arguments[2].toInt(), gradient.size(-1)})};
}

Stack dry_convolution(const Stack& arguments) {
  const at::Tensor& input = arguments[0].toTensor();
  const at::IntArrayRef weight = arguments[1].toTensor().sizes();
  const auto for_each_axis = [&](size_t place) {
    std::vector<int64_t> numbers = arguments[place].toIntVector();
    numbers.resize(weight.size() - 2, numbers.front());
    return numbers;
  };
  const auto [stride, padding, dilation] = std::array{for_each_axis(3), for_each_axis(4), for_each_axis(5)};
  const bool is_transposed = arguments[6].toBool();
  return {input.new_empty(is_transposed
                              ? at::native::conv_input_size(input.sizes(), weight, padding, for_each_axis(7), stride,
                                                            dilation, arguments[8].toInt())
                              : at::native::conv_output_size(input.sizes(), weight, padding, stride, dilation))};
}

Stack dry_convolution_backward(const Stack& arguments) {
  const at::Tensor& gradient = arguments[0].toTensor();
  const c10::List<bool> wanted = arguments.back().toBoolList();
  const auto result = [&](size_t place, at::IntArrayRef sizes) {
    return wanted.get(place) ? gradient.new_empty(sizes) : at::Tensor();
  };
  return {result(0, arguments[1].toTensor().sizes()), result(1, arguments[2].toTensor().sizes()),
          result(2, {gradient.size(1)})};
}

Stack dry_group_norm(const Stack& arguments) {
  const at::Tensor& input = arguments[0].toTensor();
  const auto statistic = [&] { return input.new_empty({arguments[3].toInt(), arguments[6].toInt()}, at::kFloat); };
  return {empty_contiguous(input), statistic(), statistic()};
}

Stack dry_group_norm_backward(const Stack& arguments) {
  const c10::List<bool> wanted = arguments.back().toBoolList();
  const auto result = [&](size_t place, const c10::IValue& like) {
    return wanted.get(place) ? empty_contiguous(autograd::unbox<at::Tensor>(like)) : at::Tensor();
  };
  return {result(0, arguments[1]), result(1, arguments[4]), result(2, arguments[4])};
}

}  // namespace

namespace training {

/// The kernels of kDryRunKey, which are registered only while a dry run lives.
class DryRunKernels {
 public:
  DryRunKernels() {
    all_.fallback(torch::CppFunction::makeFromBoxedFunction<skip_large_writes>());
    aten_.impl("copy_", torch::CppFunction::makeFromBoxedFunction<skip_large_writes>());
    aten_.impl("index_select", autograd::as_kernel(dry_index_select));
    aten_.impl("embedding_dense_backward", autograd::as_kernel(dry_embedding_backward));
    aten_.impl("convolution", autograd::as_kernel(dry_convolution));
    aten_.impl("convolution_backward", autograd::as_kernel(dry_convolution_backward));
    aten_.impl("native_group_norm", autograd::as_kernel(dry_group_norm));
    aten_.impl("native_group_norm_backward", autograd::as_kernel(dry_group_norm_backward));
  }

 private:
  torch::Library all_{torch::Library::IMPL, "_", kDryRunKey, __FILE__, __LINE__};
  torch::Library aten_{torch::Library::IMPL, "aten", kDryRunKey, __FILE__, __LINE__};
};

}  // namespace training

struct DryRun::State {
  explicit State(int64_t max_tensor_bytes) : allocator(max_tensor_bytes) {}

  training::CountingAllocator allocator;
  at::Tensor random_state = training::random_state(at::kCPU);
  training::DryRunKernels kernels;
  c10::impl::IncludeDispatchKeyGuard key{kDryRunKey};
};

DryRun::DryRun(c10::DeviceType device, int64_t max_tensor_bytes) : state_(std::make_unique<State>(max_tensor_bytes)) {
  autograd::dry_run_device() = device;
}

// NOLINTNEXTLINE(bugprone-exception-escape): only an accelerator's generator can be missing
DryRun::~DryRun() {
  autograd::dry_run_device().reset();
  training::set_random_state(at::kCPU, state_->random_state);
}

int64_t DryRun::bytes() const { return state_->allocator.count().bytes; }
int64_t DryRun::peak_bytes() const { return state_->allocator.count().peak; }
void DryRun::reset_peak() { state_->allocator.reset_peak(); }

}  // namespace heddle
