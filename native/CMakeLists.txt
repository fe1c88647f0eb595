# The kernels and their runner as a library that knows nothing of Python.
find_package(Threads REQUIRED)

# Fusing only where the source says so keeps every tile shape rounding alike. Kernels reuse buffers
# for values of several types.
add_compile_options(-ffp-contract=off -fno-strict-aliasing -fno-math-errno -Wall -Wextra)

file(GLOB library_sources CONFIGURE_DEPENDS runner.cpp ops/*.cpp weights/*.cpp runtime/*.cpp)
add_library(ropeway_cpu STATIC ${library_sources})
target_include_directories(ropeway_cpu PUBLIC .)
target_link_libraries(ropeway_cpu PUBLIC Threads::Threads)

# What is stored is keyed by a digest of these sources, so that no edit can leave it stale.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp *.h CMakeLists.txt)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${sources})
set(digest "${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}")
foreach(source ${sources})
  file(SHA256 ${source} source_digest)
  string(SHA256 digest "${digest}${source_digest}")
endforeach()
set_source_files_properties(runtime/cpu.cpp PROPERTIES
  COMPILE_DEFINITIONS KERNEL_VERSION="${digest}")

set(ROPEWAY_INSTRUCTION_SETS "" CACHE STRING "Build only these beside portable, to save time")

function(add_instruction_set name)
  if(ROPEWAY_INSTRUCTION_SETS AND NOT "${name}" IN_LIST ROPEWAY_INSTRUCTION_SETS
     AND NOT name STREQUAL portable)
    return()
  endif()
  set_property(SOURCE runtime/cpu.cpp APPEND PROPERTY COMPILE_DEFINITIONS ROPEWAY_BUILT_${name})
  add_library(kernels_${name} OBJECT kernels/table.cpp)
  target_include_directories(kernels_${name} PRIVATE .)
  target_compile_definitions(kernels_${name} PRIVATE ROPEWAY_ISA=${name})
  target_compile_options(kernels_${name} PRIVATE ${ARGN})
  target_sources(ropeway_cpu PRIVATE $<TARGET_OBJECTS:kernels_${name}>)
endfunction()

set(processor "${CMAKE_SYSTEM_PROCESSOR}")
if(CMAKE_OSX_ARCHITECTURES)
  set(processor "${CMAKE_OSX_ARCHITECTURES}")
endif()
if(processor MATCHES "^(x86_64|AMD64|amd64)$")
  set(avx512 -mprfchw -mfma -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_instruction_set(avx512_bf16 ${avx512} -mavx512vnni -mavx512vbmi -mavx512bf16)
  add_instruction_set(avx512_vnni ${avx512} -mavx512vnni)
  add_instruction_set(avx512 ${avx512})
  add_instruction_set(avx2 -mfma -mavx2)
elseif(processor MATCHES "^(aarch64|arm64)$")
  add_instruction_set(neon -march=armv8.2-a+dotprod)
endif()
add_instruction_set(portable -DROPEWAY_PORTABLE)
