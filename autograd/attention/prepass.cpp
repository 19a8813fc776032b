#include <heddle/autograd/attention/mask_forms.h>
#include <heddle/autograd/attention/prepass.h>
#include <heddle/autograd/support/inner_operator.h>
#include <heddle/backends/attention/flash/flash.h>
#include <heddle/backends/runtime/kernels.h>

namespace heddle::autograd {
namespace {

void pre_pass_kernel(const at::Tensor& tensor, int64_t block_size, const at::Tensor& findings) {
  if constexpr (backends::kWithCuda) {
    block_size == 0 ? backends::flash::summarize_mask(tensor, findings)
                    : backends::flash::list_blocks(tensor, block_size, findings);
  }
}

const InnerOperator<pre_pass_kernel> kPrePass("_pre_pass(Tensor tensor, int block_size, Tensor(a!) findings) -> ()");

struct Findings : c10::BackendMeta {
  at::Tensor examined;  ///< 4-D
  at::Tensor found;
  int64_t block_size = 0;
  int64_t version = 0;
};

}  // namespace

at::Tensor run_pre_pass(const at::Tensor& tensor, int64_t block_size) {
  at::Tensor found = block_size == 0 ? backends::flash::empty_mask_summary(tensor)
                                     : backends::flash::empty_block_lists(tensor, block_size);
  kPrePass(tensor.detach(), block_size, found);
  return found;
}

at::Tensor with_findings(const at::Tensor& tensor, int64_t block_size) {
  at::Tensor alias = tensor.alias();
  if (tensor.dim() > 4 || !backends::flash::runs_on(tensor.device())) return alias;
  auto findings = c10::make_intrusive<Findings>();
  findings->examined = (block_size == 0 ? four_axis_mask(tensor, {1}) : four_axis_layout(tensor, {1})).detach();
  findings->found = run_pre_pass(findings->examined, block_size);
  findings->block_size = block_size;
  findings->version = version_of(tensor);
  alias.unsafeGetTensorImpl()->set_backend_meta(std::move(findings));
  return alias;
}

at::Tensor findings_of(const at::Tensor& given, const at::Tensor& four_axes, int64_t block_size) {
  const auto* findings = dynamic_cast<const Findings*>(given.unsafeGetTensorImpl()->get_backend_meta());
  if (findings == nullptr || findings->block_size != block_size || findings->version != version_of(given)) return {};
  // A 3-D mask's first axis stands for heads in some functions and for the batch in others.
  for (const bool swapped : {false, true}) {
    const auto arranged = [&](const at::Tensor& tensor) { return swapped ? tensor.transpose(0, 1) : tensor; };
    const at::Tensor examined = arranged(findings->examined);
    if (examined.sizes() == four_axes.sizes() && examined.squeeze().is_set_to(four_axes.squeeze())) {
      return arranged(findings->found);
    }
  }
  return {};
}

}  // namespace heddle::autograd
