// The single-threaded kernels, which kernels.cpp builds once for each instruction set.
#pragma once

#include "core/problem.h"

namespace reject_ops::cpu {

constexpr int kTileRows = 512;
// Contiguous rows up to this wide are transposed, so that each lane holds a row.
constexpr int kNarrowClasses = 96;

// Rows that are evenly spaced in memory, and a range of their classes.
struct Tile {
  int64_t first, count;
  int64_t begin, end;
};

// Whether a vector spans rows, as suits (N, C, H, W), or the classes of one row.
REJECT_INLINE bool lanes_are_rows(const Layout& layout) {
  return layout.class_stride != 1 && layout.stride[0] == 1 && layout.size[0] >= 4;
}

REJECT_INLINE bool is_narrow(const Logits& logits) {
  return logits.classes + logits.tail <= kNarrowClasses && !lanes_are_rows(logits.layout);
}

struct Totals {
  double loss, weight;
  bool valid;  // every counted row's target and cost, and q, are in range
};

struct Kernels {
  // Writes the fields before kLabel, for the tile's classes. Narrow rows get all their fields.
  void (*reduce)(const Logits&, const Labels&, const Tile&, const Table&);
  // Merges tables of those fields that lie back to back, each for `width` classes.
  void (*merge)(const Logits&, const Tile&, const Table& parts, int64_t width, const Table&);
  // Completes the table: the label's logit, the tail, and zeros for ignored rows.
  void (*pick)(const Logits&, const Labels&, const Tile&, const Table&);
  // The totals that phi will give, but for the loss and the costs' range.
  Totals (*weigh)(Dtype, const Objective&, const Labels&, const Tile&);
  Totals (*phi)(Dtype, const Objective&, const Labels&, const Tile&, const Table&, void* losses);
  void (*expand)(const Logits&, const Labels&, const Tile&, const Table&, const Gradient&);
};

extern const Kernels baseline, avx2, avx512;

}  // namespace reject_ops::cpu
