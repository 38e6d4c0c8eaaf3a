// Vectors of the widest size this translation unit is compiled for, and their arithmetic.
#pragma once

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#include <cstring>
#include <utility>

#include "core/dispatch.h"

namespace reject_ops::cpu {
namespace {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

template <class T, int bytes = kVectorBytes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(bytes)));
};

template <class C>
struct Simd {
  static constexpr bool kSingle = sizeof(C) == 4;
  static constexpr int kLanes = kVectorBytes / sizeof(C);
  static constexpr int kMantissaBits = kSingle ? 23 : 52, kBias = kSingle ? 127 : 1023;

  using Scalar = C;
  using Value = typename VectorOf<C>::Type;
  using Bits = typename VectorOf<std::conditional_t<kSingle, uint32_t, uint64_t>>::Type;
  using V = Value;

  static REJECT_INLINE V splat(C x) { return x - V{}; }
  static REJECT_INLINE V max(V a, V b) {
#if defined(__AVX512F__)  // GCC would compare, then blend
    if constexpr (kSingle) return _mm512_maskz_max_ps(0xffff, b, a);
#elif defined(__AVX2__)
    if constexpr (kSingle) return _mm256_max_ps(b, a);
    if constexpr (!kSingle) return _mm256_max_pd(b, a);
#endif
    return b > a ? b : a;
  }
  static REJECT_INLINE V iota() { return iota(Lanes{}); }

  // Relative error 2e-7 in float32, beyond the rounding of x / ln 2. exp(0) is exactly 1.
  static REJECT_INLINE V exp(V x) {
    V t = x * kLog2E;
#if defined(__AVX512F__)
    constexpr int kFloor = _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC;
    if constexpr (kSingle) {
      return _mm512_maskz_scalef_ps(0xffff, 1 + exp2m1(_mm512_reduce_ps(t, kFloor)), t);
    } else {
      return _mm512_maskz_scalef_pd(0xff, 1 + exp2m1(_mm512_reduce_pd(t, kFloor)), t);
    }
#else
    t = max(t, splat(C(0.5) - kBias));  // an exponent field of 0 makes the result 0
    V whole = floor(t), power = V(Bits(whole + (kRounder + kBias)) << kMantissaBits);
    return power + power * exp2m1(t - whole);
#endif
  }

  static REJECT_INLINE V expm1(V x) {
    V e = exp(x), t = x * -kLog2E;
    return t < 1 ? -exp2m1(t) * e : e - 1;
  }

  // 1 + x = 2^k z with z near 1, and log z = 2 atanh((z - 1) / (z + 1)).
  static REJECT_INLINE V log1p(V x) {
    Bits exponent = Bits((x + 1) * C(1.4142135623730951)) >> kMantissaBits;
    V power = V(exponent << kMantissaBits);
    V k = V(exponent | Bits(splat(kRounder))) - (kRounder + kBias);
    V s = (x - (power - 1)) / (x + (power + 1)), series{};
    for (int n = kSingle ? 9 : 21; n > 0; n -= 2) series = series * (s * s) + C(2.0 / n);
    return k * C(0.6931471805599453) + s * series;
  }

  // Leaves in every lane the combination of all lanes.
  template <int step = kLanes / 2, class Combine>
  static REJECT_INLINE V fold(V v, Combine combine) {
    v = combine(v, shuffle<Partner<step>>(v, v, Lanes{}));
    if constexpr (step > 1) return fold<step / 2>(v, combine);
    return v;
  }
  static REJECT_INLINE V fold_sum(V v) {
    return fold(v, [](V a, V b) { return a + b; });
  }
  static REJECT_INLINE V fold_max(V v) {
    return fold(v, [](V a, V b) { return max(a, b); });
  }

  // Lane i of the result is lane from[i] of v.
  static REJECT_INLINE V permute(V v, Bits from) {
#ifdef __clang__
    V result;
    for (int i = 0; i < kLanes; ++i) result[i] = v[from[i]];
    return result;
#else
    return __builtin_shuffle(v, from);
#endif
  }

  // Transposes a square of kLanes vectors.
  template <int step = kLanes / 2>
  static REJECT_INLINE void transpose(V* square) {
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) {
      if (i & step) continue;
      V a = square[i], b = square[i + step];
      square[i] = shuffle<Corner<step, 0>>(a, b, Lanes{});
      square[i + step] = shuffle<Corner<step, step>>(a, b, Lanes{});
    }
    if constexpr (step > 1) transpose<step / 2>(square);
  }

 private:
  using Lanes = std::make_integer_sequence<int, kLanes>;

  static constexpr C kLog2E = C(1.4426950408889634);
  // Adding this rounds to an integer and leaves it in the low bits.
  static constexpr C kRounder = C(3ull << (kMantissaBits - 1));

  // A whole number in [t - 1, t].
  static REJECT_INLINE V floor(V t) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    if constexpr (kSingle) {
      return _mm256_floor_ps(t);
    } else {
      return _mm256_floor_pd(t);
    }
#else
    return t - C(0.5) + (kRounder + kBias + 1) - (kRounder + kBias + 1);
#endif
  }

  // 2^f - 1 on [0, 1], from a minimax fit of (2^f - 1) / f.
  static REJECT_INLINE V exp2m1(V f) {
    if constexpr (kSingle) {
      return series(f, 0.6931481263641445, 0.24019599318094212, 0.05570342639059117,
                    0.009132969282323744, 0.001819204908880783);
    } else {
      const V square = f * f;  // odd and even powers apart, which halves the chain
      return f * (0.6931471805599454 + series(square, 0.055504108665085275, 0.0013333558414667815,
                                              1.5253051632143803e-05, 1.0241785896036044e-07,
                                              6.173825805779182e-10)) +
             series(square, 0.24022650695909298, 0.009618129103961629, 0.0001540351875984397,
                    1.3209876965147832e-06, 6.608279331257668e-09);
    }
  }
  template <class... Rest>
  static REJECT_INLINE V series(V x, double first, Rest... rest) {
    if constexpr (sizeof...(rest) == 0) {
      return x * C(first);
    } else {
      return x * (C(first) + series(x, rest...));
    }
  }

  template <int... lane>
  static REJECT_INLINE V iota(std::integer_sequence<int, lane...>) {
    return V{C(lane)...};
  }

  template <int step>
  struct Partner {
    static constexpr int source(int lane) { return lane ^ step; }
  };
  template <int step, int half>
  struct Corner {
    static constexpr int source(int lane) {
      return lane & step ? kLanes + lane - step + half : lane + half;
    }
  };
  template <class Pattern, int... lane>
  static REJECT_INLINE V shuffle(V a, V b, std::integer_sequence<int, lane...>) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, Pattern::source(lane)...);
#else
    return __builtin_shuffle(a, b, Bits{Pattern::source(lane)...});
#endif
  }
};

}  // namespace
}  // namespace reject_ops::cpu
