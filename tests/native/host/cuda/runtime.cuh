// Stands in for csrc/cuda/runtime.cuh, so that the real kernels run on the host under sanitizers.
//
// Blocks run one after another, and a block's threads are fibers that switch only at barriers and
// shuffles. That exposes bad addresses, misaligned packs, missing barriers and divergent shuffles.
// It says nothing of streams or speed.
#pragma once

#include <math.h>

#include <cstring>
#include <functional>
#include <string>

#include "core/dispatch.h"

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
struct Index {
  unsigned x, y;
};
extern Index threadIdx, blockIdx, gridDim;

void __syncthreads();
void sync_warp();
void run_grid(unsigned blocks_x, unsigned blocks_y, unsigned threads, std::function<void()> kernel);

template <class T>
T __shfl_xor_sync(unsigned, T value, int lanes) {
  static T offered[1024];
  offered[threadIdx.x] = value;
  sync_warp();
  value = offered[threadIdx.x ^ lanes];
  sync_warp();
  return value;
}

namespace reject_ops::cuda {

template <class To, class From>
To bits_as(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

inline float fast_exp(float x) { return exp2f(x * 1.44269504f); }
inline float widen(Float16 x) { return bits_as<_Float16>(x); }
inline float widen(BFloat16 x) { return bits_as<float>(uint32_t{x.bits} << 16); }
inline void narrow(float x, Float16& out) { out = bits_as<Float16>(_Float16(x)); }
inline void narrow(float x, BFloat16& out) {
  uint32_t bits = bits_as<uint32_t>(x);
  out.bits = x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

template <class Half>
uint32_t narrow_pair(float low, float high, Half half) {
  Half other;
  narrow(low, half), narrow(high, other);
  return half.bits | uint32_t{other.bits} << 16;
}

inline void use_device(int) {}

template <class Kernel, class... Args>
void launch(Kernel kernel, unsigned blocks_x, unsigned blocks_y, unsigned threads, uintptr_t,
            Args... args) {
  run_grid(blocks_x, blocks_y, threads, [&] { kernel(args...); });
}

template <class Kernel>
std::string obstacle(Kernel, int) {
  return "";
}

}  // namespace reject_ops::cuda
