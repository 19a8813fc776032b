# A project of its own, which builds against an installed Heddle.
cmake_minimum_required(VERSION 3.25)
project(own_loop LANGUAGES CXX)

find_package(heddle REQUIRED)

add_executable(heddle-own-loop main.cpp)
target_link_libraries(heddle-own-loop PRIVATE heddle::models)

add_executable(heddle-dpo dpo.cpp)
target_link_libraries(heddle-dpo PRIVATE heddle::models)
