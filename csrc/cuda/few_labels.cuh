// A few labels a row. Reduce and expand take the pivot as the label; these two see to the others.
#pragma once

#include "cuda/runs.cuh"
#include "cuda/soft_loss.cuh"

namespace reject_ops::cuda {

// Fills the columns, and each slot's logit and share. A label that repeats gets one slot.
// A group of threads shares the slots of a row.
template <class C>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<C>)
    pick_labels(const Logits logits, const FewLabels few, const Objective objective,
                const Shape shape, const Table table) {
  const Share share(shape, few.slots);
  const int slots = share.row < few.rows ? share.width : 0;
  const int64_t row = slots ? share.row : 0;
  const int64_t* labels = few.labels + row * few.slots;
  const C* weights = static_cast<const C*>(few.weights) + row * few.slots;
  const Strip<C> of_logits(operand(logits), row, 0);

  // The pivot is the first slot with the largest logit, which is never a repeat.
  C top = C(-INFINITY);
  int pivot = share.width;
  for (int slot = share.lane; slot < slots; slot += share.group) {
    if (labels[slot] == few.ignore_index) continue;
    assert_class(labels[slot], objective);
    assert(!(weights[slot] < C(-kSlack) || weights[slot] > C(1 + kSlack)) &&
           "reject_ops: the labels' weights must hold probabilities, in [0, 1]");
    const C logit = Math<C>::max(C(-INFINITY), of_logits.get(labels[slot]));
    if (logit > top || pivot == share.width) top = logit, pivot = slot;
  }
  if (top != group_max(top, share.group)) pivot = share.width;
  pivot = over_group(pivot, share.group, [](int a, int b) { return a < b ? a : b; });
  if (pivot == share.width) pivot = 0;

  const TableRow<C> fields{table, row};
  const C* class_weight = static_cast<const C*>(objective.class_weight);
  for (int slot = share.lane; slot < slots; slot += share.group) {
    const int64_t label = labels[slot];
    bool kept = label != few.ignore_index;
    C sum = 0;
    for (int other = 0; kept && other < slots; ++other) {
      if (labels[other] == label) kept = other >= slot, sum += weights[other];
    }
    const int place = slot == pivot ? 0 : slot == 0 ? pivot : slot;
    few.column(place, row) = kept ? label : -1;
    fields.set(logit_field(place), kept ? of_logits.get(label) : 0);
    fields.set(share_field(place), !kept ? 0 : class_weight ? sum * class_weight[label] : sum);
  }
}

// Writes the gradient at the labels beside the pivot.
template <class C>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<C>)
    put_labels(const Logits logits, const FewLabels few, const Shape shape, const Table table,
               const Gradient gradient) {
  const Share share(shape, few.slots);
  if (share.row >= few.rows) return;
  const C scale = gradient.upstream.at<C>(share.row) / gradient.divisor.at<C>(0);
  const Strip<C> out(operand(gradient, logits), share.row, 0);
  for (int slot = 1 + share.lane; slot < share.width; slot += share.group) {
    const int64_t column = few.column(slot, share.row);
    if (column < 0 || column >= logits.classes) continue;
    out.set(column, *table.at<C>(logit_field(slot), share.row) * scale);
  }
}

}  // namespace reject_ops::cuda
