cmake_minimum_required(VERSION 3.19...3.31)
project(ropeway LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

add_subdirectory(native)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
# In split mode one module serves every Python from 3.11 on.
nanobind_add_module(_native BACKEND_MODULE nanobind_backend STABLE_ABI_VERSION 3.11
  native/bindings.cpp)
target_link_libraries(_native PRIVATE ropeway_cpu)
install(TARGETS _native LIBRARY DESTINATION ropeway/compute/cpu)

execute_process(COMMAND_ERROR_IS_FATAL ANY COMMAND
  ${Python_EXECUTABLE} ${PROJECT_SOURCE_DIR}/scripts/write_triton_schema.py ${PROJECT_BINARY_DIR})
install(FILES ${PROJECT_BINARY_DIR}/triton.binpb ${PROJECT_BINARY_DIR}/triton.LICENSE
  DESTINATION ropeway/tensor_models/config)
