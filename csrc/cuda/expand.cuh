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
  const Share& share;

  template <class Derivative>
  __device__ __forceinline__ void scalars(int64_t in_stride, int64_t out_stride,
                                          Derivative derivative) const {
    for (int first = share.lane; first < share.width; first += kScalarsInFlight * share.group) {
      Stored loaded[kScalarsInFlight] = {};
      each<kScalarsInFlight, 1>(first, share.group, share.width,
                                [&](int r, int, int k) { loaded[r] = from[k * in_stride]; });
      each<kScalarsInFlight, 1>(first, share.group, share.width, [&](int r, int, int k) {
        const C ordinary = derivative(loaded[r]);
        narrow(k == label ? at_label : ordinary, to[k * out_stride]);
      });
    }
  }

  // Packs are aligned in the gradient. A slice of the logits may be offset differently.
  template <int runs, class Derivative>
  __device__ __forceinline__ void packs(Derivative derivative) const {
    const Peel<Stored> peel(to, share);
    const bool aligned = reinterpret_cast<uintptr_t>(from + peel.head) % kPackBytes == 0;
    const int step = share.group * Packed::kSize, last = peel.rest + share.lane;
    const Stored edges[2] = {share.lane < peel.head ? from[share.lane] : Stored{},
                             last < share.width ? from[last] : Stored{}};
    for (int first = peel.head + share.lane * Packed::kSize; first < peel.rest;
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
    if (share.lane < peel.head) edge(edges[0], share.lane);
    if (last < share.width) edge(edges[1], last);
  }
};

template <class Stored, Moment moment, bool packed>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<Stored>)
    expand_rows(const Logits logits, const Labels labels, const Shape shape, const Table table,
                const Gradient gradient) {
  using C = Compute<Stored>;
  const Share share(shape, logits.classes);
  if (share.row >= logits.rows) return;
  const Row<Stored> row(logits, labels, share.row);
  const C scale = gradient.upstream.at<C>(share.row) / gradient.divisor.at<C>(0);
  auto field = [&](int64_t index) { return *table.at<C>(index, share.row); };
  const int64_t stride = gradient.layout.class_stride;
  Stored* out = static_cast<Stored*>(gradient.data) + gradient.layout.offset(share.row);
  const ScaleAndCap<Math<C>> transform(logits);
  // Only the thread that writes a column uses its slope, so the gradient may replace the logits.
  auto slope = [&](int64_t column) {
    return transform.active() ? transform(widen(row.stored(column))).slope : C(1);
  };
  for (int64_t j = share.lane; blockIdx.y == 0 && j < logits.tail; j += share.group) {
    const int64_t k = logits.classes + j;
    narrow(row.data ? field(kTail + j) * scale * slope(k) : C(0), out[k * stride]);
  }
  if (gradient.reject_logit && blockIdx.y == 0 && share.lane == 0) {
    static_cast<C*>(gradient.reject_logit)[share.row] = row.data ? field(kTail) * scale : 0;
  }
  out += share.begin * stride;

  if (!row.data) {
    if (!packed) {
      for (int k = share.lane; k < share.width; k += share.group) out[k * stride] = Stored{};
      return;
    }
    const Peel<Stored> peel(out, share);
    constexpr int kSize = Pack<Stored>::kSize;
    if (share.lane < peel.head) out[share.lane] = Stored{};
    for (int k = peel.head + share.lane * kSize; k < peel.rest; k += share.group * kSize) {
      Pack<Stored>{}.store(out + k);
    }
    if (peel.rest + share.lane < share.width) out[peel.rest + share.lane] = Stored{};
    return;
  }

  const Expansion<Math<C>, moment> formula{field(kShift), field(kExpSum) * scale,
                                           field(kExtra) * scale, logits.power.at<C>(0)};
  const Writer<Stored> write{row.at(share.begin), out, share.local(row.label),
                             formula.at_label(field(kLabel) * scale) * slope(row.label), share};
  const int64_t in_stride = logits.layout.class_stride;
  if (transform.active()) {
    auto derivative = [&](Stored stored) {
      const auto transformed = transform(widen(stored));
      return formula.at(transformed.logit) * transformed.slope;
    };
    packed ? write.template packs<2>(derivative) : write.scalars(in_stride, stride, derivative);
  } else {
    auto derivative = [&](Stored stored) { return formula.at(widen(stored)); };
    packed ? write.template packs<kPacksInFlight>(derivative)
           : write.scalars(in_stride, stride, derivative);
  }
}

}  // namespace reject_ops::cuda
