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

// Which of a tile's rows count, and what they weigh.
template <class C>
struct Weights {
  alignas(kVectorBytes) C counts[kTileRows], of_class[kTileRows];
  const C* of_row;
  Totals totals{0, 0, false};

  Weights(const Objective& objective, const Labels labels, const Tile tile)
      : of_row(objective.class_weight ? of_class : counts) {
    const int64_t* target = labels.target + tile.first;
    const uint64_t classes = objective.classes;
    int64_t strays = 0;
    for (int64_t i = 0; i < tile.count; ++i) {
      bool counted = target[i] != labels.ignore_index;
      counts[i] = C(int32_t(counted));
      strays += counted & (uint64_t(target[i]) >= classes);
    }
    if (strays) return;
    const C* class_weight = static_cast<const C*>(objective.class_weight);
    for (int64_t i = 0; class_weight && i < tile.count; ++i) {
      of_class[i] = counts[i] ? class_weight[target[i]] : 0;
    }
    typename Simd<C>::Value sum{};
    for (int64_t i = 0; i < tile.count; i += Simd<C>::kLanes) {
      sum += Memory<C>::load(of_row + i, tile.count - i);
    }
    totals = {0, Simd<C>::fold_sum(sum)[0], true};
  }
};

template <class C>
Totals apply_phi(const Objective objective, const Labels labels, const Tile tile, const Table table,
                 C* losses) {
  using Math = Simd<C>;
  using V = typename Math::Value;
  using Rows = Memory<C>;

  const Weights<C> weights(objective, labels, tile);
  const C q = objective.q.at<C>(0);
  if (!weights.totals.valid || !(q >= 0 && q <= 1)) return {0, 0, false};
  const C* reject_logit = objective.reject_logit
                              ? static_cast<const C*>(objective.reject_logit) + tile.first
                              : table.at<C>(kTail, tile.first);

  V loss_sum{}, bad_costs{};
  for (int64_t i = 0; i < tile.count; i += Math::kLanes) {
    int64_t row = tile.first + i, n = tile.count - i;
    auto get = [&](Field field) { return Rows::load(table.at<C>(field, row), n); };
    V counted = Rows::load(weights.counts + i, n), weight = Rows::load(weights.of_row + i, n);
    V cost = counted > 0 ? load_rows<C>(objective.cost, row, n) : V{};
    bad_costs += (cost >= 0 ? cost : Math::splat(2)) <= 1 ? V{} : Math::splat(1);

    auto result = RowLoss<Math>::of(objective, q,
                                    {get(kShift), get(kExpSum), get(kExtra), get(kLabel),
                                     Rows::load(reject_logit + i, n), objective.mass<C>(cost)});
    auto weighted = [&](V v) { return counted > 0 ? v * weight : V{}; };
    Rows::store(table.at<C>(kExpSum, row), weighted(result.d_exp_sum), n);
    Rows::store(table.at<C>(kExtra, row), weighted(result.d_extra), n);
    Rows::store(table.at<C>(kLabel, row), weighted(result.d_label), n);
    Rows::store(table.at<C>(kTail, row), weighted(result.d_reject), n);
    if (losses) Rows::store(losses + row, weighted(result.loss), n);
    loss_sum += weighted(result.loss);
  }
  return {Math::fold_sum(loss_sum)[0], weights.totals.weight, Math::fold_sum(bad_costs)[0] == 0};
}

}  // namespace
}  // namespace reject_ops::cpu
