# Finds nvcc and the GPUs to build for. Sets `architectures`, or `cuda_obstacle` to why it cannot.

find_program(NVCC nvcc HINTS ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES bin NO_CACHE)
if(NOT NVCC)
  set(cuda_obstacle "nvcc is neither in CUDA_HOME nor on PATH")
  return()
endif()

# TORCH_CUDA_ARCH_LIST reads like "8.0 8.6;9.0+PTX". What this nvcc cannot build is dropped.
set(requested "$ENV{TORCH_CUDA_ARCH_LIST}")
if(requested STREQUAL "")
  set(requested "7.5 8.0 9.0 10.0 12.0")
endif()
foreach(family "Turing=7.5" "Ampere=8.0 8.6" "Ada=8.9" "Hopper=9.0" "Blackwell=10.0 12.0")
  string(REPLACE "=" ";" family "${family}")
  string(REPLACE ${family} requested "${requested}")
endforeach()
string(REGEX MATCHALL "[0-9]+\\.[0-9]" versions "${requested}")
list(TRANSFORM versions REPLACE "\\." "")
list(SORT versions COMPARE NATURAL)
list(REMOVE_DUPLICATES versions)
execute_process(COMMAND ${NVCC} --list-gpu-code OUTPUT_VARIABLE supported ERROR_QUIET)
foreach(version ${versions})
  if(version GREATER_EQUAL 75 AND supported MATCHES "sm_${version}[^0-9]")
    list(APPEND architectures ${version}-real)
    set(newest ${version})
  endif()
endforeach()
if(NOT architectures)
  set(cuda_obstacle "${NVCC} builds for no GPU of compute capability 7.5 or later among '${requested}'")
  return()
endif()
list(APPEND architectures ${newest}-virtual)  # PTX, so that later GPUs work

# CMake's own check of a compiler cannot be survived, so try it on the real headers first.
file(WRITE ${PROJECT_BINARY_DIR}/probe.cu "#include \"cuda/loss.cuh\"\nint main() {}\n")
execute_process(
  COMMAND ${NVCC} -std=c++17 -arch=sm_${newest} -I${PROJECT_SOURCE_DIR} probe.cu -o probe
  WORKING_DIRECTORY ${PROJECT_BINARY_DIR} RESULT_VARIABLE failed ERROR_VARIABLE errors OUTPUT_QUIET)
if(failed)
  set(cuda_obstacle "${NVCC} cannot compile the kernels: ${errors}")
endif()
