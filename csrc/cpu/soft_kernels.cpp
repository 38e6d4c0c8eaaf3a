// Compiled once for each instruction set. Only the table named by REJECT_OPS_ISA is exported.
#include "cpu/soft_kernels.h"

#include "cpu/few_labels.h"
#include "cpu/probabilities.h"

namespace reject_ops::cpu {
namespace {

bool reduce_tile(const SoftProblem& problem, const Tile& tile, const Table& table) {
  bool valid = false;
  with_compute_type(problem.logits.dtype, [&](auto compute) {
    with_differentiable_moment(problem.logits.moment, [&](auto moment) {
      valid = reduce_probabilities<decltype(compute), moment.value>(problem, tile, table);
    });
  });
  return valid;
}

void merge_tile(const SoftProblem& problem, const Tile& tile, const Table& parts, int64_t width,
                const Table& table) {
  const int64_t count = ceil_div(problem.logits.classes, width);
  with_compute_type(problem.logits.dtype, [&](auto compute) {
    using C = decltype(compute);
    with_differentiable_moment(problem.logits.moment, [&](auto moment) {
      for (int64_t i = 0; count > 1 && i < tile.count; i += Simd<C>::kLanes) {
        const int64_t row = tile.first + i, rows = tile.count - i;
        merge_soft_parts<C, moment.value>(problem, {parts, row, rows}, width, 0, count)
            .save(TableRows<C>{table, row, rows});
      }
    });
    if (problem.logits.tail) pick_tail<C>(problem, tile, table);
  });
}

void expand_tile(const SoftProblem& problem, const Tile& tile, const Table& table,
                 const Gradient& gradient) {
  with_compute_type(problem.logits.dtype, [&](auto compute) {
    ProbabilityExpander<decltype(compute)>(problem, tile, table, gradient).run();
  });
}

bool pick_tile(const SoftProblem& problem, const Tile& tile, const Table& table) {
  return with_compute_type(problem.logits.dtype, [&](auto compute) {
    const bool valid = merge_labels<decltype(compute)>(problem, tile, table);
    pick_labels<decltype(compute)>(problem, tile, table);
    return valid;
  });
}

void put_tile(const SoftProblem& problem, const Tile& tile, const Table& table,
              const Gradient& gradient) {
  with_dtype(problem.logits.dtype, [&](auto stored) {
    put_labels<decltype(stored)>(problem.few, tile, table, gradient);
  });
}

Totals phi_tile(const SoftProblem& problem, const Tile& tile, const Table& table, void* losses) {
  return with_compute_type(problem.logits.dtype, [&](auto compute) {
    return apply_soft_phi(problem, tile, table, static_cast<decltype(compute)*>(losses));
  });
}

}  // namespace

const SoftKernels soft::REJECT_OPS_ISA = {reduce_tile, merge_tile, expand_tile,
                                          pick_tile,   put_tile,   phi_tile};

}  // namespace reject_ops::cpu
