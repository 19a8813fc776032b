# Defines heddle_kernels, the static library of cuda/, if there is a GPU to build for. It also sets `with_nccl`.

set(with_nccl OFF)
set(kernels_cuda "")
include("${CMAKE_CURRENT_LIST_DIR}/Toolkit.cmake")
if(obstacle)
  if(NOT requested MATCHES "^(none)?$")
    message(FATAL_ERROR "HEDDLE_CUDA_ARCHS is \"${requested}\", but ${obstacle}.")
  endif()
  message(NOTICE "Heddle: building the CPU backends alone, since ${obstacle}.")
  return()
endif()

message(STATUS "Heddle: building kernels for compute capability ${archs}, with CUDA ${toolkit}")
set(CMAKE_CUDA_COMPILER "${nvcc}" CACHE FILEPATH "The CUDA compiler")
set(kernels_cuda "${HEDDLE_TORCH_CUDA}") # The installed package holds its consumers' LibTorch to it.
list(TRANSFORM archs APPEND "-real" OUTPUT_VARIABLE CMAKE_CUDA_ARCHITECTURES)
set(CMAKE_CUDA_RUNTIME_LIBRARY Shared)
enable_language(CUDA)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_EXTENSIONS OFF)
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20) # which CMake knows only from 3.25.2
find_package(CUDAToolkit REQUIRED)
# A process loads one CUDA runtime. It must be LibTorch's, since the toolkit's may be too old for LibTorch.
list(PREPEND CMAKE_BUILD_RPATH ${HEDDLE_TORCH_CUDART_DIR})
list(APPEND CMAKE_INSTALL_RPATH ${HEDDLE_TORCH_CUDART_DIR})
include("${CMAKE_CURRENT_LIST_DIR}/Nccl.cmake")
# Only the headers are needed, since the functions are those of the libraries that LibTorch loads.
file(GLOB wheels_headers "${HEDDLE_TORCH_ROOT}/../nvidia/cu*/include")
find_path(HEDDLE_CUBLAS_LT_INCLUDE_DIR cublasLt.h HINTS ${CUDAToolkit_INCLUDE_DIRS} ${wheels_headers})
if(NOT HEDDLE_CUBLAS_LT_INCLUDE_DIR)
  message(NOTICE "Heddle: the layers' GEMMs go through LibTorch, since there is no cublasLt.h. Install cuBLAS's headers.")
endif()

find_path(HEDDLE_NVRTC_INCLUDE_DIR nvrtc.h HINTS ${CUDAToolkit_INCLUDE_DIRS} ${wheels_headers})
if(NOT HEDDLE_NVRTC_INCLUDE_DIR)
  message(NOTICE "Heddle: the fused kernels take no expressions, since there is no nvrtc.h. Install NVRTC's header.")
endif()

function(heddle_add_kernels target kind)
  add_library(${target} ${kind} ${ARGN})
  target_include_directories(${target} PUBLIC "${HEDDLE_INCLUDE_DIR}")
  target_compile_options(${target} PRIVATE -Xptxas=--warn-on-spills -Xcompiler=-Wall,-Wextra,-Wno-missing-field-initializers)
  if(HEDDLE_WERROR)
    target_compile_options(${target} PRIVATE --Werror=all-warnings)
    set_property(TARGET ${target} PROPERTY CUDA_COMPILER_LAUNCHER
                 "${PROJECT_SOURCE_DIR}/cmake/refuse-serialized-wgmma" ${CMAKE_CUDA_COMPILER_LAUNCHER})
  endif()
endfunction()

heddle_glob(portable_sources cuda/*.cu)
heddle_glob(hopper_sources cuda/ptx/hopper/*.cu cuda/attention/hopper/*.cu cuda/delta/hopper/*.cu)
heddle_glob(sm80_sources cuda/attention/sm80/*.cu cuda/delta/sm80/*.cu)
list(REMOVE_ITEM portable_sources ${hopper_sources} ${sm80_sources})
heddle_add_kernels(heddle_kernels STATIC ${portable_sources})
target_link_libraries(heddle_kernels PUBLIC CUDA::cudart)
list(JOIN archs "," arch_list)
target_compile_definitions(heddle_kernels INTERFACE HEDDLE_WITH_CUDA "HEDDLE_BUILT_CAPABILITIES=${arch_list}")

heddle_glob(headers cuda/*.h cuda/*.cuh)
list(FILTER headers INCLUDE REGEX "/cuda/(attention|dropout|ptx|runtime)/")
set(embed "${CMAKE_CURRENT_LIST_DIR}/EmbedSources.cmake")
set(embedded "${PROJECT_BINARY_DIR}/kernel_sources.cpp")
add_custom_command(OUTPUT "${embedded}" DEPENDS ${headers} "${embed}" VERBATIM
                   COMMAND "${CMAKE_COMMAND}" "-DROOT=${PROJECT_SOURCE_DIR}" "-DFILES=${headers}" "-DOUTPUT=${embedded}" -P "${embed}")
add_library(heddle_kernel_sources OBJECT "${embedded}")
target_include_directories(heddle_kernel_sources PRIVATE "${HEDDLE_INCLUDE_DIR}")
target_sources(heddle_kernels PRIVATE $<TARGET_OBJECTS:heddle_kernel_sources>)

# Every GPU gets these from the same PTX, so a test on one card runs the code of all.
heddle_add_kernels(heddle_sm80_kernels OBJECT ${sm80_sources})
set_target_properties(heddle_sm80_kernels PROPERTIES CUDA_ARCHITECTURES OFF)
list(TRANSFORM archs PREPEND "--generate-code=arch=compute_80,code=sm_" OUTPUT_VARIABLE from_sm80_ptx)
target_compile_options(heddle_sm80_kernels PRIVATE ${from_sm80_ptx})
target_sources(heddle_kernels PRIVATE $<TARGET_OBJECTS:heddle_sm80_kernels>)

if(90 IN_LIST archs)
  heddle_add_kernels(heddle_hopper_kernels OBJECT ${hopper_sources})
  # CMake 3.25 does not know the architecture 90a.
  set_target_properties(heddle_hopper_kernels PROPERTIES CUDA_ARCHITECTURES OFF)
  target_compile_options(heddle_hopper_kernels PRIVATE --generate-code=arch=compute_90a,code=sm_90a)
  target_sources(heddle_kernels PRIVATE $<TARGET_OBJECTS:heddle_hopper_kernels>)
  target_compile_definitions(heddle_kernels INTERFACE HEDDLE_WITH_HOPPER)
endif()
