// Loads and stores between the four stored types and vectors of their compute type.
#pragma once

#include "cpu/simd.h"

namespace reject_ops::cpu {
namespace {

using Floats = Simd<float>::Value;
using Words = Simd<float>::Bits;
using Halves = VectorOf<uint16_t, kVectorBytes / 2>::Type;

#if defined(__AVX512F__)
const bool kHasBFloat16 = __builtin_cpu_supports("avx512bf16");
#endif

// GCC converts between vector widths piecewise, hence the intrinsics. Their masked forms spare
// it a false warning about an undefined operand.
REJECT_INLINE Words widen(Halves h) {
#if defined(__AVX512F__)
  return Words(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(h)));
#elif defined(__AVX2__)
  return Words(_mm256_cvtepu16_epi32(__m128i(h)));
#else
  return __builtin_convertvector(h, Words);
#endif
}

REJECT_INLINE Halves narrow(Words w) {
#if defined(__AVX512F__)
  return Halves(_mm512_maskz_cvtepi32_epi16(0xffff, __m512i(w)));
#elif defined(__AVX2__)
  return Halves(_mm_packus_epi32(_mm256_castsi256_si128(__m256i(w)),
                                 _mm256_extracti128_si256(__m256i(w), 1)));
#else
  return __builtin_convertvector(w, Halves);
#endif
}

// Drops the low bits, rounding to nearest even.
template <int dropped>
REJECT_INLINE Words round_off(Words w) {
  return (w + ((1u << (dropped - 1)) - 1) + (w >> dropped & 1)) >> dropped;
}

template <class Stored>
struct Codec {
  using Packed = typename Simd<Stored>::Value;
  static REJECT_INLINE Packed decode(Packed v) { return v; }
  static REJECT_INLINE Packed encode(Packed v) { return v; }
};

template <>
struct Codec<BFloat16> {
  using Packed = Halves;
  static REJECT_INLINE Floats decode(Halves h) { return Floats(widen(h) << 16); }
  static REJECT_INLINE Halves encode(Floats v) {
#if defined(__AVX512F__)
    if (kHasBFloat16) {  // in assembly, so that older AVX-512 processors need no build of their own
      __m256i packed;
      asm volatile("vcvtneps2bf16 %1, %0" : "=v"(packed) : "v"(v));
      return Halves(packed);
    }
#endif
    return narrow(v == v ? round_off<16>(Words(v)) : Words{} + 0x7fc0);
  }
};

template <>
struct Codec<Float16> {
  using Packed = Halves;
  static constexpr uint32_t kRebias = (127 - 15) << 23;

  static REJECT_INLINE Floats decode(Halves h) {
#if defined(__AVX512F__)
    return _mm512_maskz_cvtph_ps(0xffff, __m256i(h));
#elif defined(__AVX2__)
    return _mm256_cvtph_ps(__m128i(h));
#else
    Words w = widen(h), size = w & 0x7fff, normal = (size << 13) + kRebias;
    Words subnormal = Words(Floats(size | 0x3f000000) - 0.5f);  // floats near 0.5 step by 2^-24
    Words result = size < 0x400 ? subnormal : size < 0x7c00 ? normal : normal + kRebias;
    return Floats(result | (w & 0x8000) << 16);
#endif
  }

  static REJECT_INLINE Halves encode(Floats v) {
#if defined(__AVX512F__)
    return Halves(_mm512_maskz_cvtps_ph(0xffff, v, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
    return Halves(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
#else
    Words bits = Words(v) & 0x7fffffff;
    Floats size = Floats(bits);
    Words special = v == v ? Words{} + 0x7c00 : Words{} + 0x7e00;
    Words result = size < 0x1p-14f   ? Words(size + 0.5f) - 0x3f000000
                   : size < 65520.0f ? round_off<13>(bits - kRebias)
                                     : special;
    return narrow(result | (Words(v) >> 16 & 0x8000));
#endif
  }
};

constexpr int64_t kPrefetchBytes = 4096;

template <class Stored>
constexpr bool starts_line(int element) {
  return element * sizeof(Stored) % 64 == 0;
}

// The address may lie outside any object, so it is formed as an integer.
REJECT_INLINE void prefetch(const void* from, int64_t bytes) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(from) + bytes));
}

template <class Stored>
struct Memory {
  using Packed = typename Codec<Stored>::Packed;
  using V = typename Simd<Compute<Stored>>::Value;
  static constexpr int kLanes = Simd<Compute<Stored>>::kLanes;

