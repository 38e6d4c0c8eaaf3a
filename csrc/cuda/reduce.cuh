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
  int label;
  const Seat& seat;
  Stats stats;

  // Takes in the runs that `each` visits. `step` is a power of two.
  template <int runs, int size>
  __device__ __forceinline__ void absorb(C (&logits)[runs][size], int first, int step, int end) {
    auto all = [&](auto visit) {
      each<runs, size>(first, step, end, [&](int r, int j, int k) { visit(logits[r][j], k); });
    };
    Stats batch = stats.batch();
    all([&](C logit, int k) {
      if (moment == Moment::kArgmax) {
        if (logit > batch.shift || (logit == batch.shift && C(k) < stats.extra)) stats.extra = C(k);
      }
      batch.shift = Math<C>::max(batch.shift, logit);
    });
    stats.raise_shift(batch.shift);
    // One thread in a row holds the label. It swaps in a logit that adds nothing, so that the
    // others need not compare. Moment::kSum counts the label, and has no such logit.
    const unsigned past = label - first;
    if (moment != Moment::kSum && past < unsigned(runs * step) && (past & (step - 1)) < size) {
      const C nothing = moment == Moment::kSquares ? 0 : -INFINITY;
      all([&](C& logit, int k) { logit = k == label ? nothing : logit; });
    }
    all([&](C logit, int k) { batch.add(logit, moment == Moment::kSum && k == label); });
    stats.add_sums(batch);
  }

  template <class LogitOf>
  __device__ __forceinline__ void scalars(int64_t stride, LogitOf logit_of) {
    for (int first = seat.lane; first < seat.width; first += kScalarsInFlight * seat.group) {
      Stored loaded[kScalarsInFlight] = {};
      each<kScalarsInFlight, 1>(first, seat.group, seat.width,
                                [&](int r, int, int k) { loaded[r] = from[k * stride]; });
      C logits[kScalarsInFlight][1];
      each<kScalarsInFlight, 1>(0, 0, 1,
                                [&](int r, int, int) { logits[r][0] = logit_of(loaded[r]); });
      absorb(logits, first, seat.group, seat.width);
    }
  }

  template <int runs, class LogitOf>
  __device__ __forceinline__ void packs(LogitOf logit_of) {
    constexpr int kSize = Pack<Stored>::kSize;
    const Peel<Stored> peel(from, seat);
    const int step = seat.group * kSize, last = peel.rest + seat.lane;
    // Loaded first and used last, so that no thread waits for them alone.
    const Stored edges[2] = {seat.lane < peel.head ? from[seat.lane] : Stored{},
                             last < seat.width ? from[last] : Stored{}};
    for (int first = peel.head + seat.lane * kSize; first < peel.rest; first += runs * step) {
      Pack<Stored> loaded[runs] = {};
      each<runs, 1>(first, step, peel.rest,
                    [&](int r, int, int k) { loaded[r] = Pack<Stored>::load(from + k); });
      C logits[runs][kSize];
      each<runs, kSize>(0, 0, 1,
                        [&](int r, int j, int) { logits[r][j] = logit_of(loaded[r].at(j)); });
      absorb(logits, first, step, peel.rest);
    }
    C logit[1][1] = {{logit_of(edges[0])}};
    if (seat.lane < peel.head) absorb(logit, seat.lane, 1, peel.head);
    logit[0][0] = logit_of(edges[1]);
    if (last < seat.width) absorb(logit, last, 1, seat.width);
  }
};

