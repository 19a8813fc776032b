#include <ATen/DynamicLibrary.h>
#include <c10/util/hash.h>
#include <heddle/backends/runtime/kernels_cuda.h>
#include <heddle/backends/runtime/nvrtc.h>
#include <heddle/cuda/runtime/error.h>
#include <heddle/cuda/runtime/sources.h>
#include <nvrtc.h>

#include <array>

namespace heddle::backends::nvrtc {
namespace {

// The kernels include these, and nvrtc_prelude.cuh stands in for them all.
constexpr std::array kForeignHeaders{"algorithm", "bit",         "cmath",       "concepts",
                                     "cstddef",   "cstdint",     "cstring",     "type_traits",
                                     "cuda.h",    "cuda_bf16.h", "cuda_fp16.h", "cuda_runtime_api.h"};

at::DynamicLibrary& library() {
  // The first is LibTorch's own link to its NVRTC, which loads only where there is a driver.
  static at::DynamicLibrary opened("libcaffe2_nvrtc.so", c10::str("libnvrtc.so.", CUDART_VERSION / 1000).c_str(),
                                   /*leak_handle=*/true);
  return opened;
}

#define HEDDLE_NVRTC(name) (reinterpret_cast<decltype(name)*>(library().sym(#name)))
#define HEDDLE_CALL_NVRTC(name, ...) check_result(HEDDLE_NVRTC(name)(__VA_ARGS__), #name)

void check_result(nvrtcResult result, const char* name) {
  TORCH_CHECK(result == NVRTC_SUCCESS, "heddle: ", name, " failed with ", HEDDLE_NVRTC(nvrtcGetErrorString)(result));
}

std::vector<std::string> options_of(const Request& request) {
  // With -default-device, the host functions in the headers pass for device functions that nothing calls.
  return {c10::str("-arch=sm_", request.capability, request.capability == 90 ? "a" : ""),
          "-std=c++20",
          "-default-device",
          "-w",
          "-include=heddle/cuda/runtime/nvrtc_prelude.cuh",
          "-Xptxas=-v"};
}

template <typename Measure, typename Fill>
std::string output_of(nvrtcProgram program, Measure measure, Fill fill) {
  size_t size = 0;
  check_result(measure(program, &size), "reading NVRTC's output");
  std::string bytes(size, '\0');
  check_result(fill(program, bytes.data()), "reading NVRTC's output");
  return bytes;
}

nvrtcProgram create_program(const Request& request) {
  std::vector<const char*> names(kForeignHeaders.begin(), kForeignHeaders.end());
  std::vector<const char*> texts(names.size(), "");
  for (const auto& [name, text] : cuda::kernel_sources()) {
    names.push_back(name);
    texts.push_back(name == request.replaced_header ? request.replacement.c_str() : text);
  }
  nvrtcProgram program = nullptr;
  HEDDLE_CALL_NVRTC(nvrtcCreateProgram, &program, request.code.c_str(), "kernel.cu", static_cast<int>(names.size()),
                    texts.data(), names.data());
  return program;
}

// CUDA's runtime has these from 12.8 on. They are looked up, so that the library also loads beside an older one.
using LoadLibrary = cudaError_t(void** library, const void* code, void*, void*, unsigned, void*, void*, unsigned);
using GetKernel = cudaError_t(void** kernel, void* library, const char* symbol);

}  // namespace

std::string lack() {
  static const std::string kReason = []() -> std::string {
    if (find_in_libtorch("cudaLibraryLoadData") == nullptr) return "LibTorch's CUDA is older than 12.8";
    try {
      library();
      return "";
    } catch (const c10::Error& error) {
      return "NVRTC does not load: " + error.msg();
    }
  }();
  return kReason;
}

std::string fingerprint(const Request& request) {
  static const std::string kCompilerAndHeaders = [] {
    std::array<int, 2> version{};
    HEDDLE_CALL_NVRTC(nvrtcVersion, version.data(), &version[1]);
    std::string all = c10::Join(".", version);
    for (const auto& [name, text] : cuda::kernel_sources()) all.append(name).append(text);
    return c10::sha1(all).str();
  }();
  return c10::sha1(c10::str(kCompilerAndHeaders, c10::Join(" ", options_of(request)), request.code, request.kernel,
                            request.replaced_header, request.replacement))
      .str();
}

Binary compile(const Request& request) {
  nvrtcProgram program = create_program(request);
  const std::unique_ptr<nvrtcProgram, decltype(nvrtcDestroyProgram)*> owner(&program,
                                                                            HEDDLE_NVRTC(nvrtcDestroyProgram));
  HEDDLE_CALL_NVRTC(nvrtcAddNameExpression, program, request.kernel.c_str());
  const std::vector<std::string> options = options_of(request);
  std::vector<const char*> pointers(options.size());
  std::ranges::transform(options, pointers.begin(), &std::string::c_str);
  const nvrtcResult result =
      HEDDLE_NVRTC(nvrtcCompileProgram)(program, static_cast<int>(pointers.size()), pointers.data());

  std::string log = output_of(program, HEDDLE_NVRTC(nvrtcGetProgramLogSize), HEDDLE_NVRTC(nvrtcGetProgramLog));
  std::erase(log, '\0');
  TORCH_CHECK(result == NVRTC_SUCCESS, "heddle: NVRTC could not compile ", request.kernel, ":\n", log);
  const char* symbol = nullptr;
  HEDDLE_CALL_NVRTC(nvrtcGetLoweredName, program, request.kernel.c_str(), &symbol);
  return {symbol, output_of(program, HEDDLE_NVRTC(nvrtcGetCUBINSize), HEDDLE_NVRTC(nvrtcGetCUBIN)), log};
}

void* load(const Binary& binary) {
  void* loaded = nullptr;
  void* kernel = nullptr;
  cuda::check(reinterpret_cast<LoadLibrary*>(find_in_libtorch("cudaLibraryLoadData"))(
                  &loaded, binary.cubin.data(), nullptr, nullptr, 0, nullptr, nullptr, 0),
              "cudaLibraryLoadData");
  cuda::check(
      reinterpret_cast<GetKernel*>(find_in_libtorch("cudaLibraryGetKernel"))(&kernel, loaded, binary.symbol.c_str()),
      "cudaLibraryGetKernel");
  return kernel;
}

}  // namespace heddle::backends::nvrtc
