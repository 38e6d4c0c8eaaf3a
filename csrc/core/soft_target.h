// A soft target, as the kernels take it: probabilities, or a few labels a row with their weights.
#pragma once

#include "core/problem.h"

namespace reject_ops {

// Rows with a number for each class. Its compute type is the logits', and its sizes are theirs.
struct Operand {
  void* data;
  Dtype dtype;
  Layout layout;
  int64_t extent;  // elements from `data` to just past the last one
};

REJECT_INLINE Operand operand(const Logits& logits) {
  return {const_cast<void*>(logits.data), logits.dtype, logits.layout, logits.extent};
}

REJECT_INLINE Operand operand(const Gradient& gradient, const Logits& logits) {
  return {gradient.data, logits.dtype, gradient.layout, 0};
}

constexpr double kSlack = 0.01;  // by which a probability or a weight may leave [0, 1]

// A class's share is (keep * probability + floor) * its class weight.
struct Probabilities {
  Operand values;
  Operand gradient;  // expand writes it, if it has data
  double keep, floor;
};

// A label's share is its weight * its class weight.
struct FewLabels {
  const int64_t* labels;  // (row, slot), as are the weights
  const void* weights;
  int64_t rows, slots, ignore_index;
  // (slot, row), which forward fills: each label once, the pivot first, and -1 in the other slots.
  int64_t* columns;

  REJECT_INLINE int64_t& column(int64_t slot, int64_t row) const {
    return columns[slot * rows + row];
  }

  // Reduce and expand see the pivot as the row's label.
  REJECT_INLINE Labels pivots() const { return {columns, -1, 0}; }
};

// One kind of target is given, and the other is all zeros.
struct SoftProblem {
  Logits logits;
  Objective objective;
  Probabilities probabilities;
  FewLabels few;

  REJECT_INLINE bool has_few_labels() const { return few.slots > 0; }

  // Under Anchor::kChow it is the probabilities that are smoothed, before their class weights.
  REJECT_INLINE void smooth_the_target() {
    if (objective.anchor != Anchor::kChow || logits.moment != Moment::kSum) return;
    probabilities.keep = 1 - objective.smoothing;
    probabilities.floor = objective.smoothing / double(logits.classes);
    objective.smoothing = 0, logits.moment = Moment::kNone;
  }
};

// The table's further fields; soft.h defines the terms. For probabilities, reduce fills these,
enum MixtureField { kPivotShare = kTail + 1, kStray, kSpread, kProbabilityFields };
// and Phi replaces them by these. A logit less than kPeakGap below the shift is the pivot.
enum SoftDerivativeField { kPivotLoss = kPivotShare, kPeakGap, kSpreadSlope };

// For few labels: each slot's stored logit, which Phi replaces by its derivative, and its share.
REJECT_INLINE int64_t logit_field(int64_t slot) { return kTail + 1 + 2 * slot; }
REJECT_INLINE int64_t share_field(int64_t slot) { return kTail + 2 + 2 * slot; }

}  // namespace reject_ops
