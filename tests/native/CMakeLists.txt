# Checks the kernels where Python cannot go: under emulation and sanitizers.
cmake_minimum_required(VERSION 3.18...3.31)
project(ropeway_native_tests LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CHECKED_INSTRUCTION_SETS "" CACHE STRING "Run these, and not all that the processor has")

add_subdirectory(../../native native)
add_executable(check_kernels check_kernels.cpp)
target_link_libraries(check_kernels PRIVATE ropeway_cpu)
target_compile_options(check_kernels PRIVATE -ffp-contract=off)  # Its inputs are recorded too.
add_custom_target(kernels COMMAND check_kernels ${CHECKED_INSTRUCTION_SETS})

find_package(Threads REQUIRED)
add_executable(check_thread_pool check_thread_pool.cpp
  ../../native/runtime/core_lender.cpp ../../native/runtime/numa.cpp
  ../../native/runtime/thread_pool.cpp)
target_include_directories(check_thread_pool PRIVATE ../../native)
target_link_libraries(check_thread_pool PRIVATE Threads::Threads)
add_custom_target(threads COMMAND check_thread_pool)