  static REJECT_INLINE V load(const Stored* from) {
    Packed packed;
    std::memcpy(&packed, from, sizeof packed);
    return Codec<Stored>::decode(packed);
  }

  static REJECT_INLINE void store(Stored* to, V v) {
    Packed packed = Codec<Stored>::encode(v);
    std::memcpy(to, &packed, sizeof packed);
  }

  // Two vectors' worth, dealt to the lanes in whatever order store_pair undoes.
  static REJECT_INLINE void load_pair(const Stored* from, V* pair) {
    pair[0] = load(from), pair[1] = load(from + kLanes);
  }

  static REJECT_INLINE void store_pair(Stored* to, const V* pair) {
    store(to, pair[0]), store(to + kLanes, pair[1]);
  }

  // The first `count` lanes, from any stride. The other lanes are 0.
  static REJECT_INLINE V load(const Stored* from, int64_t count, int64_t stride = 1) {
    if (stride == 1 && count >= kLanes) return load(from);
#if defined(__AVX512F__)
    if (stride == 1) {
      uint64_t bytes = (uint64_t{1} << count * sizeof(Stored)) - 1;
      if constexpr (sizeof(Stored) == 2) {
        return Codec<Stored>::decode(Packed(_mm256_maskz_loadu_epi8(bytes, from)));
      } else {
        return V(_mm512_maskz_loadu_epi8(bytes, from));
      }
    }
#endif
    return gather(from, smaller(count, kLanes), stride);
  }

  static REJECT_INLINE void store(Stored* to, V v, int64_t count, int64_t stride = 1) {
    if (stride == 1 && count >= kLanes) return store(to, v);
#if defined(__AVX512F__)
    if (stride == 1) {
      uint64_t bytes = (uint64_t{1} << count * sizeof(Stored)) - 1;
      if constexpr (sizeof(Stored) == 2) {
        return _mm256_mask_storeu_epi8(to, bytes, __m256i(Codec<Stored>::encode(v)));
      } else {
        return _mm512_mask_storeu_epi8(to, bytes, __m512i(v));
      }
    }
#endif
    scatter(to, v, smaller(count, kLanes), stride);
  }

  // As load, but the other lanes may hold whatever else lies before `end`.
  static REJECT_INLINE V peek(const Stored* from, int64_t count, int64_t stride,
                              const Stored* end) {
    return stride == 1 && end - from >= kLanes ? load(from) : load(from, count, stride);
  }

 private:
  static __attribute__((noinline)) V gather(const Stored* from, int64_t count, int64_t stride) {
    Stored lanes[kLanes] = {};
    for (int i = 0; i < count; ++i) lanes[i] = from[i * stride];
    return load(lanes);
  }

  static __attribute__((noinline)) void scatter(Stored* to, V v, int64_t count, int64_t stride) {
    Stored lanes[kLanes];
    store(lanes, v);
    for (int i = 0; i < count; ++i) to[i * stride] = lanes[i];
  }
};

#if defined(__AVX2__) && !defined(__AVX512F__)
// Even and odd elements, which need no shuffle across lanes and are rounded together.
template <>
REJECT_INLINE void Memory<BFloat16>::load_pair(const BFloat16* from, V* pair) {
  Words both;
  std::memcpy(&both, from, sizeof both);
  pair[0] = V(both << 16), pair[1] = V(both & 0xffff0000);
}

template <>
REJECT_INLINE void Memory<BFloat16>::store_pair(BFloat16* to, const V* pair) {
  const Words even = Words(pair[0]), odd = Words(pair[1]);
  const __m256i kept = _mm256_blend_epi16(__m256i(even >> 16), __m256i(odd), 0xaa);
  const __m256i dropped = _mm256_blend_epi16(__m256i(even), __m256i(odd << 16), 0xaa);
  const __m256i below_half = _mm256_set1_epi16(0x7ffe);
  // The average's top bit is the carry of dropped + 0x7fff + (kept & 1), as in round_off.
  const __m256i carry =
      _mm256_srli_epi16(_mm256_avg_epu16(dropped, (kept & _mm256_set1_epi16(1)) | below_half), 15);
  // The bound and the saturation stop a NaN of all ones from carrying into 0.
  const __m256i rounded = _mm256_adds_epu16(_mm256_min_epi16(kept, below_half), carry);
  std::memcpy(to, &rounded, sizeof rounded);
}
#endif

}  // namespace
}  // namespace reject_ops::cpu
