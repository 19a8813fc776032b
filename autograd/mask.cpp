#include <heddle/autograd/checks.h>
#include <heddle/autograd/inner_operator.h>
#include <heddle/autograd/mask.h>
#include <heddle/autograd/mask_forms.h>
#include <heddle/backends/flash.h>
#include <heddle/backends/kernels.h>

#include <algorithm>

namespace heddle {
namespace {

void summarize_kernel(const at::Tensor& mask, const at::Tensor& summary) {
  if constexpr (backends::kWithCuda) backends::flash::summarize_mask(mask, summary);
}

const autograd::InnerOperator<summarize_kernel> kSummarize("_summarize_mask(Tensor mask, Tensor(a!) summary) -> ()");

int64_t version_of(const at::Tensor& tensor) { return tensor.is_inference() ? 0 : tensor._version(); }

// Rides on a tensor, so that functions, operators and modules need no second kind of mask argument.
struct Findings : c10::BackendMeta {
  at::Tensor summarized;  ///< 4-D
  at::Tensor summary;
  int64_t version = 0;
};

}  // namespace

at::Tensor padding_mask(const at::Tensor& attention_mask) {
  const autograd::Checks check("padding_mask");
  check.defined("attention_mask", attention_mask);
  check(attention_mask.dim() == 2, "attention_mask must be [B, S], but is ", attention_mask.sym_sizes());
  return attention_mask.ne(0).unsqueeze(1).unsqueeze(1);
}

PreparedMask::PreparedMask(const at::Tensor& mask) {
  const autograd::Checks check("PreparedMask");
  check.defined("mask", mask);
  check.mask_type(mask);
  tensor_ = mask.alias();
  if (mask.dim() > 4 || !backends::flash::runs_on(mask.device())) return;
  auto findings = c10::make_intrusive<Findings>();
  findings->summarized = autograd::four_axis_mask(mask, {1}).detach();
  findings->summary = autograd::summarize(findings->summarized);
  findings->version = version_of(mask);
  tensor_.unsafeGetTensorImpl()->set_backend_meta(std::move(findings));
}

namespace autograd {

at::Tensor four_axis_mask(const at::Tensor& mask, c10::SymIntArrayRef batch_sizes) {
  at::Tensor cut = with_rank(mask, static_cast<int64_t>(batch_sizes.size()) + 3);
  for (int64_t axis = 0; axis < cut.dim() && !mask.requires_grad(); ++axis) {
    if (cut.sym_stride(axis) == 0 && cut.sym_size(axis) > 1) cut = cut.narrow(axis, 0, 1);
  }
  if (cut.dim() == 4) return cut;
  std::vector<c10::SymInt> sizes = cut.sym_sizes().vec();
  if (std::any_of(sizes.begin(), sizes.end() - 3, [](const c10::SymInt& size) { return size != 1; })) {
    std::ranges::copy(batch_sizes, sizes.begin());
  }
  return cut.expand_symint(sizes).flatten(0, -4);
}

at::Tensor dropout_mask_or_ones(const at::Tensor& keeps, const at::Tensor& probabilities) {
  return keeps.defined() ? keeps : probabilities.new_ones({}, at::kBool).expand_as(probabilities);
}

at::Tensor summarize(const at::Tensor& mask) {
  at::Tensor summary = backends::flash::empty_mask_summary(mask);
  kSummarize(mask.detach(), summary);
  return summary;
}

at::Tensor prepared_summary(const at::Tensor& given, const at::Tensor& mask) {
  const auto* findings = dynamic_cast<const Findings*>(given.unsafeGetTensorImpl()->get_backend_meta());
  if (findings == nullptr || findings->version != version_of(given)) return {};
  // A 3-D mask's first axis stands for heads in some functions and for the batch in others.
  for (const bool swapped : {false, true}) {
    const auto arranged = [&](const at::Tensor& tensor) { return swapped ? tensor.transpose(0, 1) : tensor; };
    const at::Tensor summarized = arranged(findings->summarized);
    if (summarized.sizes() == mask.sizes() && summarized.squeeze().is_set_to(mask.squeeze())) {
      return arranged(findings->summary);
    }
  }
  return {};
}

}  // namespace autograd
}  // namespace heddle
