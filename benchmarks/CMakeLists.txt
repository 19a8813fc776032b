add_executable(wall_time wall_time.cpp)
heddle_apply_conventions(wall_time)
heddle_precompile_torch(wall_time)
target_link_libraries(wall_time PRIVATE heddle::heddle)
