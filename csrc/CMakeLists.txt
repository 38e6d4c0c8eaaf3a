cmake_minimum_required(VERSION 3.24)
project(reject_ops LANGUAGES CXX)

set(REJECT_OPS_CUDA auto CACHE STRING "Build the CUDA kernels: auto, on or off")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
include_directories(${PROJECT_SOURCE_DIR})
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

add_subdirectory(cpu)
pybind11_add_module(_cpu NO_EXTRAS cpu/module.cpp)
target_link_libraries(_cpu PRIVATE cpu_backend)
install(TARGETS _cpu DESTINATION reject_ops)
