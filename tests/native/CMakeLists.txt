# Builds _cpu, and _cuda on its host stand-in, under AddressSanitizer and UBSan. See check.py.
cmake_minimum_required(VERSION 3.24)
project(reject_ops_sanitized LANGUAGES CXX)

set(CSRC ${PROJECT_SOURCE_DIR}/../../csrc CACHE PATH "The sources under test")
set(REJECT_OPS_CUDA off CACHE STRING "")
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
set(CMAKE_CXX_STANDARD 17)
add_compile_options(-O1 -g1 -Werror -fsanitize=address,undefined -fno-sanitize-recover=all)
add_link_options(-fsanitize=address,undefined)
add_subdirectory(${CSRC} csrc)

# Sanitizing takes most of the build's time, and shows nothing in code that cannot run here.
file(READ /proc/cpuinfo processor)
if(TARGET cpu_avx512 AND NOT processor MATCHES "avx512f")
  target_compile_options(cpu_avx512 PRIVATE -fno-sanitize=all -g0)
endif()

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
pybind11_add_module(_cuda NO_EXTRAS ${CSRC}/cuda/module.cpp ${CSRC}/cuda/backend.cu host/fibers.cpp)
target_include_directories(_cuda PRIVATE host ${CSRC})
set_source_files_properties(${CSRC}/cuda/backend.cu PROPERTIES LANGUAGE CXX)
set_source_files_properties(host/fibers.cpp PROPERTIES COMPILE_OPTIONS "-fno-sanitize=all;-U_FORTIFY_SOURCE")
