// Expand: one read of the logits and one write of their gradient.
#pragma once

#include "cuda/reduce.cuh"

namespace reject_ops::cuda {

// One thread's share of one part of a row. Classes are counted from the start of the part.
template <class Stored>
struct Writer {
  using Packed = Pack<Stored>;
  using C = Compute<Stored>;

  const Stored* from;
  Stored* to;
  int label;
  C at_label;
  const Seat& seat;

  template <class Derivative>
  __device__ __forceinline__ void scalars(int64_t in_stride, int64_t out_stride,
                                          Derivative derivative) const {
    for (int first = seat.lane; first < seat.width; first += kScalarsInFlight * seat.group) {
      Stored loaded[kScalarsInFlight] = {};
      each<kScalarsInFlight, 1>(first, seat.group, seat.width,
                                [&](int r, int, int k) { loaded[r] = from[k * in_stride]; });
      each<kScalarsInFlight, 1>(first, seat.group, seat.width, [&](int r, int, int k) {
        const C ordinary = derivative(loaded[r]);
        narrow(k == label ? at_label : ordinary, to[k * out_stride]);
      });
    }
  }

  // Packs are aligned in the gradient. A slice of the logits may be offset differently.
  template <int runs, class Derivative>
  __device__ __forceinline__ void packs(Derivative derivative) const {
    const Peel<Stored> peel(to, seat);
    const bool aligned = reinterpret_cast<uintptr_t>(from + peel.head) % kPackBytes == 0;
    const int step = seat.group * Packed::kSize, last = peel.rest + seat.lane;
    const Stored edges[2] = {seat.lane < peel.head ? from[seat.lane] : Stored{},
                             last < seat.width ? from[last] : Stored{}};
    for (int first = peel.head + seat.lane * Packed::kSize; first < peel.rest;
         first += runs * step) {
      Packed loaded[runs] = {};
      if (aligned) {
        each<runs, 1>(first, step, peel.rest,
                      [&](int r, int, int k) { loaded[r] = Packed::load(from + k); });
      } else {
        each<runs, 1>(first, step, peel.rest,
                      [&](int r, int, int k) { loaded[r] = Packed::gather(from + k); });
      }
      each<runs, 1>(first, step, peel.rest, [&](int r, int, int k) {
        loaded[r].map(derivative).store(to + k);
        if (unsigned(label - k) < Packed::kSize) narrow(at_label, to[label]);
      });
    }
    auto edge = [&](Stored stored, int k) {
      narrow(k == label ? at_label : derivative(stored), to[k]);
    };
    if (seat.lane < peel.head) edge(edges[0], seat.lane);
    if (last < seat.width) edge(edges[1], last);
  }
};

template <class Stored, Moment moment, bool packed>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<Stored>)
    expand_rows(const Logits logits, const Labels labels, const Shape shape, const Table table,
                const Gradient gradient) {
  using C = Compute<Stored>;
  const Seat seat(shape, logits.classes);
  if (seat.row >= logits.rows) return;
  const Row<Stored> row(logits, labels, seat.row);
  const C scale = gradient.upstream.at<C>(seat.row) / gradient.divisor.at<C>(0);
  auto field = [&](int64_t index) { return *table.at<C>(index, seat.row); };
  const int64_t stride = gradient.layout.class_stride;
  Stored* out = static_cast<Stored*>(gradient.data) + gradient.layout.offset(seat.row);
  auto slope = [&](int64_t column) {
    return row.transform.active() ? row.squashed(row.stored(column)).slope : C(1);
  };
  for (int64_t j = seat.lane; blockIdx.y == 0 && j < logits.tail; j += seat.group) {
    const int64_t k = logits.classes + j;
    narrow(row.data ? field(kTail + j) * scale * slope(k) : C(0), out[k * stride]);
  }
  if (gradient.reject_logit && blockIdx.y == 0 && seat.lane == 0) {
    static_cast<C*>(gradient.reject_logit)[seat.row] = row.data ? field(kTail) * scale : 0;
  }
  out += seat.begin * stride;

  if (!row.data) {
    if (!packed) {
      for (int k = seat.lane; k < seat.width; k += seat.group) out[k * stride] = Stored{};
      return;
    }
    const Peel<Stored> peel(out, seat);
    constexpr int kSize = Pack<Stored>::kSize;
    if (seat.lane < peel.head) out[seat.lane] = Stored{};
    for (int k = peel.head + seat.lane * kSize; k < peel.rest; k += seat.group * kSize) {
      Pack<Stored>{}.store(out + k);
    }
    if (peel.rest + seat.lane < seat.width) out[peel.rest + seat.lane] = Stored{};
    return;
  }

  const Expansion<Math<C>, moment> formula{field(kShift), field(kExpSum) * scale,
                                           field(kExtra) * scale};
  const Writer<Stored> write{row.at(seat.begin), out, seat.local(row.label),
                             formula.at_label(field(kLabel) * scale) * slope(row.label), seat};
  const int64_t in_stride = logits.layout.class_stride;
  if (row.transform.active()) {
    const Squash<Math<C>> squash(row.transform);
    auto derivative = [&](Stored stored) {
      const auto squashed = squash(widen(stored));
      return formula.at(squashed.logit) * squashed.slope;
    };
    packed ? write.template packs<2>(derivative) : write.scalars(in_stride, stride, derivative);
  } else {
    auto derivative = [&](Stored stored) { return formula.at(widen(stored)); };
    packed ? write.template packs<kPacksInFlight>(derivative)
           : write.scalars(in_stride, stride, derivative);
  }
}

}  // namespace reject_ops::cuda
