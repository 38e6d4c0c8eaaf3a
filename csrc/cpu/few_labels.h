// A few labels a row. Reduce and expand take the pivot as the label; these two see to the others.
#pragma once

#include "cpu/soft_loss.h"

namespace reject_ops::cpu {
namespace {

// Fills the columns, and each slot's logit and share. A label that repeats gets one slot.
template <class Stored>
bool pick_labels(const SoftProblem& problem, const Tile tile, const Table table) {
  using C = Compute<Stored>;
  constexpr int kLanes = Simd<C>::kLanes;
  const Logits& logits = problem.logits;
  const FewLabels few = problem.few;
  const C* class_weight = static_cast<const C*>(problem.objective.class_weight);
  const uint64_t classes = logits.classes;

  // Only a label that shares a mark with an earlier one of its row can be a repeat.
  constexpr int kMarks = 2048;
  uint16_t marked_by[kMarks] = {};
  bool valid = true;
  for (int64_t i = 0; i < tile.count; ++i) {
    const int64_t row = tile.first + i;
    for (int64_t slot = 0; slot < few.slots; ++slot) {
      const int64_t label = few.labels[row * few.slots + slot];
      few.column(slot, row) = -1, *table.at<C>(share_field(slot), row) = 0;
      if (label == few.ignore_index) continue;
      const C weight = static_cast<const C*>(few.weights)[row * few.slots + slot];
      if (uint64_t(label) >= classes || weight < C(-kSlack) || weight > C(1 + kSlack)) {
        valid = false;
        continue;
      }
      int64_t own = marked_by[label % kMarks] == i + 1 ? 0 : slot;
      while (own < slot && few.column(own, row) != label) ++own;
      marked_by[label % kMarks] = uint16_t(i + 1);
      few.column(own, row) = label;
      *table.at<C>(share_field(own), row) += class_weight ? weight * class_weight[label] : weight;
    }
  }

  const Stored* origin = static_cast<const Stored*>(logits.data) + logits.layout.offset(tile.first);
  const int64_t row_stride = logits.layout.stride[0], class_stride = logits.layout.class_stride;
  int64_t* pivots = &few.column(0, tile.first);
  C *pivot_logits = table.at<C>(logit_field(0), tile.first),
    *pivot_shares = table.at<C>(share_field(0), tile.first);
  for (int64_t slot = 0; slot < few.slots; ++slot) {
    int64_t* columns = &few.column(slot, tile.first);
    C *picked = table.at<C>(logit_field(slot), tile.first),
      *shares = table.at<C>(share_field(slot), tile.first);
    Stored stored[kTileRows];
    for (int64_t i = 0; i < tile.count; ++i) {
      stored[i] = columns[i] < 0 ? Stored{} : origin[i * row_stride + columns[i] * class_stride];
    }
    for (int64_t i = 0; i < tile.count; i += kLanes) {
      Memory<C>::store(picked + i, Memory<Stored>::load(stored + i, tile.count - i),
                       tile.count - i);
    }
    for (int64_t i = 0; slot > 0 && i < tile.count; ++i) {
      const bool better = (columns[i] >= 0) & ((pivots[i] < 0) | (picked[i] > pivot_logits[i]));
      auto swap = [better](auto& a, auto& b) {
        const auto first = a, second = b;
        a = better ? second : first, b = better ? first : second;
      };
      swap(pivots[i], columns[i]), swap(pivot_logits[i], picked[i]),
          swap(pivot_shares[i], shares[i]);
    }
  }
  return valid;
}

// Writes the gradient at the labels beside the pivot that are among the tile's classes.
template <class Stored>
void put_labels(const FewLabels few, const Tile tile, const Table table, const Gradient& gradient) {
  using C = Compute<Stored>;
  Stored* out = static_cast<Stored*>(gradient.data) + gradient.layout.offset(tile.first);
  const int64_t row_stride = gradient.layout.stride[0], class_stride = gradient.layout.class_stride;
  const C divisor = gradient.divisor.at<C>(0);
  for (int64_t slot = 1; slot < few.slots; ++slot) {
    Stored values[kTileRows];
    for (int64_t i = 0; i < tile.count; i += Simd<C>::kLanes) {
      const TableRows<C> rows{table, tile.first + i, tile.count - i};
      const auto scale = load_rows<C>(gradient.upstream, rows.row, rows.count) / divisor;
      Memory<Stored>::store(values + i, rows.get(logit_field(slot)) * scale);
    }
    for (int64_t i = 0; i < tile.count; ++i) {
      const int64_t k = few.column(slot, tile.first + i);
      if (k >= tile.begin && k < tile.end) out[i * row_stride + k * class_stride] = values[i];
    }
  }
}

}  // namespace
}  // namespace reject_ops::cpu
