// A few labels a row. Reduce and expand take the pivot as the label; these see to the others.
#pragma once

#include "cpu/blocks.h"
#include "cpu/soft_loss.h"

namespace reject_ops::cpu {
namespace {

// Fills the columns and each slot's share. A label that repeats gets its first slot.
template <class C>
bool merge_labels(const SoftProblem& problem, const Tile tile, const Table table) {
  const FewLabels few = problem.few;
  const C* class_weight = static_cast<const C*>(problem.objective.class_weight);
  const uint64_t classes = problem.logits.classes;

  // A bit for each logit, or for several in a large tile. It spares most labels a search.
  constexpr uint64_t kWords = 1024;
  uint64_t seen[kWords] = {};
  bool valid = true;
  for (int64_t slot = 0; slot < few.slots; ++slot) {
    int64_t* columns = &few.column(slot, tile.first);
    C* shares = table.at<C>(share_field(slot), tile.first);
    for (int64_t i = 0, start = tile.first * few.slots; i < tile.count; ++i, start += few.slots) {
      const int64_t *labels = few.labels + start, label = labels[slot];
      columns[i] = -1, shares[i] = 0;
      if (label == few.ignore_index) continue;
      const C weight = static_cast<const C*>(few.weights)[start + slot];
      if (uint64_t(label) >= classes || weight < C(-kSlack) || weight > C(1 + kSlack)) {
        valid = false;
        continue;
      }
      const C share = class_weight ? weight * class_weight[label] : weight;
      const uint64_t index = i * classes + label, bit = uint64_t{1} << index % 64;
      uint64_t& word = seen[index / 64 % kWords];
      int64_t first = word & bit ? 0 : slot;
      word |= bit;
      while (first < slot && labels[first] != label) ++first;
      if (first == slot) {
        columns[i] = label, shares[i] = share;
      } else {
        *table.at<C>(share_field(first), tile.first + i) += share;
      }
    }
  }
  return valid;
}

// One slot of each row of a tile.
template <class C>
struct Slot {
  int64_t* __restrict columns;
  C* __restrict logits;
  C* __restrict shares;
};

// Swaps the two in each row where the other has the better label.
template <class C>
REJECT_INLINE void promote(int64_t rows, const Slot<C> pivot, const Slot<C> other) {
  for (int64_t i = 0; i < rows; ++i) {
    const bool better =
        (other.columns[i] >= 0) & ((pivot.columns[i] < 0) | (other.logits[i] > pivot.logits[i]));
    auto swap = [better](auto& a, auto& b) {
      const auto first = a, second = b;
      a = better ? second : first, b = better ? first : second;
    };
    swap(pivot.columns[i], other.columns[i]), swap(pivot.logits[i], other.logits[i]);
    swap(pivot.shares[i], other.shares[i]);
  }
}

// Fills each slot's logit, and moves the pivot to the first slot.
template <class C>
void pick_labels(const SoftProblem& problem, const Tile tile, const Table table) {
  const FewLabels few = problem.few;
  const Blocks<C> of_logits(operand(problem.logits), tile);
  auto at = [&](int64_t slot) {
    return Slot<C>{&few.column(slot, tile.first), table.at<C>(logit_field(slot), tile.first),
                   table.at<C>(share_field(slot), tile.first)};
  };
  for (int64_t slot = 0; slot < few.slots; ++slot) {
    of_logits.gather(at(slot).columns, tile.count, at(slot).logits);
    if (slot > 0) promote(tile.count, at(0), at(slot));
  }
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
