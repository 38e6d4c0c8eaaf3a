// Expand: one read of the logits and one write of their gradient.
#pragma once

#include "cuda/threads.cuh"

namespace reject_ops::cuda {

// One thread's share of one part of a row. Classes are counted from the start of the part.
template <class Stored>
struct Writer {
  using Packed = Pack<Stored>;

  const Stored* from;
  Stored* to;
  int64_t in_stride, out_stride;
  int lane, group;

  template <class Derivative>
  __device__ __forceinline__ void scalars(int begin, int end, Derivative derivative) const {
    for (int first = begin + lane; first < end; first += kScalarsInFlight * group) {
      Stored loaded[kScalarsInFlight] = {};
#pragma unroll
      for (int r = 0; r < kScalarsInFlight; ++r) {
        if (int k = first + r * group; k < end) loaded[r] = from[k * in_stride];
      }
#pragma unroll
      for (int r = 0; r < kScalarsInFlight; ++r) {
        if (int k = first + r * group; k < end)
          narrow(derivative(loaded[r], k), to[k * out_stride]);
      }
    }
  }

  // Packs are aligned in the gradient. A slice of the logits may be offset differently.
  template <class Derivative>
  __device__ __forceinline__ void packs(int begin, int end, Derivative derivative) const {
    const bool aligned = reinterpret_cast<uintptr_t>(from + begin) % kPackBytes == 0;
    const int step = group * Packed::kSize;
    for (int first = begin + lane * Packed::kSize; first < end; first += kPacksInFlight * step) {
      Packed loaded[kPacksInFlight] = {};
#pragma unroll
      for (int r = 0; r < kPacksInFlight; ++r) {
        if (int k = first + r * step; k < end && aligned) loaded[r] = Packed::load(from + k);
      }
#pragma unroll
      for (int r = 0; r < kPacksInFlight; ++r) {
        const int k = first + r * step;
        if (k >= end) continue;
        if (!aligned) {
#pragma unroll
          for (int j = 0; j < Packed::kSize; ++j) loaded[r].at[j] = from[k + j];
        }
        Packed result;
#pragma unroll
        for (int j = 0; j < Packed::kSize; ++j)
          narrow(derivative(loaded[r].at[j], k + j), result.at[j]);
        result.store(to + k);
      }
    }
  }

  template <class Derivative>
  __device__ __forceinline__ void all(int width, bool packed, Derivative derivative) const {
    const Peel<Stored> peel(to, width, packed);
    scalars(0, peel.head, derivative);
    packs(peel.head, peel.rest, derivative);
    scalars(peel.rest, width, derivative);
  }
};

template <class Stored, Moment moment>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    expand_rows(const Logits logits, const Labels labels, const Shape shape, const Table table,
                const Gradient gradient) {
  using C = Compute<Stored>;
  const Seat seat(shape.group);
  if (seat.row >= logits.rows) return;
  const int64_t begin = int64_t{blockIdx.y} * shape.width;
  const int64_t in_stride = logits.layout.class_stride, out_stride = gradient.layout.class_stride;
  const Stored* in = static_cast<const Stored*>(logits.data) + logits.layout.offset(seat.row);
  Stored* out = static_cast<Stored*>(gradient.data) + gradient.layout.offset(seat.row);
  const Writer<Stored> write{in + begin * in_stride,
                             out + begin * out_stride,
                             in_stride,
                             out_stride,
                             seat.lane,
                             shape.group};
  const int width = int(smaller(shape.width, logits.classes - begin));
  const bool counted = !labels.ignored(seat.row);

  const C scale = gradient.upstream.at<C>(seat.row) / gradient.divisor.at<C>(0);
  auto field = [&](int64_t index) { return table.field<C>(index)[seat.row]; };
  const Expansion<Math<C>, moment> formula{field(kShift), field(kExpSum) * scale,
                                           field(kExtra) * scale};
  const C at_label = formula.at_label(field(kLabel) * scale);
  const int64_t column = labels.column(seat.row, logits.classes) - begin;
  const int label = column >= 0 && column < width ? int(column) : -1;
  const Squash<Math<C>> squash(logits.transform);

  if (!counted) {
    write.all(width, shape.packed, [](Stored, int) { return C(0); });
  } else if (logits.transform.active()) {
    write.all(width, shape.packed, [&](Stored stored, int k) {
      const auto squashed = squash(widen(stored));
      return (k == label ? at_label : formula.at(squashed.logit)) * squashed.slope;
    });
  } else {
    write.all(width, shape.packed, [&](Stored stored, int k) {
      const C ordinary = formula.at(widen(stored));
      return k == label ? at_label : ordinary;
    });
  }

  for (int64_t j = seat.lane; blockIdx.y == 0 && j < logits.tail; j += shape.group) {
    const int64_t k = logits.classes + j;
    const C slope = squash(widen(in[k * in_stride])).slope;
    narrow(counted ? field(kTail + j) * scale * slope : C(0), out[k * out_stride]);
  }
}

}  // namespace reject_ops::cuda
