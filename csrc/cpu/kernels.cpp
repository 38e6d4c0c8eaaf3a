// Compiled once for each instruction set. Only the table named by REJECT_OPS_ISA is exported.
#include "cpu/kernels.h"

#include "cpu/expand.h"
#include "cpu/loss.h"
#include "cpu/reduce.h"

namespace reject_ops::cpu {
namespace {

void reduce(const Logits& logits, const Labels& labels, const Tile& tile, const Table& table) {
  with_dtype(logits.dtype, [&](auto stored) {
    using Stored = decltype(stored);
    with_moment(logits.moment, [&](auto moment) {
      Reducer<Stored, moment.value>(logits, labels, tile, table).run();
    });
  });
}

void merge(const Logits& logits, const Tile& tile, const Table& parts, int64_t width,
           const Table& table) {
  with_compute_type(logits.dtype, [&](auto compute) {
    using C = decltype(compute);
    with_moment(logits.moment, [&](auto moment) {
      for (int64_t i = 0; i < tile.count; i += Simd<C>::kLanes) {
        int64_t row = tile.first + i, rows = tile.count - i;
        auto stats = merge_parts<C, moment.value>(parts, width, logits, row, rows, 0,
                                                  ceil_div(logits.classes, width));
        Reducer<C, moment.value>::save(stats, table, row, rows);
      }
    });
  });
}

void pick(const Logits& logits, const Labels& labels, const Tile& tile, const Table& table) {
  with_dtype(logits.dtype, [&](auto stored) {
    using Stored = decltype(stored);
    if (!is_narrow(logits)) pick_columns<Stored>(logits, labels, tile, table);
    clear_ignored<Compute<Stored>>(logits, labels, tile, table);
  });
}

Totals weigh(Dtype dtype, const Objective& objective, const Labels& labels, const Tile& tile) {
  return with_compute_type(dtype, [&](auto compute) {
    return Weights<decltype(compute)>(objective, labels, tile).totals;
  });
}

Totals phi(Dtype dtype, const Objective& objective, const Labels& labels, const Tile& tile,
           const Table& table, void* losses) {
  return with_compute_type(dtype, [&](auto compute) {
    return apply_phi(objective, labels, tile, table, static_cast<decltype(compute)*>(losses));
  });
}

void expand(const Logits& logits, const Labels& labels, const Tile& tile, const Table& table,
            const Gradient& gradient) {
  with_dtype(logits.dtype, [&](auto stored) {
    with_differentiable_moment(logits.moment, [&](auto moment) {
      Expander<decltype(stored), moment.value>(logits, labels, tile, table, gradient).run();
    });
  });
}

}  // namespace

const Kernels REJECT_OPS_ISA = {reduce, merge, pick, weigh, phi, expand};

}  // namespace reject_ops::cpu
