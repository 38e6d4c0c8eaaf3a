// Reduce: one read of the logits gives each row's statistics.
#pragma once

#include "cuda/threads.cuh"

namespace reject_ops::cuda {

// One thread's share of one part of a row. Classes are counted from the start of the part.
template <class Stored, Moment moment>
struct Reader {
  using C = Compute<Stored>;
  using Stats = Statistics<Math<C>, moment>;

  const Stored* from;
  int64_t stride;
  int label, lane, group;
  Transform transform;
  Stats stats;

  // Takes in `runs` runs of `size` classes, `step` apart from `first`; those that start before
  // `end`.
  template <int runs, int size>
  __device__ __forceinline__ void absorb(C (&logits)[runs][size], int first, int step, int end) {
    if (transform.active()) {
      Squash<Math<C>> squash(transform);
      each<runs, size>(first, step, end,
                       [&](int r, int j, int) { logits[r][j] = squash(logits[r][j]).logit; });
    }
    Stats batch = stats.batch();
    each<runs, size>(first, step, end, [&](int r, int j, int k) {
      if (moment == Moment::kArgmax && logits[r][j] > batch.shift) stats.extra = C(k);
      batch.shift = Math<C>::max(batch.shift, logits[r][j]);
    });
    stats.raise_shift(batch.shift);
    each<runs, size>(first, step, end,
                     [&](int r, int j, int k) { batch.add(logits[r][j], k == label); });
    stats.add_sums(batch);
  }

  template <int runs, int size, class Visit>
  static __device__ __forceinline__ void each(int first, int step, int end, Visit visit) {
#pragma unroll
    for (int r = 0; r < runs; ++r) {
      if (first + r * step >= end) continue;
#pragma unroll
      for (int j = 0; j < size; ++j) visit(r, j, first + r * step + j);
    }
  }

  __device__ __forceinline__ void scalars(int begin, int end) {
    for (int first = begin + lane; first < end; first += kScalarsInFlight * group) {
      C logits[kScalarsInFlight][1] = {};
      each<kScalarsInFlight, 1>(first, group, end,
                                [&](int r, int, int k) { logits[r][0] = widen(from[k * stride]); });
      absorb(logits, first, group, end);
    }
  }

  __device__ __forceinline__ void packs(int begin, int end) {
    constexpr int kSize = Pack<Stored>::kSize;
    const int step = group * kSize;
    for (int first = begin + lane * kSize; first < end; first += kPacksInFlight * step) {
      Pack<Stored> loaded[kPacksInFlight] = {};
      each<kPacksInFlight, 1>(first, step, end,
                              [&](int r, int, int k) { loaded[r] = Pack<Stored>::load(from + k); });
      C logits[kPacksInFlight][kSize];
      each<kPacksInFlight, kSize>(
          0, 0, 1, [&](int r, int j, int) { logits[r][j] = widen(loaded[r].at[j]); });
      absorb(logits, first, step, end);
    }
  }
};

// Leaves the statistics of the whole group in each of its threads.
template <class C, Moment moment>
__device__ void join(Statistics<Math<C>, moment>& stats, int group) {
  C top = group_max(stats.shift, group);
  if (moment == Moment::kArgmax) {
    stats.extra = -group_max(stats.shift == top ? -stats.extra : C(-INFINITY), group);
  }
  stats.raise_shift(top);
  stats.exp_sum = group_sum(stats.exp_sum, group);
  if (moment != Moment::kArgmax && moment != Moment::kNone) {
    stats.extra = group_sum(stats.extra, group);
  }
}

template <class C, Moment moment>
__device__ void save(const Statistics<Math<C>, moment>& stats, bool ignored, const Table& table,
                     int64_t part, int64_t row) {
  table.field<C>(part * kLabel + kShift)[row] = ignored ? 0 : stats.shift;
  table.field<C>(part * kLabel + kExpSum)[row] = ignored ? 0 : stats.exp_sum;
  table.field<C>(part * kLabel + kExtra)[row] = ignored ? 0 : stats.extra;
}

// Writes each part's sums to `parts`, which is `table` itself when rows are not split.
template <class Stored, Moment moment>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    reduce_rows(const Logits logits, const Labels labels, const Shape shape, const Table parts,
                const Table table) {
  using C = Compute<Stored>;
  using Read = Reader<Stored, moment>;
  const Seat seat(shape.group);
  const bool present = seat.row < logits.rows, counted = present && !labels.ignored(seat.row);
  const int64_t begin = int64_t{blockIdx.y} * shape.width, stride = logits.layout.class_stride;
  const int64_t column = counted ? labels.column(seat.row, logits.classes) : -1;
  const Stored* row = static_cast<const Stored*>(logits.data);
  if (counted) row += logits.layout.offset(seat.row);

  auto stats = Read::Stats::empty();
  if (counted) {
    const int width = int(smaller(shape.width, logits.classes - begin));
    const int label = column >= begin && column < begin + width ? int(column - begin) : -1;
    Read read{row + begin * stride, stride, label, seat.lane, shape.group, logits.transform, stats};
    const Peel<Stored> peel(read.from, width, shape.packed);
    read.scalars(0, peel.head);
    read.packs(peel.head, peel.rest);
    read.scalars(peel.rest, width);
    stats = read.stats;
    if (moment == Moment::kArgmax) stats.extra += C(begin);
  }
  join(stats, shape.group);
  if (!present || seat.lane != 0) return;
  save(stats, !counted, parts, blockIdx.y, seat.row);

  // The label's logit, then the tail.
  for (int64_t j = -1; blockIdx.y == 0 && j < logits.tail; ++j) {
    const int64_t k = j < 0 ? column : logits.classes + j;
    table.field<C>(kTail + j)[seat.row] =
        counted && k >= 0 ? Squash<Math<C>>(logits.transform)(widen(row[k * stride])).logit : 0;
  }
}

template <class C, Moment moment>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    merge_parts(const Labels labels, const int64_t classes, const int width, const int group,
                const Table parts, const Table table) {
  const Seat seat(group);
  const bool present = seat.row < table.rows;
  auto stats = Statistics<Math<C>, moment>::empty();
  for (int64_t part = seat.lane; present && part * width < classes; part += group) {
    auto field = [&](int index) { return parts.field<C>(part * kLabel + index)[seat.row]; };
    stats.merge(
        {field(kShift), field(kExpSum), field(kExtra), C(smaller(width, classes - part * width))});
  }
  join(stats, group);
  if (present && seat.lane == 0) save(stats, labels.ignored(seat.row), table, 0, seat.row);
}

}  // namespace reject_ops::cuda
