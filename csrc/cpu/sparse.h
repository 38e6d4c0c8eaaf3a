// Finds the picks that lie in a range of columns, by row and by column.
#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "cpu/kernels.h"

namespace reject_ops::cpu {

// Calls `visit(slot, count)` for each run of a row's slots whose columns lie in [begin, end).
// Slots count from the first of all rows. No other column gets through, whatever the slots hold.
template <class Visit>
void for_runs(const Picks& picks, int64_t row, int64_t begin, int64_t end, Visit visit) {
  const int32_t *first = picks.columns + row * picks.slots, *drawn = first + picks.drawn;
  auto is_outside = [=](int32_t column) { return column < begin || column >= end; };
  const int32_t* run = std::lower_bound(first, drawn, begin);
  visit(run - picks.columns, std::find_if(run, drawn, is_outside) - run);
  for (run = drawn; run < first + picks.slots; ++run) {
    if (!is_outside(*run)) visit(run - picks.columns, 1);
  }
}

// The picks of columns [begin, end), sorted by column and then by row.
template <class C>
struct ByColumn {
  std::vector<int64_t> starts;  // of each column's entries, then their number
  std::vector<int32_t> rows;
  std::vector<C> values;

  ByColumn(const Picks& picks, int64_t begin, int64_t end) : starts(end - begin + 2) {
    struct Run {
      int64_t row, slot, count;
    };
    std::vector<Run> runs;
    for (int64_t row = 0; row < picks.rows; ++row) {
      for_runs(picks, row, begin, end, [&](int64_t slot, int64_t count) {
        if (count) runs.push_back({row, slot, count});
        for (int64_t i = slot; i < slot + count; ++i) ++starts[picks.columns[i] - begin + 2];
      });
    }
    // Each start lies one place late, and filling its column moves it on to be the next one's.
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    rows.resize(starts.back()), values.resize(starts.back());
    for (const Run& run : runs) {
      for (int64_t i = run.slot; i < run.slot + run.count; ++i) {
        const int64_t entry = starts[picks.columns[i] - begin + 1]++;
        rows[entry] = int32_t(run.row), values[entry] = static_cast<const C*>(picks.values)[i];
      }
    }
  }
};

}  // namespace reject_ops::cpu
