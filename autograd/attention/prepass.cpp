#include <ATen/core/dispatch/Dispatcher.h>
#include <heddle/autograd/attention/mask_forms.h>
#include <heddle/autograd/attention/prepass.h>
#include <heddle/backends/attention/flash/flash.h>
#include <heddle/backends/runtime/kernels.h>
#include <heddle/backends/runtime/stream_origin.h>
#include <torch/library.h>

#include <atomic>

namespace heddle::autograd {
namespace {

at::Tensor empty_prepass_result(const at::Tensor& tensor, int64_t block_size) {
  return block_size == 0 ? backends::flash::empty_mask_summary(tensor)
                         : backends::flash::empty_block_lists(tensor, block_size);
}

at::Tensor prepass_kernel(const at::Tensor& tensor, int64_t block_size) {
  at::Tensor result = empty_prepass_result(tensor, block_size);
  if constexpr (backends::kWithCuda) {
    block_size == 0 ? backends::flash::summarize_mask(tensor, result)
                    : backends::flash::list_blocks(tensor, block_size, result);
  }
  return result;
}

TORCH_LIBRARY_FRAGMENT(heddle, library) {
  library.def("_prepass(Tensor tensor, int block_size) -> Tensor");
  library.impl("_prepass", c10::DispatchKey::CUDA, prepass_kernel);
  library.impl("_prepass", c10::DispatchKey::Meta, empty_prepass_result);
}

struct PrepassResult : c10::BackendMeta {
  PrepassResult(const at::Tensor& tensor, int64_t size)
      : examined((size == 0 ? four_axis_mask(tensor, {1}) : four_axis_layout(tensor, {1})).detach()),
        found(run_prepass(examined, size)),
        block_size(size),
        version(version_of(tensor)),
        origin(tensor.device()) {}

  at::Tensor examined;  ///< 4-D
  at::Tensor found;
  int64_t block_size;
  int64_t version;
  backends::StreamOrigin origin;
};

}  // namespace

int64_t version_of(const at::Tensor& tensor) {
  static std::atomic<int64_t> unrecorded = 0;
  return tensor.is_inference() ? --unrecorded : tensor._version();
}

at::Tensor run_prepass(const at::Tensor& tensor, int64_t block_size) {
  static const auto kOperator =
      c10::Dispatcher::singleton().findSchemaOrThrow("heddle::_prepass", "").typed<decltype(prepass_kernel)>();
  return kOperator.call(tensor.detach(), block_size);
}

at::Tensor with_prepass_result(const at::Tensor& tensor, int64_t block_size) {
  at::Tensor alias = tensor.alias();
  if (tensor.dim() <= 4 && !tensor.is_inference() && backends::flash::runs_on(tensor.device())) {
    alias.unsafeGetTensorImpl()->set_backend_meta(c10::make_intrusive<PrepassResult>(tensor, block_size));
  }
  return alias;
}

at::Tensor prepass_result_of(const at::Tensor& given, const at::Tensor& four_axes, int64_t block_size) {
  const auto* result = dynamic_cast<const PrepassResult*>(given.unsafeGetTensorImpl()->get_backend_meta());
  if (result == nullptr || result->block_size != block_size || result->version != version_of(given) ||
      !result->origin.is_readable()) {
    return {};
  }
  result->origin.share_with_current_stream({result->examined, result->found});
  // A 3-D mask's first axis stands for heads in some functions and for the batch in others.
  for (const bool swapped : {false, true}) {
    const auto arranged = [&](const at::Tensor& tensor) { return swapped ? tensor.transpose(0, 1) : tensor; };
    const at::Tensor examined = arranged(result->examined);
    if (examined.sizes() == four_axes.sizes() && examined.squeeze().is_set_to(four_axes.squeeze())) {
      return arranged(result->found);
    }
  }
  return {};
}

}  // namespace heddle::autograd
