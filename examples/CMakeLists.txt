heddle_glob(sources finetune/*.cpp)
list(FILTER sources EXCLUDE REGEX "/main\\.cpp$")
add_library(heddle_finetune STATIC ${sources})
heddle_apply_conventions(heddle_finetune)
heddle_precompile_torch(heddle_finetune)
target_link_libraries(heddle_finetune PUBLIC heddle::heddle nlohmann_json::nlohmann_json)

function(heddle_add_program name source library)
  add_executable(${name} ${source})
  heddle_apply_conventions(${name})
  target_link_libraries(${name} PRIVATE ${library})
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}"
                                           INSTALL_RPATH "$ORIGIN/../${CMAKE_INSTALL_LIBDIR}")
  install(TARGETS ${name})
endfunction()

heddle_add_program(heddle-finetune finetune/main.cpp heddle_finetune)
heddle_add_program(heddle-draw-layout draw_layout/main.cpp heddle::heddle)

# The consumer project is built on its own. This target, which nothing builds, lets the linter see its source.
add_executable(heddle_consumer EXCLUDE_FROM_ALL consumer/train.cpp)
heddle_apply_conventions(heddle_consumer)
target_link_libraries(heddle_consumer PRIVATE heddle::heddle)
