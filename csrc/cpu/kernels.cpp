// Compiled once for each instruction set. Only the table named by REJECT_OPS_ISA is exported.
#include "cpu/kernels.h"

#include "cpu/expand.h"
#include "cpu/loss.h"
#include "cpu/products.h"
#include "cpu/reduce.h"
#include "cpu/sample.h"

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

void sample(const Logits& logits, const Labels& labels, const Chances& chances, const Picks& picks,
            int64_t first_column, int64_t row) {
  with_dtype(logits.dtype, [&](auto stored) {
    sample_row<decltype(stored)>(logits, labels, chances, picks, first_column, row);
  });
}

void add_rows(const Matrix& source, const int32_t* rows, const void* weights, int64_t count,
              void* sums) {
  with_dtype(source.dtype, [&](auto stored) {
    using C = Compute<decltype(stored)>;
    add_weighted<decltype(stored)>(source, rows, static_cast<const C*>(weights), count,
                                   static_cast<C*>(sums));
  });
}

void store_row(const void* sums, const Matrix& out, int64_t row) {
  with_dtype(out.dtype, [&](auto stored) {
    using Stored = decltype(stored);
    store_rounded(static_cast<const Compute<Stored>*>(sums), out.columns, row_of<Stored>(out, row));
  });
}

void multiply(const Matrix& hidden, const Matrix& weight, const void* bias, int64_t first,
              const Matrix& out) {
  with_dtype(weight.dtype, [&](auto stored) {
    multiply_few(hidden, weight, static_cast<const decltype(stored)*>(bias), first, out);
  });
}

}  // namespace

const Kernels REJECT_OPS_ISA = {reduce, merge,  pick,     weigh,     phi,
                                expand, sample, add_rows, store_row, multiply};

}  // namespace reject_ops::cpu
