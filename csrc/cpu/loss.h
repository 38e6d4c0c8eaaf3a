// Applies Phi to a tile of the table, a row to a lane.
#pragma once

#include "core/phi.h"
#include "cpu/kernels.h"
#include "cpu/memory.h"

namespace reject_ops::cpu {
namespace {

template <class C>
REJECT_INLINE typename Simd<C>::Value load_rows(const PerRow& values, int64_t row, int64_t count) {
  if (!values.data || values.stride == 0) return Simd<C>::splat(values.at<C>(0));
  return Memory<C>::load(static_cast<const C*>(values.data) + row, count);
}

template <class C>
Totals apply_phi(const Objective objective, const Labels labels, const Tile tile, const Table table,
                 C* losses) {
  using Math = Simd<C>;
  using V = typename Math::Value;
  using Rows = Memory<C>;

  const int64_t* target = labels.target + tile.first;
  alignas(kVectorBytes) C counts[kTileRows], weights[kTileRows];
  int64_t strays = 0;
  for (int64_t i = 0; i < tile.count; ++i) {
    bool counted = target[i] != labels.ignore_index;
    counts[i] = C(int32_t(counted));
    strays += counted & (uint64_t(target[i]) >= uint64_t(objective.classes));
  }
  C q = objective.q.at<C>(0);
  if (strays || !(q >= 0 && q <= 1)) return {0, 0, false};
  const C* class_weight = static_cast<const C*>(objective.class_weight);
  for (int64_t i = 0; class_weight && i < tile.count; ++i) {
    weights[i] = counts[i] ? class_weight[target[i]] : 0;
  }
  const C* reject_logit = objective.reject_logit ? static_cast<const C*>(objective.reject_logit)
                                                 : table.field<C>(kTail);

  V loss_sum{}, weight_sum{}, bad_costs{};
  for (int64_t i = 0; i < tile.count; i += Math::kLanes) {
    int64_t row = tile.first + i, n = tile.count - i;
    auto get = [&](Field field) { return Rows::load(table.field<C>(field) + row, n); };
    V counted = Rows::load(counts + i, n);
    V weight = class_weight ? Rows::load(weights + i, n) : counted;
    V cost = counted > 0 ? load_rows<C>(objective.cost, row, n) : V{};
    bad_costs += (cost >= 0 ? cost : Math::splat(2)) <= 1 ? V{} : Math::splat(1);

    auto result = RowLoss<Math>::of(objective, q,
                                    {get(kShift), get(kExpSum), get(kExtra), get(kLabel),
                                     Rows::load(reject_logit + row, n), objective.mass<C>(cost)});
    auto weighted = [&](V v) { return counted > 0 ? v * weight : V{}; };
    Rows::store(table.field<C>(kExpSum) + row, weighted(result.d_exp_sum), n);
    Rows::store(table.field<C>(kExtra) + row, weighted(result.d_extra), n);
    Rows::store(table.field<C>(kLabel) + row, weighted(result.d_label), n);
    Rows::store(table.field<C>(kTail) + row, weighted(result.d_reject), n);
    if (losses) Rows::store(losses + row, weighted(result.loss), n);
    loss_sum += weighted(result.loss);
    weight_sum += weight;
  }
  return {Math::fold_sum(loss_sum)[0], Math::fold_sum(weight_sum)[0],
          Math::fold_sum(bad_costs)[0] == 0};
}

}  // namespace
}  // namespace reject_ops::cpu
