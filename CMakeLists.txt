cmake_minimum_required(VERSION 3.18...3.31)
project(ropeway LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

add_subdirectory(native)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
nanobind_add_module(_native native/bindings.cpp)
target_link_libraries(_native PRIVATE ropeway_cpu)
install(TARGETS _native LIBRARY DESTINATION ropeway/compute/cpu)
