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

// The loss of each row. Nothing may be asked of a counted row before `check` has passed it.
template <class C>
struct Phis {
  Objective objective;
  Labels labels;

  __device__ void check(int64_t row) const {
    if (labels.ignored(row)) return;
    const int64_t target = labels.target[row];
    const C cost = objective.cost.at<C>(row), q = objective.q.at<C>(0);
    assert(target >= 0 && target < objective.classes &&
           "reject_ops: target must be in [0, K - 1] or equal ignore_index. The last column is "
           "the reject logit, not a class: a model for K classes needs K + 1 outputs");
    assert(cost >= 0 && cost <= 1 && "reject_ops: cost must be in [0, 1]");
    assert(q >= 0 && q <= 1 && "reject_ops: q must be in [0, 1]");
  }

  __device__ C weight(int64_t row) const {
    if (labels.ignored(row)) return 0;
    const C* weights = static_cast<const C*>(objective.class_weight);
    return weights ? weights[labels.target[row]] : 1;
  }

  // Weighted. `tail` is the reject logit, unless the objective has its own.
  __device__ __forceinline__ RowLoss<Math<C>> of(int64_t row, C shift, C exp_sum, C extra, C label,
                                                 C tail) const {
    if (labels.ignored(row)) return {};
    const C* own = static_cast<const C*>(objective.reject_logit);
    const C mass = objective.mass<C>(objective.cost.at<C>(row)), w = weight(row);
    const auto r =
        RowLoss<Math<C>>::of(objective, objective.q.at<C>(0),
                             {shift, exp_sum, extra, label, own ? own[row] : tail, mass});
    return {r.loss * w, r.d_exp_sum * w, r.d_extra * w, r.d_label * w, r.d_reject * w};
  }
};

template <class C>
__device__ void save(const RowLoss<Math<C>>& result, const Table& table, int64_t row) {
  *table.at<C>(kExpSum, row) = result.d_exp_sum;
  *table.at<C>(kExtra, row) = result.d_extra;
  *table.at<C>(kLabel, row) = result.d_label;
  *table.at<C>(kTail, row) = result.d_reject;
}

// Replaces a row's statistics by their derivatives, and gives its loss.
template <class C>
struct ApplyPhi {
  Table table;

  __device__ C operator()(const Phis<C>& phis, int64_t row) const {
    auto field = [&](Field index) { return *table.at<C>(index, row); };
    const auto result =
        phis.of(row, field(kShift), field(kExpSum), field(kExtra), field(kLabel), field(kTail));
    save(result, table, row);
    return result.loss;
  }
};

// Checks each row, and sums its weight and `loss_of(phis, row)`. One block finishes `losses`
// itself. Several leave their sums in `of_block` for sum_blocks.
template <class C, class LossOf>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<C>)
    sum_losses(const Phis<C> phis, const int64_t rows, const LossOf loss_of, const Losses losses,
               Sums* of_block) {
  Sums sums{0, 0};
  for (int64_t row = int64_t{blockIdx.x} * kThreads + threadIdx.x; row < rows;
       row += int64_t{gridDim.x} * kThreads) {
    phis.check(row);
    const C loss = loss_of(phis, row);
    if (losses.per_row) static_cast<C*>(losses.data)[row] = loss;
    sums.loss += loss;
    sums.weight += phis.weight(row);
  }
  sums = sums.over_block();
  if (threadIdx.x != 0) return;
  if (gridDim.x == 1) {
    losses.finish<C>(sums.loss, sums.weight);
  } else {
    of_block[blockIdx.x] = sums;
  }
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
