# What all of the project's targets share.

# Sources include <heddle/layer/file.h>, whatever the checkout is called.
set(HEDDLE_INCLUDE_DIR "${PROJECT_BINARY_DIR}/include")
file(MAKE_DIRECTORY "${HEDDLE_INCLUDE_DIR}/heddle")
foreach(entry heddle.h cuda core backends autograd modules training models examples tests)
  file(CREATE_LINK "${PROJECT_SOURCE_DIR}/${entry}" "${HEDDLE_INCLUDE_DIR}/heddle/${entry}" SYMBOLIC)
endforeach()

find_program(HEDDLE_CCACHE ccache)
if(HEDDLE_CCACHE AND PROJECT_IS_TOP_LEVEL AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  # The sloppiness lets it cache files that use a precompiled header.
  set(CMAKE_CXX_COMPILER_LAUNCHER "${CMAKE_COMMAND}" -E env "CCACHE_BASEDIR=${PROJECT_SOURCE_DIR}"
      CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime "${HEDDLE_CCACHE}")
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CMAKE_CXX_COMPILER_LAUNCHER})
endif()

macro(heddle_glob variable)
  file(GLOB_RECURSE ${variable} CONFIGURE_DEPENDS ${ARGN})
endmacro()

function(heddle_apply_conventions target)
  set(warnings -Wall -Wextra -Wshadow -Werror=switch -Wno-missing-field-initializers $<$<BOOL:${HEDDLE_WERROR}>:-Werror>)
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${warnings}>")
  # The linker would check LibTorch against an older NCCL beside the toolkit, which the loader never takes.
  target_link_options(${target} PRIVATE LINKER:--allow-shlib-undefined)
  # LibTorch's headers take most of a file's compile time, so the files under each of a target's top-level folders
  # compile as one.
  get_target_property(sources ${target} SOURCES)
  list(LENGTH sources count)
  if(count EQUAL 1 OR DEFINED CMAKE_UNITY_BUILD)
    return()
  endif()
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  foreach(source ${sources})
    cmake_path(ABSOLUTE_PATH source OUTPUT_VARIABLE path)
    cmake_path(RELATIVE_PATH path)
    string(REGEX MATCH "^[^/]+" group "${path}")
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endforeach()
endfunction()

# Examples and tests share one precompiled <torch/torch.h>.
function(heddle_precompile_torch target)
  if(NOT TARGET heddle_torch_header)
    file(GENERATE OUTPUT "${PROJECT_BINARY_DIR}/torch_header.cpp" CONTENT "")
    add_library(heddle_torch_header OBJECT EXCLUDE_FROM_ALL "${PROJECT_BINARY_DIR}/torch_header.cpp")
    heddle_apply_conventions(heddle_torch_header)
    target_link_libraries(heddle_torch_header PRIVATE heddle::torch)
    target_precompile_headers(heddle_torch_header PRIVATE <torch/torch.h>)
    target_compile_options(heddle_torch_header PRIVATE -O1 -fPIC)
  endif()
  target_precompile_headers(${target} REUSE_FROM heddle_torch_header)
  # Such a target's time goes into LibTorch's operators, not into its own code. Programs get the header's -fPIC, not
  # -fPIE.
  target_compile_options(${target} PRIVATE -O1 -fPIC $<$<CXX_COMPILER_ID:GNU>:-fpch-preprocess>)
endfunction()
