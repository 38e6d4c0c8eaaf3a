add_library(cpu_backend STATIC backend.cpp)

function(add_instruction_set name)
  add_library(cpu_${name} OBJECT kernels.cpp soft_kernels.cpp)
  target_compile_definitions(cpu_${name} PRIVATE REJECT_OPS_ISA=${name})
  # Fused multiply-add, and no promise about floating-point traps. NaN and inf keep their meaning.
  target_compile_options(cpu_${name} PRIVATE -ffp-contract=fast -fno-trapping-math ${ARGN})
  # GCC leaves the long chains of exp one after another unless it is told to interleave them.
  target_compile_options(cpu_${name} PRIVATE "$<$<CXX_COMPILER_ID:GNU>:-fschedule-insns;-fsched-pressure>")
  target_sources(cpu_backend PRIVATE $<TARGET_OBJECTS:cpu_${name}>)
endfunction()

add_instruction_set(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_instruction_set(avx2 -mavx2 -mfma -mf16c)
  add_instruction_set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma)
endif()
