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
  const Share& share;
  Stats stats;

  // Takes in the runs that `each` visits. `step` is a power of two.
  template <int runs, int size>
  __device__ __forceinline__ void absorb(C (&logits)[runs][size], int first, int step, int end) {
    auto all = [&](auto visit) {
      each<runs, size>(first, step, end, [&](int r, int j, int k) { visit(logits[r][j], k); });
    };
    // One thread in a row holds the label. It swaps in a logit that adds nothing, so that the
    // others need not compare. Moment::kSum counts the label, and has no such logit.
    auto drop_label = [&] {
      const unsigned past = label - first;
      if (past >= unsigned(runs * step) || (past & (step - 1)) >= size) return;
      const C nothing = moment == Moment::kLogitSquares ? 0 : -INFINITY;
      all([&](C& logit, int k) { logit = k == label ? nothing : logit; });
    };
    if (moment == Moment::kRunnersUp) drop_label();
    Stats batch = stats.batch();
    all([&](C logit, int k) {
      if (is_argmax(moment)) {
        if (logit > batch.shift || (logit == batch.shift && C(k) < stats.extra)) stats.extra = C(k);
      }
      batch.shift = Math<C>::max(batch.shift, logit);
    });
    stats.raise_shift(batch.shift);
    if (moment != Moment::kSum && moment != Moment::kRunnersUp) drop_label();
    all([&](C logit, int k) { batch.add(logit, moment == Moment::kSum && k == label); });
    stats.add_sums(batch);
  }

  template <class LogitOf>
  __device__ __forceinline__ void scalars(int64_t stride, LogitOf logit_of) {
    for (int first = share.lane; first < share.width; first += kScalarsInFlight * share.group) {
      Stored loaded[kScalarsInFlight] = {};
      each<kScalarsInFlight, 1>(first, share.group, share.width,
                                [&](int r, int, int k) { loaded[r] = from[k * stride]; });
      C logits[kScalarsInFlight][1];
      each<kScalarsInFlight, 1>(0, 0, 1,
                                [&](int r, int, int) { logits[r][0] = logit_of(loaded[r]); });
      absorb(logits, first, share.group, share.width);
    }
  }

  template <int runs, class LogitOf>
  __device__ __forceinline__ void packs(LogitOf logit_of) {
    constexpr int kSize = Pack<Stored>::kSize;
    const Peel<Stored> peel(from, share);
    const int step = share.group * kSize, last = peel.rest + share.lane;
    // Loaded first and used last, so that no thread waits for them alone.
    const Stored edges[2] = {share.lane < peel.head ? from[share.lane] : Stored{},
                             last < share.width ? from[last] : Stored{}};
    for (int first = peel.head + share.lane * kSize; first < peel.rest; first += runs * step) {
      Pack<Stored> loaded[runs] = {};
      each<runs, 1>(first, step, peel.rest,
                    [&](int r, int, int k) { loaded[r] = Pack<Stored>::load(from + k); });
      C logits[runs][kSize];
      each<runs, kSize>(0, 0, 1,
                        [&](int r, int j, int) { logits[r][j] = logit_of(loaded[r].at(j)); });
      absorb(logits, first, step, peel.rest);
    }
    C logit[1][1] = {{logit_of(edges[0])}};
    if (share.lane < peel.head) absorb(logit, share.lane, 1, peel.head);
    logit[0][0] = logit_of(edges[1]);
    if (last < share.width) absorb(logit, last, 1, share.width);
  }
};

// Leaves the statistics of the whole group in each of its threads.
template <class C, Moment moment>
__device__ __forceinline__ void join(Statistics<Math<C>, moment>& stats, int group) {
  C top = group_max(stats.shift, group);
  if (is_argmax(moment)) {
    stats.extra = -group_max(stats.shift == top ? -stats.extra : C(-INFINITY), group);
  }
  stats.raise_shift(top);
  stats.exp_sum = group_sum(stats.exp_sum, group);
  if (sums_extra(moment)) {
    stats.extra = group_sum(stats.extra, group);
  }
}

// A thread's row of logits.
template <class Stored>
struct Row {
  using C = Compute<Stored>;

  const Logits& logits;
  const Stored* data = nullptr;  // null past the last row, and where the row is ignored
  int64_t label = -1;            // its column

  __device__ Row(const Logits& logits, const Labels& labels, int64_t row) : logits(logits) {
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

  __device__ typename ScaleAndCap<Math<C>>::Result transformed(Stored value) const {
    return ScaleAndCap<Math<C>>(logits)(widen(value));
  }

  // Of the group's part of the row. Every thread of the block must call it.
  template <Moment moment, bool packed>
  __device__ __forceinline__ Statistics<Math<C>, moment> reduce(const Share& share) const {
    auto stats = Statistics<Math<C>, moment>::empty(logits.power.at<C>(0));
    if (data) {
      Reader<Stored, moment> read{at(share.begin), share.local(label), share, stats};
      const int64_t stride = logits.layout.class_stride;
      if (const ScaleAndCap<Math<C>> transform(logits); transform.active()) {
        auto logit_of = [&](Stored value) { return transform(widen(value)).logit; };
        packed ? read.template packs<2>(logit_of) : read.scalars(stride, logit_of);
      } else {
        auto logit_of = [](Stored value) { return widen(value); };
        packed ? read.template packs<kPacksInFlight>(logit_of) : read.scalars(stride, logit_of);
      }
      stats = read.stats;
      if (is_argmax(moment)) stats.extra += C(share.begin);
    }
    join(stats, share.group);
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
  const Share share(shape, logits.classes);
  const Row<Stored> row(logits, labels, share.row);
  const auto stats = row.template reduce<moment, packed>(share);
  if (share.row >= logits.rows) return;
  if (share.lane == 0) save(stats, !row.data, parts, blockIdx.y, share.row);

  // The label's logit, then the tail.
  for (int64_t j = share.lane - 1; blockIdx.y == 0 && j < logits.tail; j += share.group) {
    const Stored value = row.stored(j < 0 ? row.label : logits.classes + j);
    *table.at<C>(kTail + j, share.row) = row.transformed(value).logit;
  }
}

// `shape` has the parts' width, and the group that merges them.
template <class C, Moment moment>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<C>)
    merge_parts(const Logits logits, const Labels labels, const Shape shape, const Table parts,
                const Table table) {
  const int64_t classes = logits.classes;
  const Share share(shape, classes);
  auto stats = Statistics<Math<C>, moment>::empty(logits.power.at<C>(0));
  for (int64_t part = share.lane; share.row < parts.rows && part * shape.width < classes;
       part += share.group) {
    auto field = [&](int index) { return *parts.at<C>(part * kLabel + index, share.row); };
    stats.merge({field(kShift), field(kExpSum), field(kExtra),
                 C(smaller(shape.width, classes - part * shape.width)), stats.power});
  }
  join(stats, share.group);
  if (share.row < table.rows && share.lane == 0) {
    save(stats, labels.ignored(share.row), table, 0, share.row);
  }
}

}  // namespace reject_ops::cuda