// Leaves the statistics of the whole group in each of its threads.
template <class C, Moment moment>
__device__ __forceinline__ void join(Statistics<Math<C>, moment>& stats, int group) {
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

// A thread's row of logits.
template <class Stored>
struct Row {
  using C = Compute<Stored>;

  const Logits& logits;
  Transform transform;
  const Stored* data = nullptr;  // null past the last row, and where the row is ignored
  int64_t label = -1;            // its column

  __device__ Row(const Logits& logits, const Labels& labels, int64_t row)
      : logits(logits), transform(logits.transform) {
    if (row >= logits.rows || labels.ignored(row)) return;
    data = static_cast<const Stored*>(logits.data) + logits.layout.offset(row);
    label = labels.column(row, logits.classes);
  }

  __device__ const Stored* at(int64_t column) const {
    return data + column * logits.layout.class_stride;
  }

  __device__ Stored stored(int64_t column) const {
    return data && column >= 0 ? *at(column) : Stored{};
  }

  __device__ typename Squash<Math<C>>::Result squashed(Stored value) const {
    return Squash<Math<C>>(transform)(widen(value));
  }

  // Of the group's part of the row. Every thread of the block must call it.
  template <Moment moment, bool packed>
  __device__ __forceinline__ Statistics<Math<C>, moment> reduce(const Seat& seat) const {
    auto stats = Statistics<Math<C>, moment>::empty();
    if (data) {
      Reader<Stored, moment> read{at(seat.begin), seat.local(label), seat, stats};
      const int64_t stride = logits.layout.class_stride;
      if (transform.active()) {
        const Squash<Math<C>> squash(transform);
        auto logit_of = [&](Stored value) { return squash(widen(value)).logit; };
        packed ? read.template packs<2>(logit_of) : read.scalars(stride, logit_of);
      } else {
        auto logit_of = [](Stored value) { return widen(value); };
        packed ? read.template packs<kPacksInFlight>(logit_of) : read.scalars(stride, logit_of);
      }
      stats = read.stats;
      if (moment == Moment::kArgmax) stats.extra += C(seat.begin);
    }
    join(stats, seat.group);
    return stats;
  }
};

template <class C, Moment moment>
__device__ void save(const Statistics<Math<C>, moment>& stats, bool ignored, const Table& table,
                     int64_t part, int64_t row) {
  *table.at<C>(part * kLabel + kShift, row) = ignored ? 0 : stats.shift;
  *table.at<C>(part * kLabel + kExpSum, row) = ignored ? 0 : stats.exp_sum;
  *table.at<C>(part * kLabel + kExtra, row) = ignored ? 0 : stats.extra;
}

// Writes each part's sums to `parts`, which is `table` itself when rows are not split.
template <class Stored, Moment moment, bool packed>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<Stored>)
    reduce_rows(const Logits logits, const Labels labels, const Shape shape, const Table parts,
                const Table table) {
  using C = Compute<Stored>;
  const Seat seat(shape, logits.classes);
  const Row<Stored> row(logits, labels, seat.row);
  const auto stats = row.template reduce<moment, packed>(seat);
  if (seat.row >= logits.rows) return;
  if (seat.lane == 0) save(stats, !row.data, parts, blockIdx.y, seat.row);

  // The label's logit, then the tail.
  for (int64_t j = seat.lane - 1; blockIdx.y == 0 && j < logits.tail; j += seat.group) {
    const Stored value = row.stored(j < 0 ? row.label : logits.classes + j);
    *table.at<C>(kTail + j, seat.row) = row.squashed(value).logit;
  }
}

// `shape` has the parts' width, and the group that merges them.
template <class C, Moment moment>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<C>)
    merge_parts(const Labels labels, const int64_t classes, const Shape shape, const Table parts,
                const Table table) {
  const Seat seat(shape, classes);
  auto stats = Statistics<Math<C>, moment>::empty();
  for (int64_t part = seat.lane; seat.row < parts.rows && part * shape.width < classes;
       part += seat.group) {
    auto field = [&](int index) { return *parts.at<C>(part * kLabel + index, seat.row); };
    stats.merge({field(kShift), field(kExpSum), field(kExtra),
                 C(smaller(shape.width, classes - part * shape.width))});
  }
  join(stats, seat.group);
  if (seat.row < table.rows && seat.lane == 0) {
    save(stats, labels.ignored(seat.row), table, 0, seat.row);
  }
}

}  // namespace reject_ops::cuda
