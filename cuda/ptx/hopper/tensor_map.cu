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

CUtensorMap tensor_map(const HeadsView& tensor, int tile_rows) {
  static const auto encode = find_encoder();
  const auto count = [](int size) { return static_cast<cuuint64_t>(size); };
  const auto bytes = [](int size, int64_t stride) { return static_cast<cuuint64_t>(size == 1 ? 16 : 2 * stride); };
  const std::array sizes{count(tensor.columns), count(tensor.rows), count(tensor.heads), count(tensor.batch)};
  const std::array strides{bytes(tensor.rows, tensor.row_stride), bytes(tensor.heads, tensor.head_stride),
                           bytes(tensor.batch, tensor.batch_stride)};
  const std::array<cuuint32_t, 4> box{kPanelColumns, static_cast<cuuint32_t>(smaller(tile_rows, kMaxBoxRows)), 1, 1};
  const std::array<cuuint32_t, 4> steps{1, 1, 1, 1};

  CUtensorMap map;
  const auto try_encoding = [&] {
    return encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, tensor.data, sizes.data(), strides.data(), box.data(),
                  steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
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
