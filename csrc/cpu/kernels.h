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

// Each row is contiguous.
struct Matrix {
  void* data;
  Dtype dtype;
  int64_t rows, columns, stride;
};

constexpr int kFewRows = 8;          // the most hidden states that `multiply` takes
constexpr int kProductClasses = 96;  // that one call of it covers

// Chances are whole numbers of ticks. These three mirror reject_ops/_core/sampling.py.
constexpr uint32_t kCertain = 1 << 24;

// A class has rate * exp(u - shift) ticks, within [fewest, kCertain].
struct Chances {
  const void *shift, *rate;  // one a row, in the compute type
  int64_t fewest;
  int64_t* position;  // one a row: its draw, plus the ticks of the classes so far
};

// Some entries of each row, in `slots` slots. The first `drawn` are in the order of their columns,
// and the next is the label's. An empty slot has a column past the last.
struct Picks {
  int32_t* columns;
  void* values;
  int64_t rows, slots, drawn;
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
  // Adds to a row's picks those among these contiguous logits, as they are stored.
  void (*sample)(const Logits&, const Labels&, const Chances&, const Picks&, int64_t first_column,
                 int64_t row);
  // Adds `count` of the matrix's rows, each times its weight, to `sums` in the compute type.
  void (*add_rows)(const Matrix&, const int32_t* rows, const void* weights, int64_t count,
                   void* sums);
  void (*store_row)(const void* sums, const Matrix&, int64_t row);
  // out = hidden @ weight.T + bias, for classes from `first`. `hidden` has the compute type.
  void (*multiply)(const Matrix& hidden, const Matrix& weight, const void* bias, int64_t first,
                   const Matrix& out);
};

extern const Kernels baseline, avx2, avx512;

}  // namespace reject_ops::cpu
