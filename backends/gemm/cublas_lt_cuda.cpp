// cuBLASLt's matrices are column-major, so it is asked for the transposed result: right^T @ left^T.

#include <ATen/ops/addcmul.h>
#include <ATen/ops/mul.h>
#include <cublasLt.h>
#include <heddle/backends/gemm/backend.h>
#include <heddle/backends/runtime/kernels.h>
#include <heddle/backends/runtime/kernels_cuda.h>

#include <bit>
#include <map>
#include <mutex>

namespace heddle::backends::gemm {
namespace {

void check_status(cublasStatus_t status, const char* name) {
  TORCH_CHECK(status == CUBLAS_STATUS_SUCCESS, "heddle: ", name, " failed with status ", static_cast<int>(status));
}

#define HEDDLE_LT(name)                                                                     \
  ([] {                                                                                     \
    static auto* const kFound = reinterpret_cast<decltype(name)*>(find_in_libtorch(#name)); \
    return kFound;                                                                          \
  }())
#define HEDDLE_CALL_LT(name, ...) check_status(HEDDLE_LT(name)(__VA_ARGS__), #name)

template <typename Pointer>
using Owned = std::unique_ptr<std::remove_pointer_t<Pointer>, cublasStatus_t (*)(Pointer)>;

cudaDataType_t data_type(const at::Tensor& tensor) {
  if (tensor.scalar_type() == at::kFloat) return CUDA_R_32F;
  if (tensor.element_size() == 1) return tensor.scalar_type() == at::kFloat8_e4m3fn ? CUDA_R_8F_E4M3 : CUDA_R_8F_E5M2;
  return tensor.scalar_type() == at::kHalf ? CUDA_R_16F : CUDA_R_16BF;
}

bool has_dense_rows(const at::Tensor& matrix) { return matrix.stride(1) == 1 && matrix.stride(0) >= matrix.size(1); }

/// A matrix as it lies in memory, with dense rows.
struct Stored {
  Stored(const at::Tensor& matrix, bool may_transpose)
      : is_transposed(may_transpose && !has_dense_rows(matrix) && has_dense_rows(matrix.t())),
        rows(is_transposed ? matrix.t() : matrix) {
    if (!has_dense_rows(rows)) rows = rows.new_empty(rows.sizes()).copy_(rows);
    cublasLtMatrixLayout_t made = nullptr;
    HEDDLE_CALL_LT(cublasLtMatrixLayoutCreate, &made, data_type(rows), rows.size(1), rows.size(0), rows.stride(0));
    layout.reset(made);
  }

  bool is_transposed;
  at::Tensor rows;
  Owned<cublasLtMatrixLayout_t> layout{nullptr, HEDDLE_LT(cublasLtMatrixLayoutDestroy)};
};

/// One GEMM in cuBLASLt's terms: D = A B + C + bias. Under GELU that sum is the auxiliary output.
class Matmul {
 public:
  Matmul(const at::Tensor& left, const at::Tensor& right, const at::Tensor& result, const Epilogue& epilogue)
      : a_(right, true),
        b_(left, true),
        c_(epilogue.addend.defined() ? epilogue.addend : result, false),
        d_(epilogue.gelu.defined() ? epilogue.gelu : result, false),
        before_gelu_(epilogue.gelu.defined() ? result : at::Tensor()),
        bias_(epilogue.bias.defined() ? epilogue.bias.contiguous() : epilogue.bias),
        alpha_(static_cast<float>(epilogue.factor)),
        beta_(epilogue.addend.defined() ? 1 : 0) {
    cublasLtMatmulDesc_t made = nullptr;
    HEDDLE_CALL_LT(cublasLtMatmulDescCreate, &made, CUBLAS_COMPUTE_32F, CUDA_R_32F);
    description_.reset(made);
    set(CUBLASLT_MATMUL_DESC_TRANSA, a_.is_transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
    set(CUBLASLT_MATMUL_DESC_TRANSB, b_.is_transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
    if (bias_.defined()) {
      set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
      set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, address_of(bias_));
    }
    if (before_gelu_.defined()) {
      set(CUBLASLT_MATMUL_DESC_EPILOGUE,
          bias_.defined() ? CUBLASLT_EPILOGUE_GELU_AUX_BIAS : CUBLASLT_EPILOGUE_GELU_AUX);
      set(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, address_of(before_gelu_));
      set(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, before_gelu_.stride(0));
    }
  }

  /// Gives FP8 operands their scales: one each, or one for each row of the result and one for each column. The forward
  /// GEMM, which is the one without a gradient in E5M2, may round its partial sums.
  void scale(const at::Tensor& of_left, const at::Tensor& of_right) {
    set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, address_of(of_right));
    set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, address_of(of_left));
    set(CUBLASLT_MATMUL_DESC_FAST_ACCUM, static_cast<int8_t>(a_.rows.scalar_type() == b_.rows.scalar_type()));
    scales_rows_ = of_left.defined() && of_left.dim() > 0;
#if CUBLAS_VERSION >= 120900
    for (const auto mode : {CUBLASLT_MATMUL_DESC_A_SCALE_MODE, CUBLASLT_MATMUL_DESC_B_SCALE_MODE}) {
      if (scales_rows_) set(mode, int32_t{CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F});
    }
#endif
  }

  /// Returns all that the choice of an algorithm depends on.
  [[nodiscard]] std::vector<int64_t> key() const {
    std::vector<int64_t> key{alignment(), bias_.defined(), before_gelu_.defined(), beta_ != 0, scales_rows_};
    for (const Stored* matrix : {&a_, &b_, &c_, &d_}) {
      const at::Tensor& rows = matrix->rows;
      key.insert(key.end(), {matrix->is_transposed, data_type(rows), rows.size(0), rows.size(1), rows.stride(0)});
    }
    return key;
  }

  /// Takes the heuristic's first choice. Timing several would make a result depend on the moment.
  [[nodiscard]] std::optional<cublasLtMatmulHeuristicResult_t> choose(cublasLtHandle_t handle) const {
    cublasLtMatmulPreference_t made = nullptr;
    HEDDLE_CALL_LT(cublasLtMatmulPreferenceCreate, &made);
    const Owned<cublasLtMatmulPreference_t> preference(made, HEDDLE_LT(cublasLtMatmulPreferenceDestroy));
    const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
      HEDDLE_CALL_LT(cublasLtMatmulPreferenceSetAttribute, made, attribute, &value, sizeof(value));
    };
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{32} << 20);
    prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
    for (const auto attribute :
         {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
          CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
      prefer(attribute, alignment());
    }
    cublasLtMatmulHeuristicResult_t choice{};
    int found = 0;
    const cublasStatus_t status =
        HEDDLE_LT(cublasLtMatmulAlgoGetHeuristic)(handle, description_.get(), a_.layout.get(), b_.layout.get(),
                                                  c_.layout.get(), d_.layout.get(), made, 1, &choice, &found);
    return status == CUBLAS_STATUS_SUCCESS && found > 0 ? std::optional(choice) : std::nullopt;
  }

  void run(cublasLtHandle_t handle, const cublasLtMatmulHeuristicResult_t& choice, cudaStream_t stream) const {
    const c10::DataPtr workspace = scratch<char>(static_cast<int64_t>(choice.workspaceSize));
    HEDDLE_CALL_LT(cublasLtMatmul, handle, description_.get(), &alpha_, address_of(a_.rows), a_.layout.get(),
                   address_of(b_.rows), b_.layout.get(), &beta_, address_of(c_.rows), c_.layout.get(),
                   address_of(d_.rows), d_.layout.get(), &choice.algo, workspace.get(), choice.workspaceSize, stream);
  }

 private:
  template <typename Value>
  void set(cublasLtMatmulDescAttributes_t attribute, Value value) {
    HEDDLE_CALL_LT(cublasLtMatmulDescSetAttribute, description_.get(), attribute, static_cast<const void*>(&value),
                   sizeof(Value));
  }

  /// Returns the bytes to which every address is aligned.
  [[nodiscard]] uint32_t alignment() const {
    uintptr_t bits = 256;
    for (const at::Tensor* tensor : {&a_.rows, &b_.rows, &c_.rows, &d_.rows, &before_gelu_, &bias_}) {
      bits |= reinterpret_cast<uintptr_t>(address_of(*tensor));
    }
    return 1U << static_cast<unsigned>(std::countr_zero(bits));
  }

  Stored a_;
  Stored b_;
  Stored c_;
  Stored d_;
  at::Tensor before_gelu_;
  at::Tensor bias_;
  float alpha_;
  float beta_;
  bool scales_rows_ = false;
  Owned<cublasLtMatmulDesc_t> description_{nullptr, HEDDLE_LT(cublasLtMatmulDescDestroy)};
};

/// All threads share a GPU's handle, and the algorithms that have been chosen for it.
class DeviceState {
 public:
  bool run(const Matmul& matmul, cudaStream_t stream) {
    constexpr size_t kMostChoices = 4096;
    std::unique_lock lock(mutex_);
    if (handle_ == nullptr) HEDDLE_CALL_LT(cublasLtCreate, &handle_);
    if (choices_.size() == kMostChoices) choices_.clear();
    const auto [entry, is_new] = choices_.try_emplace(matmul.key());
    if (is_new) entry->second = matmul.choose(handle_);
    const std::optional<cublasLtMatmulHeuristicResult_t> choice = entry->second;
    lock.unlock();
    if (choice) matmul.run(handle_, *choice, stream);
    return choice.has_value();
  }

