# The system's libraries where it has them, and pinned releases otherwise.
include(FetchContent)

macro(heddle_fetch name url)
  message(STATUS "Heddle: ${name} is not installed; fetching ${url}")
  FetchContent_Declare(${name} URL ${url} SYSTEM)
  FetchContent_MakeAvailable(${name})
endmacro()

find_package(yaml-cpp 0.7 QUIET)
if(NOT yaml-cpp_FOUND)
  set(YAML_CPP_BUILD_TOOLS OFF)
  set(YAML_BUILD_SHARED_LIBS OFF)
  set(CMAKE_POLICY_VERSION_MINIMUM 3.5)
  heddle_fetch(yaml-cpp https://github.com/jbeder/yaml-cpp/archive/refs/tags/0.8.0.tar.gz)
  target_compile_options(yaml-cpp PRIVATE -include cstdint) # which it needs from g++ 15 on
endif()
if(TARGET yaml-cpp::yaml-cpp)
  set(HEDDLE_YAML_TARGET yaml-cpp::yaml-cpp)
else()
  set(HEDDLE_YAML_TARGET yaml-cpp)
endif()

find_package(nlohmann_json 3.10 QUIET)
if(NOT nlohmann_json_FOUND)
  heddle_fetch(nlohmann_json https://github.com/nlohmann/json/releases/download/v3.11.3/json.tar.xz)
endif()

if(HEDDLE_BUILD_TESTS)
  find_package(GTest 1.12 CONFIG QUIET)
  if(NOT TARGET GTest::gtest_main)
    set(INSTALL_GTEST OFF)
    heddle_fetch(googletest https://github.com/google/googletest/archive/refs/tags/v1.15.2.tar.gz)
  endif()
endif()

# LibTorch's parallel_for is a header that runs serially without it.
find_package(OpenMP QUIET COMPONENTS CXX)
