# Defines heddle::torch. Installed with the package, so that consumers find LibTorch the same way.
#
# LibTorch's own package is only located, never loaded: loading it adds -gencode flags to the whole project, and fails
# for a CUDA wheel on a machine without a toolkit.

find_path(HEDDLE_TORCH_CONFIG_DIR TorchConfig.cmake HINTS "${Torch_DIR}" PATH_SUFFIXES Torch share/cmake/Torch
          DOC "The folder of LibTorch's TorchConfig.cmake")
if(NOT HEDDLE_TORCH_CONFIG_DIR)
  execute_process(COMMAND python3 -c "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
                  OUTPUT_VARIABLE heddle_python_torch OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  find_path(HEDDLE_TORCH_CONFIG_DIR TorchConfig.cmake NO_DEFAULT_PATH
            PATHS "${HEDDLE_BUILT_WITH_TORCH}" "${heddle_python_torch}/share/cmake/Torch")
endif()
if(NOT HEDDLE_TORCH_CONFIG_DIR)
  message(FATAL_ERROR "Heddle needs LibTorch 2.11 or later. Add its folder to CMAKE_PREFIX_PATH, or install torch "
                      "for python3.")
endif()
get_filename_component(HEDDLE_TORCH_ROOT "${HEDDLE_TORCH_CONFIG_DIR}/../../.." ABSOLUTE)

file(STRINGS "${HEDDLE_TORCH_CONFIG_DIR}/TorchConfigVersion.cmake" HEDDLE_TORCH_VERSION LIMIT_COUNT 1 REGEX "PACKAGE_VERSION ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" HEDDLE_TORCH_VERSION "${HEDDLE_TORCH_VERSION}")
if(HEDDLE_TORCH_VERSION VERSION_LESS 2.11)
  message(FATAL_ERROR "Heddle needs LibTorch 2.11 or later, but ${HEDDLE_TORCH_ROOT} has ${HEDDLE_TORCH_VERSION}.")
endif()

if(EXISTS "${HEDDLE_TORCH_ROOT}/lib/libc10_cuda.so")
  set(HEDDLE_TORCH_HAS_CUDA ON)
  # The CUDA runtime that it loads shows the major version that it is built for.
  execute_process(COMMAND ldd "${HEDDLE_TORCH_ROOT}/lib/libc10_cuda.so" OUTPUT_VARIABLE heddle_libraries ERROR_QUIET)
  if(heddle_libraries MATCHES "libcudart[^ ]*\\.so\\.([0-9]+)[^ ]* => ((/[^\n]*)/)?")
    set(HEDDLE_TORCH_CUDA ${CMAKE_MATCH_1})
    cmake_path(SET HEDDLE_TORCH_CUDART_DIR NORMALIZE "${CMAKE_MATCH_3}")
  endif()
endif()

if(TARGET heddle::torch)
  return()
endif()
add_library(heddle::torch INTERFACE IMPORTED GLOBAL)
target_include_directories(heddle::torch INTERFACE "${HEDDLE_TORCH_ROOT}/include"
                                                   "${HEDDLE_TORCH_ROOT}/include/torch/csrc/api/include")
set(heddle_libstdcxx -lstdc++)
if(EXISTS "${HEDDLE_TORCH_ROOT}/lib/libstdc++.so.6") # conda's LibTorch needs the newer one beside it
  set(heddle_libstdcxx "\"${HEDDLE_TORCH_ROOT}/lib/libstdc++.so.6\"")
endif()
# libtorch loads the CUDA operators. No symbol of it is used, so the linker must be told to keep it.
# libstdc++ comes first, because the wheel's libtorch exports a copy of std::filesystem::remove_all that crashes.
target_link_libraries(heddle::torch INTERFACE
                      "-Wl,--push-state,--no-as-needed,${heddle_libstdcxx},\"${HEDDLE_TORCH_ROOT}/lib/libtorch.so\",--pop-state"
                      "${HEDDLE_TORCH_ROOT}/lib/libtorch_cpu.so" "${HEDDLE_TORCH_ROOT}/lib/libc10.so")
if(HEDDLE_TORCH_HAS_CUDA)
  target_link_libraries(heddle::torch INTERFACE "${HEDDLE_TORCH_ROOT}/lib/libc10_cuda.so")
endif()
