#include <cudaTypedefs.h>
#include <heddle/cuda/ptx/hopper/tensor_map.h>
#include <heddle/cuda/runtime/error.h>

#include <array>

namespace heddle::cuda::hopper {
namespace {

// The function is looked up at run time, so that the library loads on machines without a driver.
PFN_cuTensorMapEncodeTiled_v12000 find_encoder() {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault),
        "looking up cuTensorMapEncodeTiled");
  if (function == nullptr) throw std::runtime_error("heddle: this CUDA driver has no cuTensorMapEncodeTiled");
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

// Driver calls need a current context, which a new thread, such as autograd's, lacks.
void bind_context() {
  int device = 0;
  check(cudaGetDevice(&device), "cudaGetDevice");
  check(cudaSetDevice(device), "cudaSetDevice");
}

}  // namespace

TensorMap tensor_map(const HeadsView& tensor, int tile_rows) {
  static const auto encode = find_encoder();
  constexpr cuuint64_t kUnit = TensorMap::kUnitBytes;
  constexpr cuuint64_t kOffsets = cuuint64_t{1} << TensorMap::kOffsetBits;
  const auto units = [](int size, int64_t stride) {
    const int64_t count = size == 1 ? 1 : 2 * stride / TensorMap::kUnitBytes;
    if (count > INT32_MAX) throw std::runtime_error("heddle: Hopper's kernels take no stride of 32 GiB or more");
    return static_cast<int>(count);
  };
  TensorMap map{.batch_stride = units(tensor.batch, tensor.batch_stride),
                .head_stride = units(tensor.heads, tensor.head_stride),
                .row_stride = units(tensor.rows, tensor.row_stride),
                .rows = tensor.rows};
  const std::array sizes{static_cast<cuuint64_t>(tensor.columns), static_cast<cuuint64_t>(tensor.rows), kOffsets,
                         kOffsets};
  const std::array strides{static_cast<cuuint64_t>(map.row_stride) * kUnit, kUnit, kOffsets * kUnit};
  const std::array<cuuint32_t, 4> box{kPanelColumns, static_cast<cuuint32_t>(smaller(tile_rows, kMaxBoxRows)), 1, 1};
  const std::array<cuuint32_t, 4> steps{1, 1, 1, 1};
  const auto try_encoding = [&] {
    return encode(&map.descriptor, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, tensor.data, sizes.data(), strides.data(),
                  box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                  CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  if (try_encoding() == CUDA_SUCCESS) return map;
  bind_context();
  const CUresult status = try_encoding();
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("heddle: cuTensorMapEncodeTiled failed with driver error " + std::to_string(status));
  }
  return map;
}

}  // namespace heddle::cuda::hopper