 private:
  std::mutex mutex_;
  cublasLtHandle_t handle_ = nullptr;
  std::map<std::vector<int64_t>, std::optional<cublasLtMatmulHeuristicResult_t>> choices_;
};

bool run_matmul(const Matmul& matmul, const at::Tensor& result) {
  static std::array<DeviceState, C10_COMPILE_TIME_MAX_GPUS> devices;
  const LaunchScope scope(result);
  return devices.at(result.get_device()).run(matmul, scope.stream());
}

bool suits_cublas_lt(const Operand& left, const Operand& right, const at::Tensor& result) {
  return result.scalar_type() != at::kDouble && suits_kernels(left.values) && right.values.numel() > 0 &&
         HEDDLE_LT(cublasLtMatmul) != nullptr && has_dense_rows(result);
}

// Only Hopper has scales for rows, and only since cuBLAS 12.9.
bool takes_row_scales(at::Device device) {
  constexpr int kFirstVersion = 120900;
  return CUBLAS_VERSION >= kFirstVersion && HEDDLE_LT(cublasLtGetVersion)() >= kFirstVersion &&
         runs_hopper_kernels(device);
}

}  // namespace

bool multiply_in_cublas_lt(const Operand& left, const Operand& right, const at::Tensor& result,
                           const Epilogue& epilogue) {
  if (left.values.element_size() != 2 || !suits_cublas_lt(left, right, result)) return false;
  if (epilogue.gelu.defined() && result.size(1) % 8 != 0) return false;  // The auxiliary output must be aligned.
  const Matmul matmul(left.to(left.values.scalar_type()), right.to(right.values.scalar_type()), result, epilogue);
  return run_matmul(matmul, result);
}

bool multiply_float8_in_cublas_lt(const Operand& left, const Operand& right, const at::Tensor& result,
                                  const Epilogue& epilogue) {
  if (left.is_transposed || !right.is_transposed || !suits_cublas_lt(left, right, result)) return false;
  const auto multiply_scaled = [&](const at::Tensor& of_left, const at::Tensor& of_right, const at::Tensor& target,
                                   const Epilogue& after) {
    Matmul matmul(left.values, right.values.t(), target, after);
    matmul.scale(of_left, of_right);
    return run_matmul(matmul, target);
  };
  if (!left.scales.defined() || left.scales.dim() == 0)
    return multiply_scaled(left.scales, right.scales, result, epilogue);
  if (takes_row_scales(result.device()) &&
      multiply_scaled(left.scales, right.scales.expand({result.size(1)}).contiguous(), result, epilogue)) {
    return true;
  }
  // The rows are scaled in a second pass.
  const at::Tensor product = result.new_empty(result.sizes());
  if (!multiply_scaled({}, right.scales, product, {.factor = epilogue.factor})) return false;
  at::Tensor out = result;
  epilogue.addend.defined() ? at::addcmul_out(out, epilogue.addend, product, left.scales)
                            : at::mul_out(out, product, left.scales);
  if (epilogue.bias.defined()) out.add_(epilogue.bias);
  return true;
}

#undef HEDDLE_CALL_LT
#undef HEDDLE_LT

}  // namespace heddle::backends::gemm
