// The single-threaded kernels for soft targets, built once for each instruction set.
#pragma once

#include "core/soft_target.h"
#include "cpu/kernels.h"

namespace reject_ops::cpu {

// A result of false says that the target is out of range.
struct SoftKernels {
  // For probabilities, as in Kernels. Merge also picks the tail, and does only that for one part.
  bool (*reduce)(const SoftProblem&, const Tile&, const Table&);
  void (*merge)(const SoftProblem&, const Tile&, const Table& parts, int64_t width, const Table&);
  void (*expand)(const SoftProblem&, const Tile&, const Table&, const Gradient&);
  // For few labels: fills their columns and fields, before Kernels::reduce,
  bool (*pick)(const SoftProblem&, const Tile&, const Table&);
  // and writes their gradient, after Kernels::expand.
  void (*put)(const SoftProblem&, const Tile&, const Table&, const Gradient&);
  // For both.
  Totals (*phi)(const SoftProblem&, const Tile&, const Table&, void* losses);
};

namespace soft {
extern const SoftKernels baseline, avx2, avx512;
}

}  // namespace reject_ops::cpu
