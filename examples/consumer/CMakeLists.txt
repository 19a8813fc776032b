cmake_minimum_required(VERSION 3.25)
project(consumer LANGUAGES CXX)

find_package(heddle REQUIRED)

add_executable(train train.cpp)
target_link_libraries(train PRIVATE heddle::heddle)
