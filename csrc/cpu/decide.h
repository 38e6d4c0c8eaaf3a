// From a tile of the table to decisions. from_table in reject_ops/_core/decision.py is its check.
#pragma once

#include <cmath>
#include <limits>

#include "cpu/backend.h"

namespace reject_ops::cpu {

template <class C>
Totals decide_tile(const Table table, int64_t tail, const Tile tile, const PerRow reject, Rule rule,
                   const Decisions out) {
  bool valid = true;
  for (int64_t row = tile.first; row < tile.first + tile.count; ++row) {
    const C sum = *table.at<C>(kExpSum, row), shift = *table.at<C>(kShift, row);
    // The shift passes over NaN, which the sum shows, and stops short of -inf.
    const C best = sum != sum ? sum : shift > std::numeric_limits<C>::lowest() ? shift : -INFINITY;
    C entry = tail ? *table.at<C>(kTail, row) : reject.at<C>(row);
    for (int64_t j = 1; j < tail; ++j) {
      if (C other = *table.at<C>(kTail + j, row); other > entry || other != other) entry = other;
    }
    const C margin = rule == Rule::kLogits     ? entry - best
                     : rule == Rule::kAnchored ? entry + (sum > 0 ? std::log(sum) : NAN)
                                               : std::log(entry / best);
    valid &= rule != Rule::kChow || !(best < 0 || sum > 1.001);
    static_cast<C*>(out.margin)[row] = margin;
    out.rejected[row] = !(margin < 0);
    out.label[row] = int64_t(*table.at<C>(kExtra, row));
  }
  return {0, 0, valid};
}

}  // namespace reject_ops::cpu
