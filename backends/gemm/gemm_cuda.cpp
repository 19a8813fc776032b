#include <heddle/backends/gemm/gemm.h>
#include <heddle/backends/runtime/kernels_cuda.h>
#include <heddle/cuda/gemm/launch.h>

namespace heddle::backends::gemm {

void sum_rows_cuda(const at::Tensor& rows, const at::Tensor& sum) {
  const LaunchScope scope(rows);
  const cuda::gemm::RowSum problem{element_type(rows), element_type(sum), rows.size(0),
                                   rows.size(1),       address_of(rows),  address_of(sum)};
  const c10::DataPtr parts = scratch<float>(cuda::gemm::scratch_floats(problem));
  cuda::gemm::sum_rows(problem, static_cast<float*>(parts.get()), scope.stream());
}

}  // namespace heddle::backends::gemm
