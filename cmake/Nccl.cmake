# Sets `with_nccl` if there is a header of NCCL that suits LibTorch, and HEDDLE_NCCL_INCLUDE_DIR to its folder.

set(wheels_own "${HEDDLE_TORCH_ROOT}/../nvidia/nccl/include")
find_path(HEDDLE_NCCL_INCLUDE_DIR nccl.h HINTS "${wheels_own}" "${HEDDLE_TORCH_ROOT}/include" ${CUDAToolkit_INCLUDE_DIRS})
set(header_nccl "")
if(EXISTS "${HEDDLE_NCCL_INCLUDE_DIR}/nccl.h")
  file(STRINGS "${HEDDLE_NCCL_INCLUDE_DIR}/nccl.h" header_nccl REGEX "^#define NCCL_(MAJOR|MINOR) ")
  list(TRANSFORM header_nccl REPLACE "[^0-9]" "")
  list(JOIN header_nccl "." header_nccl)
endif()

# No file of LibTorch's names the NCCL that it was built with, but a function does, also without a GPU.
if(NOT DEFINED HEDDLE_TORCH_NCCL AND NOT CMAKE_CROSSCOMPILING)
  try_run(status compiled SOURCE_FROM_CONTENT version.cpp [[
    #include <cstdint>
    #include <iostream>
    namespace torch::cuda::nccl { std::uint64_t version(); }
    int main() {
      const std::uint64_t version = torch::cuda::nccl::version();
      std::cout << "NCCL " << (version >> 32) << '.' << ((version >> 16) & 0xFFFF);
    }]]
    NO_CACHE LINK_LIBRARIES "${HEDDLE_TORCH_ROOT}/lib/libtorch_cuda.so" LINK_OPTIONS LINKER:--allow-shlib-undefined
    RUN_OUTPUT_VARIABLE printed)
  if(printed MATCHES "NCCL ([0-9.]+)")
    set(HEDDLE_TORCH_NCCL "${CMAKE_MATCH_1}" CACHE STRING "The version of NCCL that LibTorch was built with")
  endif()
endif()

if(DEFINED HEDDLE_TORCH_NCCL)
  heddle_nccl_fault(fault HEADER "${header_nccl}" TORCH_NCCL "${HEDDLE_TORCH_NCCL}")
elseif(header_nccl AND EXISTS "${wheels_own}/nccl.h")
  set(fault "") # pip has installed the version that the wheel asks for.
else()
  set(fault "LibTorch does not say which NCCL it was built with. Give that version, such as 2.28, in HEDDLE_TORCH_NCCL")
endif()
if(fault)
  message(NOTICE "Heddle: building for one GPU at a time, since ${fault}.")
else()
  set(with_nccl ON)
endif()
