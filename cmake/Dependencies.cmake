# The system's libraries where it has them, and pinned releases otherwise.
include(FetchContent)

macro(heddle_fetch name url)
  message(STATUS "Heddle: ${name} is not installed; fetching ${url}")
  FetchContent_Declare(${name} URL ${url} SYSTEM)
  FetchContent_MakeAvailable(${name})
endmacro()

# Makes the static library heddle_NAME from a release's sources alone. The release's own project is not added, since it
# would bring its options, its searches and targets such as `uninstall` into a project that holds Heddle.
function(heddle_fetch_sources name url)
  cmake_parse_arguments("" "" "SOURCES;EXCEPT;HEADERS" "" ${ARGN})
  message(STATUS "Heddle: fetching ${url}")
  # Under a name of its own it leaves the parent free to fetch the same library. A folder given for that one serves too.
  string(TOUPPER ${name} upper)
  if(FETCHCONTENT_SOURCE_DIR_${upper})
    set(FETCHCONTENT_SOURCE_DIR_HEDDLE_${upper} "${FETCHCONTENT_SOURCE_DIR_${upper}}")
  endif()
  FetchContent_Declare(heddle_${name} URL ${url} SOURCE_SUBDIR no-project)
  FetchContent_MakeAvailable(heddle_${name})
  set(folder "${heddle_${name}_SOURCE_DIR}")
  file(GLOB sources "${folder}/${_SOURCES}")
  list(FILTER sources EXCLUDE REGEX "/(${_EXCEPT})$")
  add_library(heddle_${name} STATIC ${sources})
  target_include_directories(heddle_${name} SYSTEM PUBLIC "${folder}/${_HEADERS}" "${heddle_${name}_BINARY_DIR}")
endfunction()

find_package(yaml-cpp 0.7 QUIET)
if(NOT yaml-cpp_FOUND)
  heddle_fetch_sources(yaml-cpp https://github.com/jbeder/yaml-cpp/archive/refs/tags/0.8.0.tar.gz
                       SOURCES src/*.cpp HEADERS include)
  target_compile_definitions(heddle_yaml-cpp PUBLIC YAML_CPP_STATIC_DEFINE)
  target_compile_options(heddle_yaml-cpp PRIVATE -include cstdint) # which it needs from g++ 15 on
  set(HEDDLE_YAML_TARGET heddle_yaml-cpp)
elseif(TARGET yaml-cpp::yaml-cpp)
  set(HEDDLE_YAML_TARGET yaml-cpp::yaml-cpp)
else()
  set(HEDDLE_YAML_TARGET yaml-cpp)
endif()

find_package(nlohmann_json 3.10 QUIET)
if(NOT nlohmann_json_FOUND)
  heddle_fetch(nlohmann_json https://github.com/nlohmann/json/releases/download/v3.11.3/json.tar.xz)
endif()

if(HEDDLE_BUILD_EXAMPLES)
  find_package(CLI11 2.1 QUIET)
  if(NOT CLI11_FOUND)
    heddle_fetch(CLI11 https://github.com/CLIUtils/CLI11/archive/refs/tags/v2.4.2.tar.gz)
  endif()

  find_package(PNG 1.6.22 QUIET)
  set(HEDDLE_PNG_TARGET PNG::PNG)
  if(NOT PNG_FOUND)
    enable_language(C)
    heddle_fetch_sources(zlib https://github.com/madler/zlib/archive/refs/tags/v1.3.1.tar.gz SOURCES *.c EXCEPT "gz[a-z]*.c")
    heddle_fetch_sources(png https://github.com/pnggroup/libpng/archive/refs/tags/v1.6.50.tar.gz
                         SOURCES png*.c EXCEPT pngtest.c)
    FetchContent_GetProperties(heddle_png)
    configure_file("${heddle_png_SOURCE_DIR}/scripts/pnglibconf.h.prebuilt" "${heddle_png_BINARY_DIR}/pnglibconf.h" COPYONLY)
    target_compile_definitions(heddle_png PRIVATE PNG_ARM_NEON_OPT=0)
    target_link_libraries(heddle_png PRIVATE heddle_zlib)
    set(HEDDLE_PNG_TARGET heddle_png)
  endif()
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
