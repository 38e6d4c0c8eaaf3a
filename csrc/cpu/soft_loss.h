// Applies Phi to a tile of a soft target's table, a row to a lane.
#pragma once

#include "core/soft.h"
#include "cpu/loss.h"
#include "cpu/soft_kernels.h"

namespace reject_ops::cpu {
namespace {

// The fields of up to a vector of rows.
template <class C>
struct TableRows {
  using V = typename Simd<C>::Value;

  const Table& table;
  int64_t row, count;

  REJECT_INLINE V get(int64_t field) const {
    return Memory<C>::load(table.at<C>(field, row), count);
  }
  REJECT_INLINE void set(int64_t field, V v) const {
    Memory<C>::store(table.at<C>(field, row), v, count);
  }
};

// The fields of one row, the same in every lane.
template <class C>
struct TableRow {
  using V = typename Simd<C>::Value;

  const Table& table;
  int64_t row;

  REJECT_INLINE V get(int64_t field) const { return Simd<C>::splat(*table.at<C>(field, row)); }
  REJECT_INLINE void set(int64_t field, V v) const { *table.at<C>(field, row) = v[0]; }
};

// What it leaves in the table for an ignored row means nothing.
template <class C>
Totals apply_soft_phi(const SoftProblem& problem, const Tile tile, const Table table, C* losses) {
  using Math = Simd<C>;
  using V = typename Math::Value;

  const Objective& objective = problem.objective;
  const C q = objective.q.at<C>(0);
  if (!(q >= 0 && q <= 1)) return {0, 0, false};
  const SoftPhi<Math> phi(problem.logits, objective, problem.few.slots);
  const Labels pivots = problem.few.pivots();
  const C* reject_logit = objective.reject_logit
                              ? static_cast<const C*>(objective.reject_logit) + tile.first
                              : table.at<C>(kTail, tile.first);
  alignas(kVectorBytes) C counts[kTileRows];
  for (int64_t i = 0; i < tile.count; ++i) counts[i] = C(int32_t(!pivots.ignored(tile.first + i)));

  V loss_sum{}, count{}, bad_costs{};
  for (int64_t i = 0; i < tile.count; i += Math::kLanes) {
    const int64_t row = tile.first + i, n = tile.count - i;
    const V counted = Memory<C>::load(counts + i, n);
    const V cost = counted > 0 ? load_rows<C>(objective.cost, row, n) : V{};
    bad_costs += (cost >= 0 ? cost : Math::splat(2)) <= 1 ? V{} : Math::splat(1);
    V loss = phi(TableRows<C>{table, row, n}, Memory<C>::load(reject_logit + i, n),
                 objective.mass<C>(cost));
    loss = counted > 0 ? loss : V{};
    if (losses) Memory<C>::store(losses + row, loss, n);
    loss_sum += loss, count += counted;
  }
  return {Math::fold_sum(loss_sum)[0], Math::fold_sum(count)[0], Math::fold_sum(bad_costs)[0] == 0};
}

}  // namespace
}  // namespace reject_ops::cpu
