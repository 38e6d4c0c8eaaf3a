// All that the kernels take from the CUDA toolkit. tests/native/host has a stand-in for this file,
// with which the other files in this folder run on the host, unchanged.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "core/dispatch.h"

namespace reject_ops::cuda {

__device__ inline float fast_exp(float x) { return __expf(x); }
__device__ inline float widen(Float16 x) { return __half2float(__ushort_as_half(x.bits)); }
__device__ inline float widen(BFloat16 x) { return __uint_as_float(uint32_t{x.bits} << 16); }
__device__ inline void narrow(float x, Float16& out) {
  out.bits = __half_as_ushort(__float2half_rn(x));
}
__device__ inline void narrow(float x, BFloat16& out) {
  out.bits = __bfloat16_as_ushort(__float2bfloat16_rn(x));
}

__device__ inline uint32_t narrow_pair(float low, float high, Float16) {
  const __half2_raw pair = __floats2half2_rn(low, high);
  return pair.x | uint32_t{pair.y} << 16;
}
__device__ inline uint32_t narrow_pair(float low, float high, BFloat16) {
  const __nv_bfloat162_raw pair = __floats2bfloat162_rn(low, high);
  return pair.x | uint32_t{pair.y} << 16;
}

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string("reject_ops: CUDA error: ") + cudaGetErrorString(status));
}

// Python's device guard restores the previous device.
inline void use_device(int device) { check(cudaSetDevice(device)); }

template <class Kernel, class... Args>
void launch(Kernel kernel, unsigned blocks_x, unsigned blocks_y, unsigned threads, uintptr_t stream,
            Args... args) {
  kernel<<<dim3(blocks_x, blocks_y), threads, 0, reinterpret_cast<cudaStream_t>(stream)>>>(args...);
  check(cudaGetLastError());
}

// Why `kernel` cannot run on a device, as with an old driver or GPU; empty when it can.
template <class Kernel>
std::string obstacle(Kernel kernel, int device) {
  cudaFuncAttributes attributes;
  cudaError_t status = cudaSetDevice(device);
  if (status == cudaSuccess) status = cudaFuncGetAttributes(&attributes, kernel);
  cudaGetLastError();  // or the next launch would report it
  return status == cudaSuccess ? "" : cudaGetErrorString(status);
}

}  // namespace reject_ops::cuda
