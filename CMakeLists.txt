cmake_minimum_required(VERSION 3.25)
project(heddle VERSION 0.2.0 DESCRIPTION "Fast attention for training with LibTorch" LANGUAGES CXX)

option(HEDDLE_BUILD_EXAMPLES "Build heddle-finetune" ${PROJECT_IS_TOP_LEVEL})
option(HEDDLE_BUILD_TESTS "Build the tests and benchmarks" ${PROJECT_IS_TOP_LEVEL})
option(HEDDLE_WERROR "Fail on a compiler warning, a register spill or a serialized wgmma" OFF)

if(PROJECT_IS_TOP_LEVEL)
  set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
  if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
  endif()
endif()
# Inside a project that names no build type, Heddle's own files are still optimized.
add_compile_options("$<$<CONFIG:>:-O3;-DNDEBUG>")
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)

include(GNUInstallDirs)
include(cmake/LibTorch.cmake)
# CMake leaves a folder inside the project out of an installed file's RPATH, and .venv/ is one.
list(APPEND CMAKE_INSTALL_RPATH "$ORIGIN/../${CMAKE_INSTALL_LIBDIR}" "${HEDDLE_TORCH_ROOT}/lib")
include(cmake/Dependencies.cmake)
include(cmake/Conventions.cmake)
include(cmake/Kernels.cmake)

heddle_glob(sources core/*.cpp backends/*.cpp autograd/*.cpp modules/*.cpp training/*.cpp)
if(NOT TARGET heddle_kernels)
  list(FILTER sources EXCLUDE REGEX "_cuda\\.cpp$")
endif()
if(NOT with_nccl)
  list(FILTER sources EXCLUDE REGEX "/nccl_backend\\.cpp$")
endif()

# The tests link these objects, since they also call what the shared library hides.
add_library(heddle_objects OBJECT ${sources})
heddle_apply_conventions(heddle_objects)
set_target_properties(heddle_objects PROPERTIES CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
target_include_directories(heddle_objects PUBLIC "${HEDDLE_INCLUDE_DIR}")
target_link_libraries(heddle_objects PUBLIC heddle::torch PRIVATE ${HEDDLE_YAML_TARGET} nlohmann_json::nlohmann_json)
if(TARGET heddle_kernels)
  target_link_libraries(heddle_objects PRIVATE heddle_kernels)
endif()
if(with_nccl)
  target_compile_definitions(heddle_objects PRIVATE HEDDLE_WITH_NCCL USE_C10D_NCCL)
  target_include_directories(heddle_objects SYSTEM BEFORE PRIVATE "${HEDDLE_NCCL_INCLUDE_DIR}")
  target_link_libraries(heddle_objects PRIVATE "${HEDDLE_TORCH_ROOT}/lib/libtorch_cuda.so")
endif()
if(OpenMP_CXX_FOUND)
  # By flag, since a path to the compiler's runtime would clash with the copy that LibTorch ships.
  target_compile_options(heddle_objects PRIVATE "SHELL:${OpenMP_CXX_FLAGS}")
  target_link_options(heddle_objects INTERFACE "SHELL:${OpenMP_CXX_FLAGS}")
endif()

add_library(heddle SHARED)
add_library(heddle::heddle ALIAS heddle)
# Releases keep the source interface, not the binary one, so each has a SONAME of its own.
set_target_properties(heddle PROPERTIES VERSION ${PROJECT_VERSION}
                                        SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
target_compile_features(heddle PUBLIC cxx_std_20)
target_include_directories(heddle INTERFACE $<BUILD_INTERFACE:${HEDDLE_INCLUDE_DIR}>
                                            $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(heddle PUBLIC heddle::torch PRIVATE heddle_objects)
target_link_options(heddle PRIVATE LINKER:--no-undefined LINKER:--exclude-libs,ALL
                                   "LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map")
set_property(TARGET heddle APPEND PROPERTY LINK_DEPENDS "${PROJECT_SOURCE_DIR}/cmake/exports.map")

# Whole models, which are made of the public modules alone. They are built for whoever links them, and are not installed.
heddle_glob(sources models/*.cpp)
add_library(heddle_models STATIC EXCLUDE_FROM_ALL ${sources})
add_library(heddle::models ALIAS heddle_models)
heddle_apply_conventions(heddle_models)
heddle_precompile_torch(heddle_models)
target_link_libraries(heddle_models PUBLIC heddle::heddle nlohmann_json::nlohmann_json)

if(HEDDLE_BUILD_EXAMPLES)
  add_subdirectory(examples)
endif()
if(HEDDLE_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(benchmarks)
endif()
include(cmake/Install.cmake)
