// Reduce, Phi and expand in one kernel, so that the logits come from memory once.
//
// The gradient is made for the upstream gradient that backward is expected to bring. expand_rows
// returns at once if that is what comes, and otherwise writes the gradient again, to the same bits
// as this kernel would have.
#pragma once

#include "cuda/expand.cuh"
#include "cuda/loss.cuh"

namespace reject_ops::cuda {

// For sum_losses before one_read_rows, which needs the rows checked and the mean's divisor. It
// also fixes the expected upstream gradient, which a backward on another stream may change.
template <class C>
struct Prepare {
  C* made_for;

  __device__ C operator()(const Phis<C>&, int64_t row) const {
    if (row == 0 && made_for) *made_for = C(expected_upstream);
    return 0;
  }
};

// For sum_losses after it.
template <class C>
struct Collect {
  const C* losses;

  __device__ C operator()(const Phis<C>&, int64_t row) const { return losses[row]; }
};

// The parts of a split row are one cluster, whose blocks run together.
template <class Stored, Moment moment, bool packed>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<Stored> - (moment == Moment::kSum))
    one_read_rows(const Logits logits, const Phis<Compute<Stored>> phis, const Shape shape,
                  const Table parts, const Table table, Compute<Stored>* losses,
                  const Gradient gradient) {
  using C = Compute<Stored>;
  const Seat seat(shape, logits.classes);
  Row<Stored> row(logits, phis.labels, seat.row);
  row.transform = {1, 0};  // only a linear layer has one; this frees its registers
  const bool present = seat.row < logits.rows;
  const Stored label = row.stored(row.label), tail = row.stored(logits.tail ? logits.classes : -1);
  const C upstream = gradient.data ? gradient.upstream.at<C>(0) : C(NAN),
          divisor = gradient.divisor.at<C>(0);

  auto stats = row.template reduce<moment, packed>(seat);
  if (gridDim.y > 1) {
    if (present && seat.lane == 0) save(stats, !row.data, parts, blockIdx.y, seat.row);
    sync_cluster();
    stats = merged<C, moment>(parts, seat.row, logits.classes, shape.width, kLargestCluster);
  }
  if (!present) return;

  const auto result = phis.of(seat.row, stats.shift, stats.exp_sum, stats.extra,
                              row.squashed(label).logit, row.squashed(tail).logit);
  if (blockIdx.y == 0 && seat.lane == 0) {
    *table.at<C>(kShift, seat.row) = row.data ? stats.shift : 0;
    save(result, table, seat.row);
    losses[seat.row] = result.loss;
  }
  if (upstream != upstream) return;
  write_gradient<moment, packed>(row, seat, gradient, upstream / divisor, [&](int64_t index) {
    return index == kShift    ? stats.shift
           : index == kExpSum ? result.d_exp_sum
           : index == kExtra  ? result.d_extra
           : index == kLabel  ? result.d_label
                              : result.d_reject;
  });
}

}  // namespace reject_ops::cuda
