cmake_minimum_required(VERSION 3.25)
project(consumer LANGUAGES CXX)

set(HEDDLE_GIT_URL "" CACHE STRING "Builds Heddle from this repository, in place of an installed one")
if(HEDDLE_GIT_URL)
  include(FetchContent)
  FetchContent_Declare(heddle GIT_REPOSITORY "${HEDDLE_GIT_URL}" GIT_TAG main)
  FetchContent_MakeAvailable(heddle)
else()
  find_package(heddle REQUIRED)
endif()

add_executable(train train.cpp)
target_link_libraries(train PRIVATE heddle::heddle)
