// The two matrix products that a BLAS does badly: by a sparse row, and by a few dense ones.
#pragma once

#include "cpu/kernels.h"
#include "cpu/memory.h"

namespace reject_ops::cpu {
namespace {

// Calls `step(column, count)` along a row, with a constant count for the whole vectors.
template <class C, class Step>
REJECT_INLINE void along(int64_t columns, Step step) {
  constexpr int kLanes = Simd<C>::kLanes;
  int64_t column = 0;
  for (; column + kLanes <= columns; column += kLanes) {
    step(column, std::integral_constant<int, kLanes>{});
  }
  if (column < columns) step(column, columns - column);
}

template <class Stored>
REJECT_INLINE Stored* row_of(const Matrix& matrix, int64_t row) {
  return static_cast<Stored*>(matrix.data) + row * matrix.stride;
}

// A few rows at once, end to end: streams that the processor prefetches.
template <int terms, class Stored, class C>
REJECT_INLINE void add_terms(const Matrix& source, const int32_t* rows, const C* weights, C* sums) {
  const Stored* from[terms];
  C weight[terms];
  for (int j = 0; j < terms; ++j) from[j] = row_of<Stored>(source, rows[j]), weight[j] = weights[j];
  along<C>(source.columns, [&](int64_t column, auto count) {
    auto sum = Memory<C>::load(sums + column, count);
    for (int j = 0; j < terms; ++j) {
      sum += Memory<Stored>::load(from[j] + column, count) * weight[j];
    }
    Memory<C>::store(sums + column, sum, count);
  });
}

template <class Stored, class C>
void add_weighted(const Matrix source, const int32_t* rows, const C* weights, int64_t count,
                  C* sums) {
  int64_t i = 0;
  for (; i + 4 <= count; i += 4) add_terms<4, Stored>(source, rows + i, weights + i, sums);
  if (count & 2) add_terms<2, Stored>(source, rows + i, weights + i, sums), i += 2;
  if (count & 1) add_terms<1, Stored>(source, rows + i, weights + i, sums);
}

template <class Stored, class C>
void store_rounded(const C* sums, int64_t columns, Stored* to) {
  along<C>(columns, [&](int64_t column, auto count) {
    Memory<Stored>::store(to + column, Memory<C>::load(sums + column, count), count);
  });
}

// With four rows of the hidden state, the sums and their operands fill AVX2's 16 registers.
constexpr int kDotRows = 4, kDotClasses = 3;
static_assert(kProductClasses % kDotClasses == 0);

// `rows` hidden states from `row` times kDotClasses classes from `first`, into rows of `out`.
template <int rows, class Stored, class C>
void dots(const Matrix hidden, int64_t row, const Matrix weight, int64_t first, C* out) {
  using V = typename Simd<C>::Value;
  const C* const states = row_of<C>(hidden, row);
  const Stored* classes[kDotClasses];
  for (int j = 0; j < kDotClasses; ++j) {
    classes[j] = row_of<Stored>(weight, smaller(first + j, weight.rows - 1));
  }
  const int64_t ahead = kDotClasses * weight.stride * int64_t(sizeof(Stored));
  V sums[rows][kDotClasses] = {};
  along<C>(weight.columns, [&](int64_t column, auto count) __attribute__((always_inline)) {
    V entries[kDotClasses];
#pragma GCC unroll 4
    for (int j = 0; j < kDotClasses; ++j) {
      prefetch(classes[j] + column, ahead);
      entries[j] = Memory<Stored>::load(classes[j] + column, count);
    }
#pragma GCC unroll 4
    for (int i = 0; i < rows; ++i) {
      const V state = Memory<C>::load(states + i * hidden.stride + column, count);
#pragma GCC unroll 4
      for (int j = 0; j < kDotClasses; ++j) sums[i][j] += state * entries[j];
    }
  });
#pragma GCC unroll 4
  for (int i = 0; i < rows; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < kDotClasses; ++j) {
      out[i * kProductClasses + j] = Simd<C>::fold_sum(sums[i][j])[0];
    }
  }
}

// Reads the weight once, as it is stored. A BLAS would first copy it into panels.
template <class Stored>
void multiply_few(const Matrix& hidden, const Matrix& weight, const Stored* bias, int64_t first,
                  const Matrix& out) {
  using C = Compute<Stored>;
  const int64_t classes = smaller(kProductClasses, weight.rows - first);
  C sums[kFewRows][kProductClasses];
  for (int64_t k = 0; k < classes; k += kDotClasses) {
    for (int64_t row = 0; row < hidden.rows; row += kDotRows) {
      const int64_t left = hidden.rows - row;
      const auto some = left == 1   ? dots<1, Stored, C>
                        : left == 2 ? dots<2, Stored, C>
                        : left == 3 ? dots<3, Stored, C>
                                    : dots<kDotRows, Stored, C>;
      some(hidden, row, weight, first + k, &sums[0][0] + row * kProductClasses + k);
    }
  }
  for (int64_t row = 0; row < hidden.rows; ++row) {
    along<C>(classes, [&](int64_t k, auto count) {
      auto logits = Memory<C>::load(sums[row] + k, count);
      if (bias) logits += Memory<Stored>::load(bias + first + k, count);
      Memory<Stored>::store(row_of<Stored>(out, row) + first + k, logits, count);
    });
  }
}

}  // namespace
}  // namespace reject_ops::cpu
