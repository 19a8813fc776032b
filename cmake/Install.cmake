# `cmake --install` and `cpack`: the libraries, their public headers and the package that find_package(heddle) reads.
include(CMakePackageConfigHelpers)

# Private dependencies are linked into the shared library, so the package exports no targets but these.
install(TARGETS heddle heddle_models EXPORT heddle-targets)
set(package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/heddle")
install(EXPORT heddle-targets NAMESPACE heddle:: DESTINATION "${package_dir}")

# The public headers are those that heddle.h lists, and those of the whole models.
file(STRINGS heddle.h public_headers REGEX "^#include <heddle/")
list(TRANSFORM public_headers REPLACE "^#include <heddle/(.*)>.*" "\\1")
foreach(header heddle.h ${public_headers} models/causal_lm.h models/generation_options.h models/tokens.h)
  get_filename_component(folder "${header}" DIRECTORY)
  install(FILES "${header}" DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}/heddle/${folder}")
endforeach()
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS heddle.h)

configure_file(cmake/heddle-config.cmake.in package/heddle-config.cmake @ONLY)
write_basic_package_version_file(package/heddle-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES "${PROJECT_BINARY_DIR}/package/heddle-config.cmake"
              "${PROJECT_BINARY_DIR}/package/heddle-config-version.cmake" cmake/LibTorch.cmake
        DESTINATION "${package_dir}")

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR TGZ)
  set(CPACK_PACKAGE_FILE_NAME "heddle-${PROJECT_VERSION}-torch-${HEDDLE_TORCH_VERSION}-${CMAKE_SYSTEM_PROCESSOR}")
  set(CPACK_STRIP_FILES ON)
  include(CPack)
endif()
