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
message(STATUS "reject_ops: building CPU kernels for ${CMAKE_SYSTEM_PROCESSOR}")

if(NOT REJECT_OPS_CUDA MATCHES "^(auto|on|off)$")
  message(FATAL_ERROR "REJECT_OPS_CUDA must be auto, on or off, got '${REJECT_OPS_CUDA}'")
elseif(NOT REJECT_OPS_CUDA STREQUAL "off")
  find_program(NVCC nvcc HINTS ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES bin NO_CACHE)
endif()
if(NVCC)
  set(CMAKE_CUDA_COMPILER ${NVCC})
  set(CMAKE_CUDA_ARCHITECTURES 80)  # for the compiler check alone
  enable_language(CUDA)
  add_subdirectory(cuda)
elseif(REJECT_OPS_CUDA STREQUAL "on")
  message(FATAL_ERROR "REJECT_OPS_CUDA is on, but nvcc is neither in CUDA_HOME nor on PATH")
else()
  message(STATUS "reject_ops: no CUDA kernels (REJECT_OPS_CUDA=${REJECT_OPS_CUDA}, nvcc not used)")
  # A kept build folder may hold one from an earlier build.
  install(CODE [[
    file(GLOB stale "${CMAKE_INSTALL_PREFIX}/reject_ops/_cuda.*")
    if(stale)
      file(REMOVE ${stale})
    endif()
  ]])
endif()
