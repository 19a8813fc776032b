# One program for each folder. A test that needs a GPU has "Cuda" in its name, and CTest lists those apart.

heddle_glob(sources support/*.cpp)
add_library(heddle_test_support STATIC ${sources})
heddle_apply_conventions(heddle_test_support)
heddle_precompile_torch(heddle_test_support)
target_include_directories(heddle_test_support PUBLIC "${HEDDLE_INCLUDE_DIR}")
target_link_libraries(heddle_test_support PUBLIC heddle::torch GTest::gtest)
if(TARGET heddle_kernels)
  target_compile_definitions(heddle_test_support PRIVATE HEDDLE_WITH_CUDA)
  target_link_libraries(heddle_test_support PUBLIC CUDA::cudart "${HEDDLE_TORCH_ROOT}/lib/libtorch_cuda.so")
endif()

macro(heddle_add_gpu_test folder)
  add_test(NAME ${folder}.gpu COMMAND test_${folder} --gtest_brief=1 --gtest_filter=*Cuda*)
  set_tests_properties(${folder}.gpu PROPERTIES SKIP_REGULAR_EXPRESSION "PASSED  . 0 tests" RESOURCE_LOCK gpu)
  string(APPEND gpu_programs "test_${folder}\n")
endmacro()

foreach(folder core dropout attention softmax norm rotary mlp loss delta modules training)
  set(target test_${folder})
  heddle_glob(sources ${folder}/*.cpp)
  if(NOT TARGET heddle_kernels)
    list(FILTER sources EXCLUDE REGEX "_cuda_test\\.cpp$")
  endif()
  if(NOT HEDDLE_NVRTC_INCLUDE_DIR)
    list(FILTER sources EXCLUDE REGEX "/expression_compile_cuda_test\\.cpp$")
  endif()
  add_executable(${target} ${sources})
  heddle_apply_conventions(${target})
  target_link_libraries(${target} PRIVATE heddle_objects GTest::gtest_main)
  add_test(NAME ${folder} COMMAND ${target} --gtest_brief=1 --gtest_filter=-*Cuda*
           WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}")
  if(NOT folder MATCHES "core|dropout")
    heddle_precompile_torch(${target})
    target_link_libraries(${target} PRIVATE heddle_test_support)
    heddle_add_gpu_test(${folder})
  endif()
endforeach()

if(TARGET heddle_hopper_kernels)
  target_compile_definitions(test_attention PRIVATE HEDDLE_WITH_HOPPER)
endif()

# The tests of scripts/test-gpu run it on this stand-in.
add_executable(gpu_stand_in gpu/stand_in.cpp)
heddle_apply_conventions(gpu_stand_in)
target_link_libraries(gpu_stand_in PRIVATE GTest::gtest_main)

# The release tests and their recorder link the shared library, as users' programs do, so they also show that it exports the manual's names.
heddle_glob(sources release/*_test.cpp)
add_executable(test_release ${sources})
add_executable(record_modules EXCLUDE_FROM_ALL release/record_modules.cpp)
foreach(target test_release record_modules)
  heddle_apply_conventions(${target})
  heddle_precompile_torch(${target})
  target_link_libraries(${target} PRIVATE heddle::heddle GTest::gtest_main)
endforeach()
add_test(NAME release COMMAND test_release --gtest_brief=1 WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}")

if(TARGET heddle_finetune)
  include(docs/snippets.cmake)
  heddle_glob(sources docs/*.cpp)
  add_executable(test_docs ${sources})
  heddle_apply_conventions(test_docs)
  heddle_precompile_torch(test_docs)
  target_link_libraries(test_docs PRIVATE heddle_test_support heddle_finetune GTest::gtest_main)
  add_test(NAME docs COMMAND test_docs --gtest_brief=1 WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}")

  heddle_glob(sources models/*.cpp)
  add_executable(test_models ${sources})
  heddle_apply_conventions(test_models)
  heddle_precompile_torch(test_models)
  target_link_libraries(test_models PRIVATE heddle_models heddle_test_support GTest::gtest_main)
  add_test(NAME models COMMAND test_models --gtest_brief=1 --gtest_filter=-*Cuda*)
  heddle_add_gpu_test(models)

  add_executable(model_probe python/model_probe.cpp)
  heddle_apply_conventions(model_probe)
  heddle_precompile_torch(model_probe)
  target_link_libraries(model_probe PRIVATE heddle_models)
endif()

# scripts/test-gpu reads this list.
file(GENERATE OUTPUT gpu_programs.txt CONTENT "${gpu_programs}")

if(HEDDLE_TORCH_CUDART_DIR) # Without a driver, NVRTC is not loaded by way of LibTorch, and misses its second library.
  set_tests_properties(attention PROPERTIES ENVIRONMENT_MODIFICATION "LD_LIBRARY_PATH=path_list_append:${HEDDLE_TORCH_CUDART_DIR}")
endif()

get_directory_property(tests TESTS)
# The programs run side by side, so more threads would only wait for each other.
set_tests_properties(${tests} PROPERTIES ENVIRONMENT "CUBLAS_WORKSPACE_CONFIG=:4096:8;OMP_NUM_THREADS=1")
