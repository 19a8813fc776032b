heddle_glob(sources finetune/*.cpp)
list(FILTER sources EXCLUDE REGEX "/main\\.cpp$")
add_library(heddle_finetune STATIC ${sources})
heddle_apply_conventions(heddle_finetune)
heddle_precompile_torch(heddle_finetune)
target_link_libraries(heddle_finetune PUBLIC heddle_models PRIVATE ${HEDDLE_PNG_TARGET})

# The program finds its Python part from its own folder, so an installed copy can be moved.
file(RELATIVE_PATH data_from_programs "${CMAKE_INSTALL_FULL_BINDIR}" "${CMAKE_INSTALL_FULL_DATADIR}/heddle")
target_compile_definitions(heddle_finetune PRIVATE HEDDLE_INSTALLED_DATA="${data_from_programs}")
file(MAKE_DIRECTORY "${PROJECT_BINARY_DIR}/share/heddle")
file(CREATE_LINK "${PROJECT_SOURCE_DIR}/python" "${PROJECT_BINARY_DIR}/share/heddle/python" SYMBOLIC)
install(DIRECTORY ../configs ../python DESTINATION "${CMAKE_INSTALL_DATADIR}/heddle"
        FILES_MATCHING PATTERN "*.yaml" PATTERN "*.py" PATTERN __pycache__ EXCLUDE)

function(heddle_add_program name sources library)
  add_executable(${name} ${sources})
  heddle_apply_conventions(${name})
  target_link_libraries(${name} PRIVATE ${library} CLI11::CLI11 nlohmann_json::nlohmann_json)
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")
  install(TARGETS ${name})
endfunction()

heddle_add_program(heddle-finetune finetune/main.cpp heddle_finetune)
heddle_glob(sources predict/*.cpp)
heddle_add_program(heddle-predict "${sources}" heddle_finetune)
heddle_add_program(heddle-draw-layout draw_layout/main.cpp heddle::heddle)
heddle_precompile_torch(heddle-predict)

# own_loop/ is also a project of its own.
add_executable(heddle-own-loop own_loop/main.cpp)
add_executable(heddle-dpo own_loop/dpo.cpp)
foreach(target heddle-own-loop heddle-dpo)
  heddle_apply_conventions(${target})
  heddle_precompile_torch(${target})
  target_link_libraries(${target} PRIVATE heddle::models)
endforeach()

# The consumer project is built on its own. This target, which nothing builds, lets the linter see its source.
add_executable(heddle_consumer EXCLUDE_FROM_ALL consumer/train.cpp)
heddle_apply_conventions(heddle_consumer)
target_link_libraries(heddle_consumer PRIVATE heddle::heddle)
