# TORCH_CUDA_ARCH_LIST reads like "8.0 8.6;9.0+PTX". PTX for the newest entry is always added, so
# that later GPUs work.
set(requested "$ENV{TORCH_CUDA_ARCH_LIST}")
if(requested STREQUAL "")
  set(requested "8.0 9.0")
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
    string(APPEND requested " 10.0 12.0")
  endif()
endif()
foreach(family "Ampere=8.0 8.6" "Ada=8.9" "Hopper=9.0" "Blackwell=10.0 12.0")
  string(REPLACE "=" ";" family "${family}")
  string(REPLACE ${family} requested "${requested}")
endforeach()
string(REGEX MATCHALL "[0-9]+\\.[0-9]" versions "${requested}")
list(FILTER versions EXCLUDE REGEX "^[0-7]\\.")
if(NOT versions)
  message(FATAL_ERROR "reject_ops needs compute capability 8.0 or later, but TORCH_CUDA_ARCH_LIST "
                      "is '${requested}'. Add one, or set REJECT_OPS_CUDA=off.")
endif()
list(TRANSFORM versions REPLACE "\\." "")
list(SORT versions COMPARE NATURAL)
list(REMOVE_DUPLICATES versions)
list(GET versions -1 newest)
list(TRANSFORM versions APPEND -real OUTPUT_VARIABLE architectures)
list(APPEND architectures ${newest}-virtual)

pybind11_add_module(_cuda NO_EXTRAS module.cpp backend.cu)
set_target_properties(_cuda PROPERTIES CUDA_ARCHITECTURES "${architectures}" CUDA_STANDARD 17
                                       CUDA_RUNTIME_LIBRARY Static)
# Denormals are flushed as on the CPU, which also saves exp two instructions.
target_compile_options(_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:-ftz=true;--threads=0>")
install(TARGETS _cuda DESTINATION reject_ops)
message(STATUS "reject_ops: building CUDA kernels for ${architectures} with ${CMAKE_CUDA_COMPILER}")
