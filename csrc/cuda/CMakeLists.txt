pybind11_add_module(_cuda NO_EXTRAS module.cpp backend.cu)
set_target_properties(_cuda PROPERTIES CUDA_ARCHITECTURES "${architectures}" CUDA_STANDARD 17
                                       CUDA_RUNTIME_LIBRARY Static)
# Denormals are flushed as on the CPU, which also saves exp two instructions.
target_compile_options(_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:-ftz=true;--threads=0>")
install(TARGETS _cuda DESTINATION reject_ops)
message(STATUS "reject_ops: building CUDA kernels for ${architectures} with ${CMAKE_CUDA_COMPILER}")
