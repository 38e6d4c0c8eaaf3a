// How threads share a row: who takes which classes, and how their results combine.
#pragma once

#include <cstring>

#include "core/statistics.h"
#include "cuda/runtime.cuh"

namespace reject_ops::cuda {

constexpr int kThreads = 256, kWarp = 32;
constexpr int kPackBytes = 16, kLineBytes = 128;
constexpr int kPacksInFlight = 4, kScalarsInFlight = 8;  // loads issued before the first is used

// Blocks to a multiprocessor, which bounds each thread's registers: the most that spill none.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
constexpr int kResidentFloatBlocks = 4;
#else
constexpr int kResidentFloatBlocks = 3;
#endif
template <class T>
constexpr int kResidentBlocks = sizeof(T) == 8 ? 2 : kResidentFloatBlocks;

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

// 16 bytes of logits. Held as words, or each half-precision logit would take a register.
template <class Stored>
struct Pack {
  static constexpr int kSize = kPackBytes / sizeof(Stored);
  uint32_t word[4];

  static __device__ Pack load(const Stored* aligned) {
    const uint4 bits = *reinterpret_cast<const uint4*>(aligned);
    return {{bits.x, bits.y, bits.z, bits.w}};
  }
  __device__ void store(Stored* aligned) const {
    *reinterpret_cast<uint4*>(aligned) = {word[0], word[1], word[2], word[3]};
  }

  // As load, from any address.
  static __device__ Pack gather(const Stored* from) {
    Pack pack;
#pragma unroll
    for (int w = 0; w < 4; ++w) {
      if constexpr (kSize == 8)
        pack.word[w] = from[2 * w].bits | uint32_t{from[2 * w + 1].bits} << 16;
      else
        memcpy(pack.word + w,
               __builtin_assume_aligned(reinterpret_cast<const char*>(from) + 4 * w, 4), 4);
    }
    return pack;
  }

  __device__ Stored at(int j) const {
    if constexpr (kSize == 8) {
      return {uint16_t(word[j / 2] >> j % 2 * 16)};
    } else {
      Stored value;
      memcpy(&value, word + j * 4 / kSize, sizeof value);
      return value;
    }
  }

  // For a type of whole words.
  __device__ void set(int j, Stored value) { memcpy(word + j * 4 / kSize, &value, sizeof value); }

  // The rounded results of `function` on each logit.
  template <class Function>
  __device__ __forceinline__ Pack map(Function function) const {
    Pack result;
#pragma unroll
    for (int j = 0; j < kSize; j += kSize == 8 ? 2 : 1) {
      if constexpr (kSize == 8) {
        result.word[j / 2] = narrow_pair(function(at(j)), function(at(j + 1)), Stored{});
      } else {
        result.set(j, function(at(j)));
      }
    }
    return result;
  }
};

// 2^group_bits neighbouring threads take `width` classes of one row; blockIdx.y counts those parts.
struct Shape {
  int group_bits;
  int width;
};

// A thread's share of a row: it is number `lane` of the `group` that takes `width` classes from
// `begin`.
struct Share {
  int64_t row, begin;
  int lane, group, width;

  __device__ Share(const Shape& shape, int64_t classes)
      : row((int64_t{blockIdx.x} * kThreads + threadIdx.x) >> shape.group_bits),
        begin(int64_t{blockIdx.y} * shape.width),
        lane(threadIdx.x & ((1 << shape.group_bits) - 1)),
        group(1 << shape.group_bits),
        width(int(smaller(shape.width, classes - begin))) {}

  // A column counted from `begin`, or -1 when it lies in another part.
  __device__ int local(int64_t column) const {
    return column >= begin && column < begin + width ? int(column - begin) : -1;
  }
};

// With K + 1 odd, most rows start off a 16-byte boundary. Classes [0, head) and [rest, width) go
// one to a thread, and the aligned packs between them whole. Where the group has threads enough,
// the head runs on to a cache line, so that no warp's access straddles one.
template <class Stored>
struct Peel {
  int head, rest;

  __device__ Peel(const Stored* start, const Share& share) {
    const unsigned boundary = unsigned(smaller(share.group * sizeof(Stored), kLineBytes));
    const unsigned missing = unsigned(-reinterpret_cast<uintptr_t>(start)) & (boundary - 1);
    head = int(smaller(share.width, missing / sizeof(Stored)));
    rest = share.width - unsigned(share.width - head) % Pack<Stored>::kSize;
  }
};

// Combines a value over each group, in a fixed order. Every thread of the block must call it.
template <class T, class Combine>
__device__ __forceinline__ T over_group(T value, int group, Combine combine) {
  auto over_lanes = [&](int lanes) {
#pragma unroll
    for (int step = 1; step < kWarp; step *= 2) {
      if (step < lanes) value = combine(value, __shfl_xor_sync(0xffffffff, value, step));
    }
    return value;
  };
  over_lanes(group);
  if (group <= kWarp) return value;
  __shared__ T of_warp[kThreads / kWarp];
  const int warp = threadIdx.x / kWarp, warps = group / kWarp;
  if (threadIdx.x % kWarp == 0) of_warp[warp] = value;
  __syncthreads();  // every warp has written
  value = of_warp[(warp & -warps) + (threadIdx.x & (warps - 1))];
  __syncthreads();  // every warp has read, so the next call may write
  return over_lanes(warps);
}

template <class T>
__device__ T group_sum(T value, int group) {
  return over_group(value, group, [](T a, T b) { return a + b; });
}

template <class T>
__device__ T group_max(T value, int group) {
  return over_group(value, group, [](T a, T b) { return Math<T>::max(a, b); });
}

// Calls visit(run, j, class) for `runs` runs of `size` classes, `step` apart from `first`; those
// that start before `end`.
template <int runs, int size, class Visit>
__device__ __forceinline__ void each(int first, int step, int end, Visit visit) {
#pragma unroll
  for (int r = 0; r < runs; ++r) {
    if (first + r * step >= end) continue;
#pragma unroll
    for (int j = 0; j < size; ++j) visit(r, j, first + r * step + j);
  }
}

}  // namespace reject_ops::cuda
