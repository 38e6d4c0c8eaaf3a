// Applies Phi to a soft target's table, a row to a thread.
#pragma once

#include "core/soft.h"
#include "cuda/loss.cuh"

namespace reject_ops::cuda {

template <class C>
struct TableRow {
  const Table& table;
  int64_t row;
  int64_t first_field = 0;  // of a part

  __device__ C get(int64_t field) const { return *table.at<C>(first_field + field, row); }
  __device__ void set(int64_t field, C value) const {
    *table.at<C>(first_field + field, row) = value;
  }
};

// As apply_phi. It leaves an ignored row's fields alone.
template <class C>
__global__ void __launch_bounds__(kThreads, 2)
    apply_soft_phi(const Logits logits, const FewLabels few, const Objective objective,
                   const Table table, const Losses losses, Sums* of_block) {
  const SoftPhi<Math<C>> phi(logits, objective, few.slots);
  const C* own_reject = static_cast<const C*>(objective.reject_logit);
  sum_rows<C>(table.rows, losses, of_block, [&](int64_t row) -> Weighed<C> {
    if (few.pivots().ignored(row)) return {0, 0};
    const TableRow<C> fields{table, row};
    const C mass = objective.mass<C>(checked_cost<C>(objective, row));
    return {phi(fields, own_reject ? own_reject[row] : fields.get(kTail), mass), 1};
  });
}

}  // namespace reject_ops::cuda
