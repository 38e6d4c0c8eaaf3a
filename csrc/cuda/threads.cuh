// How threads share a row: who takes which classes, and how their results combine.
#pragma once

#include <cstring>

#include "core/statistics.h"
#include "cuda/runtime.cuh"

namespace reject_ops::cuda {

constexpr int kThreads = 256, kWarp = 32;
constexpr int kResidentBlocks = 2;  // at least; left to choose, ptxas spills to fit one more
constexpr int kPackBytes = 16;
constexpr int kPacksInFlight = 4, kScalarsInFlight = 4;  // loads issued before the first is used

template <class C>
struct Math {
  using Scalar = C;
  using Value = C;
  static __device__ C splat(C x) { return x; }
  static __device__ C max(C a, C b) { return ::fmax(a, b); }
  static __device__ C expm1(C x) { return ::expm1(x); }
  static __device__ C log1p(C x) { return ::log1p(x); }
  static __device__ C exp(C x) {
    if constexpr (sizeof(C) == 4) return fast_exp(x);
    return ::exp(x);
  }
};

__device__ inline float widen(float x) { return x; }
__device__ inline double widen(double x) { return x; }
__device__ inline void narrow(float x, float& out) { out = x; }
__device__ inline void narrow(double x, double& out) { out = x; }

template <class Stored>
struct Pack {
  static constexpr int kSize = kPackBytes / sizeof(Stored);
  Stored at[kSize];

  static __device__ Pack load(const Stored* aligned) {
    uint4 bits = *reinterpret_cast<const uint4*>(aligned);
    Pack pack;
    memcpy(&pack, &bits, kPackBytes);
    return pack;
  }
  __device__ void store(Stored* aligned) const {
    uint4 bits;
    memcpy(&bits, this, kPackBytes);
    *reinterpret_cast<uint4*>(aligned) = bits;
  }
};

// `group` neighbouring threads take `width` classes of one row; blockIdx.y counts those parts.
struct Shape {
  int group;  // a power of two, up to kThreads
  int width;
  bool packed;  // rows are contiguous and wide enough for 16-byte accesses
};

struct Seat {
  int64_t row;
  int lane;

  __device__ explicit Seat(int group)
      : row(int64_t{blockIdx.x} * (kThreads / group) + threadIdx.x / group),
        lane(threadIdx.x % group) {}
};

// With K + 1 odd, most rows start off a 16-byte boundary. Classes [0, head) and [rest, width) go
// one at a time, and the aligned packs between them whole.
template <class Stored>
struct Peel {
  int head, packs, rest;

  __device__ Peel(const Stored* start, int width, bool packed) {
    int past = int(reinterpret_cast<uintptr_t>(start) % kPackBytes);
    head = packed ? int(smaller(width, (kPackBytes - past) % kPackBytes / sizeof(Stored))) : width;
    packs = (width - head) / Pack<Stored>::kSize;
    rest = head + packs * Pack<Stored>::kSize;
  }
};

// Combines a value over each group, in a fixed order. Every thread of the block must call it.
template <class T, class Combine>
__device__ T over_group(T value, int group, Combine combine) {
  for (int step = 1; step < group && step < kWarp; step *= 2) {
    value = combine(value, __shfl_xor_sync(0xffffffff, value, step));
  }
  if (group <= kWarp) return value;
  __shared__ T of_warp[kThreads / kWarp];
  if (threadIdx.x % kWarp == 0) of_warp[threadIdx.x / kWarp] = value;
  __syncthreads();  // every warp has written
  const T* own = of_warp + threadIdx.x / group * (group / kWarp);
  value = own[0];
  for (int warp = 1; warp < group / kWarp; ++warp) value = combine(value, own[warp]);
  __syncthreads();  // every warp has read, so the next call may write
  return value;
}

template <class T>
__device__ T group_sum(T value, int group) {
  return over_group(value, group, [](T a, T b) { return a + b; });
}

template <class T>
__device__ T group_max(T value, int group) {
  return over_group(value, group, [](T a, T b) { return Math<T>::max(a, b); });
}

}  // namespace reject_ops::cuda
