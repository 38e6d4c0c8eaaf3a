// Applies Phi to the table, a row to a thread, and sums the losses without atomics.
#pragma once

#undef NDEBUG  // the assertions are how bad input is reported
#include <cassert>

#include "core/phi.h"
#include "cuda/threads.cuh"

namespace reject_ops::cuda {

struct Sums {
  double loss, weight;

  __device__ Sums over_block() const {
    return {group_sum(loss, kThreads), group_sum(weight, kThreads)};
  }
};

template <class C>
struct Weighed {
  C loss, weight;  // the loss holds the weight
};

__device__ inline void assert_class(int64_t target, const Objective& objective) {
  assert(target >= 0 && target < objective.classes &&
         "reject_ops: target must be in [0, K - 1] or equal ignore_index. The last column is "
         "the reject logit, not a class: a model for K classes needs K + 1 outputs");
}

// A counted row's cost, once it and q are known to be in range.
template <class C>
__device__ C checked_cost(const Objective& objective, int64_t row) {
  const C cost = objective.cost.at<C>(row), q = objective.q.at<C>(0);
  assert(cost >= 0 && cost <= 1 && "reject_ops: cost must be in [0, 1]");
  assert(q >= 0 && q <= 1 && "reject_ops: q must be in [0, 1]");
  return cost;
}

// Sums of_row(row), a row to a thread. One block finishes `losses` itself. Several leave their sums
// in `of_block` for sum_blocks.
template <class C, class OfRow>
__device__ __forceinline__ void sum_rows(int64_t rows, const Losses& losses, Sums* of_block,
                                         OfRow of_row) {
  Sums sums{0, 0};
  for (int64_t row = int64_t{blockIdx.x} * kThreads + threadIdx.x; row < rows;
       row += int64_t{gridDim.x} * kThreads) {
    const Weighed<C> result = of_row(row);
    if (losses.per_row) static_cast<C*>(losses.data)[row] = result.loss;
    sums.loss += result.loss;
    sums.weight += result.weight;
  }
  sums = sums.over_block();
  if (threadIdx.x != 0) return;
  if (gridDim.x == 1) {
    losses.finish<C>(sums.loss, sums.weight);
  } else {
    of_block[blockIdx.x] = sums;
  }
}

// Replaces each row's statistics by their derivatives, and sums the weights and the losses.
template <class C>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<C>)
    apply_phi(const Objective objective, const Labels labels, const Table table,
              const Losses losses, Sums* of_block) {
  const C* own_reject = static_cast<const C*>(objective.reject_logit);
  const C* class_weight = static_cast<const C*>(objective.class_weight);
  sum_rows<C>(table.rows, losses, of_block, [&](int64_t row) -> Weighed<C> {
    auto field = [&](Field index) -> C& { return *table.at<C>(index, row); };
    C weight = 0;
    RowLoss<Math<C>> result{};
    if (!labels.ignored(row)) {
      assert_class(labels.target[row], objective);
      weight = class_weight ? class_weight[labels.target[row]] : 1;
      result = RowLoss<Math<C>>::of(objective, objective.q.at<C>(0),
                                    {field(kShift), field(kExpSum), field(kExtra), field(kLabel),
                                     own_reject ? own_reject[row] : field(kTail),
                                     objective.mass<C>(checked_cost<C>(objective, row))});
    }
    field(kExpSum) = result.d_exp_sum * weight;
    field(kExtra) = result.d_extra * weight;
    field(kLabel) = result.d_label * weight;
    field(kTail) = result.d_reject * weight;
    return {result.loss * weight, weight};
  });
}

template <class C>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<C>)
    sum_blocks(const Sums* of_block, const int blocks, const Losses losses) {
  Sums sums{0, 0};
  for (int block = threadIdx.x; block < blocks; block += kThreads) {
    sums.loss += of_block[block].loss;
    sums.weight += of_block[block].weight;
  }
  sums = sums.over_block();
  if (threadIdx.x == 0) losses.finish<C>(sums.loss, sums.weight);
}

}  // namespace reject_ops::cuda
