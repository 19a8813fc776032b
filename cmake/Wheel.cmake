# Settings for `pip install`. The wheel holds an install prefix, as the folder heddle/prefix/.

execute_process(COMMAND "${Python_EXECUTABLE}" -c "import torch; print(torch.__version__, torch.utils.cmake_prefix_path, sep=';')"
                OUTPUT_VARIABLE found OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(NOT found)
  message(FATAL_ERROR "Heddle is built against your own torch, which this build cannot import. Install torch and "
                      "scikit-build-core, and then give pip the option --no-build-isolation.")
endif()
list(GET found 0 version)
list(GET found 1 folder)
set(HEDDLE_TORCH_CONFIG_DIR "${folder}/Torch")
file(WRITE "${PROJECT_BINARY_DIR}/torch-version" "${version}")
install(FILES "${PROJECT_BINARY_DIR}/torch-version" DESTINATION .)

set(CMAKE_INSTALL_LIBDIR lib)
# A wheel has no links, so it would hold the library once for each of its names.
set(CMAKE_PLATFORM_NO_VERSIONED_SONAME ON)
