// Reduce and expand for probability targets. Each reads the logits and the target once.
#pragma once

#include "cuda/runs.cuh"
#include "cuda/soft_loss.cuh"

namespace reject_ops::cuda {

template <class C>
constexpr int kResidentSoftBlocks = sizeof(C) == 8 ? 2 : 3;

// Reads one thread's runs of a part as logits and shares.
template <class C>
struct Stage {
  static constexpr int kSize = Run<C>::kSize;

  const Strip<C> of_logits, of_target;
  const ScaleAndCap<Math<C>> transform;
  const C* class_weight;
  const C keep, floor;
  C logits[kSize], slopes[kSize], shares[kSize];
  C low = 0, high = 0;  // of the probabilities so far

  __device__ Stage(const Logits& logits, const Probabilities& target, const Objective& objective,
                   const Share& share)
      : of_logits(operand(logits), share.row, share.begin),
        of_target(target.values, share.row, share.begin),
        transform(logits),
        class_weight(objective.class_weight
                         ? static_cast<const C*>(objective.class_weight) + share.begin
                         : nullptr),
        keep(C(target.keep)),
        floor(C(target.floor)) {}

  __device__ __forceinline__ void read(const Run<C>& run) {
    const auto stored = of_logits.load(run), given = of_target.load(run);
    of_logits.widened(stored, logits), of_target.widened(given, shares);
#pragma unroll
    for (int j = 0; j < kSize; ++j) {
      low = ::fmin(low, shares[j]), high = ::fmax(high, shares[j]);
      shares[j] = shares[j] * keep + floor, slopes[j] = 1;
    }
    if (class_weight) run.each([&](int j, int k) { shares[j] *= class_weight[k]; });
    if (!transform.active()) return;
#pragma unroll
    for (int j = 0; j < kSize; ++j) {
      const auto transformed = transform(logits[j]);
      logits[j] = transformed.logit, slopes[j] = transformed.slope;
    }
  }
};

// Saves the statistics of the whole group. Every thread of the block must call it.
template <class C, Moment moment>
__device__ __forceinline__ void join_and_save(SoftStatistics<Math<C>, moment>& stats,
                                              const Curve<Math<C>>& curve, const Share& share,
                                              const TableRow<C>& row) {
  stats.raise_shift(group_max(stats.sums.shift, share.group), curve);
  stats.each_sum(stats, [&](C& sum, C) { sum = group_sum(sum, share.group); });
  if (share.row < row.table.rows && share.lane == 0) stats.save(row);
}

// Writes each part's sums to `parts`, which is `table` itself when rows are not split.
template <class C, Moment moment>
__global__ void __launch_bounds__(kThreads, kResidentSoftBlocks<C>)
    reduce_probabilities(const Logits logits, const Probabilities target, const Objective objective,
                         const Shape shape, const bool packed, const Table parts,
                         const Table table) {
  const Share share(shape, logits.classes);
  const Curve<Math<C>> curve(objective);
  auto stats = SoftStatistics<Math<C>, moment>::empty(curve.power);
  if (share.row < logits.rows) {
    Stage<C> stage(logits, target, objective, share);
    stage.of_logits.each_run(share, packed, [&](const Run<C>& run) {
      stage.read(run);
      C top = stats.sums.shift;
      run.each([&](int j, int) { top = Math<C>::max(top, stage.logits[j]); });
      stats.raise_shift(top, curve);
      auto batch = stats.batch();
      run.each(
          [&](int j, int) { batch.add(stage.logits[j], stage.shares[j], curve, curve.bends()); });
      stats.add_sums(batch);
    });
    assert(stage.low >= C(-kSlack) && stage.high <= C(1 + kSlack) &&
           "reject_ops: a floating-point target must hold probabilities, in [0, 1]. For a "
           "teacher's logits or log-probabilities, pass their softmax");
    if (logits.tail && blockIdx.y == 0 && share.lane == 0) {
      *table.at<C>(kTail, share.row) = stage.transform(stage.of_logits.get(logits.classes)).logit;
    }
  }
  join_and_save(stats, curve, share, {parts, share.row, int64_t{blockIdx.y} * kProbabilityFields});
}

// `shape` has the parts' width, and the group that merges them.
template <class C, Moment moment>
__global__ void __launch_bounds__(kThreads, kResidentSoftBlocks<C>)
    merge_soft_parts(const int64_t classes, const Objective objective, const Shape shape,
                     const Table parts, const Table table) {
  using Stats = SoftStatistics<Math<C>, moment>;
  const Share share(shape, classes);
  const Curve<Math<C>> curve(objective);
  Stats stats = Stats::empty(curve.power);
#pragma unroll 1
  for (int64_t part = share.lane; share.row < parts.rows && part * shape.width < classes;
       part += share.group) {
    const TableRow<C> row{parts, share.row, part * kProbabilityFields};
    stats.merge(Stats::load(row, smaller(shape.width, classes - part * shape.width), curve.power),
                curve);
  }
  join_and_save(stats, curve, share, {table, share.row});
}

// A thread reads all that it writes first, so the gradient may replace the logits.
template <class C, Moment moment>
__global__ void __launch_bounds__(kThreads, kResidentSoftBlocks<C>)
    expand_probabilities(const Logits logits, const Probabilities target, const Objective objective,
                         const Shape shape, const bool packed, const Table table,
                         const Gradient gradient) {
  constexpr int kSize = Run<C>::kSize;
  const Share share(shape, logits.classes);
  if (share.row >= logits.rows) return;
  const Curve<Math<C>> curve(objective);
  const TableRow<C> row{table, share.row};
  const C scale = gradient.upstream.at<C>(share.row) / gradient.divisor.at<C>(0);
  const Strip<C> out(operand(gradient, logits), share.row, share.begin);
  Stage<C> stage(logits, target, objective, share);

  if (blockIdx.y == 0 && share.lane == 0) {
    const C d_reject = row.get(kTail) * scale;
    if (gradient.reject_logit) static_cast<C*>(gradient.reject_logit)[share.row] = d_reject;
    if (logits.tail) {
      out.set(logits.classes,
              d_reject * stage.transform(stage.of_logits.get(logits.classes)).slope);
    }
  }
  const SoftExpansion<Math<C>, moment> formula(row, scale, curve);
  out.each_run(share, packed, [&](const Run<C>& run) {
    stage.read(run);
    C values[kSize];
#pragma unroll
    for (int j = 0; j < kSize; ++j) {
      values[j] =
          formula.at(stage.logits[j], stage.shares[j], curve, curve.bends()) * stage.slopes[j];
    }
    out.store(run, values);
  });
}

// The target's own gradient, which must be made while the logits are still there.
template <class C>
__global__ void __launch_bounds__(kThreads, kResidentSoftBlocks<C>)
    expand_to_probabilities(const Logits logits, const Probabilities target,
                            const Objective objective, const Shape shape, const bool packed,
                            const Table table, const Gradient gradient) {
  const Share share(shape, logits.classes);
  if (share.row >= logits.rows) return;
  const Curve<Math<C>> curve(objective);
  const C scale = gradient.upstream.at<C>(share.row) / gradient.divisor.at<C>(0);
  const Strip<C> out(target.gradient, share.row, share.begin);
  Stage<C> stage(logits, target, objective, share);
  const ShareExpansion<Math<C>> formula(TableRow<C>{table, share.row}, scale * stage.keep);
  out.each_run(share, packed, [&](const Run<C>& run) {
    stage.read(run);
    C values[Run<C>::kSize] = {};
    run.each([&](int j, int k) {
      values[j] = formula.at(stage.logits[j], stage.shares[j], curve);
      if (stage.class_weight) values[j] *= stage.class_weight[k];
    });
    out.store(run, values);
  });
}

}  // namespace reject_ops::cuda
