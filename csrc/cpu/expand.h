// Expand: one read of a tile's logits and one write of their gradient.
//
// Every column first gets the formula for an ordinary class. The label and the tail are then
// overwritten with values computed whole, so that they are rounded once.
#pragma once

#include "core/statistics.h"
#include "cpu/kernels.h"
#include "cpu/loss.h"
#include "cpu/memory.h"

namespace reject_ops::cpu {
namespace {

template <class Stored, Moment moment>
class Expander {
  using C = Compute<Stored>;
  using Math = Simd<C>;
  using V = typename Math::Value;
  using Integers = decltype(V{} < V{});
  using Formula = Expansion<Math, moment>;
  using Io = Memory<Stored>;
  static constexpr int kLanes = Math::kLanes;
  static constexpr int kRunColumns = kLanes + kLanes / 2;

 public:
  Expander(const Logits& logits, const Labels& labels, const Tile& tile, const Table& table,
           const Gradient& gradient)
      : logits_(logits),
        labels_(labels),
        tile_(tile),
        table_(table),
        transform_(logits),
        power_(logits.power.at<C>(0)),
        out_layout_(gradient.layout),
        in_(static_cast<const Stored*>(logits.data) + logits.layout.offset(tile.first)),
        in_end_(static_cast<const Stored*>(logits.data) + logits.extent),
        out_(static_cast<Stored*>(gradient.data) + gradient.layout.offset(tile.first)) {
    for (int64_t i = 0; i < tile.count; ++i)
      counted_[i] = C(int32_t(!labels.ignored(tile.first + i)));
    C divisor = gradient.divisor.at<C>(0);
    for (int64_t i = 0; i < tile.count; i += kLanes) {
      V scale = load_rows<C>(gradient.upstream, tile.first + i, tile.count - i) / divisor;
      Memory<C>::store(scale_ + i, scale);
      Memory<C>::store(shift_ + i, field(kShift, i));
      Memory<C>::store(d_exp_sum_ + i, field(kExpSum, i) * scale);
      Memory<C>::store(d_extra_ + i, field(kExtra, i) * scale);
      if (gradient.reject_logit && tile.begin == 0) {
        Memory<C>::store(static_cast<C*>(gradient.reject_logit) + tile.first + i,
                         if_counted(i, field(kTail, i) * scale), tile.count - i);
      }
    }
  }

  void run() {
    if (is_one_run()) return one_run();
    const uint64_t width = tile_.end - tile_.begin;
    auto label = [labels = labels_, tile = tile_, width](int64_t i) {
      int64_t column = labels.column(tile.first + i, tile.end);
      return uint64_t(column - tile.begin) < width ? column : -1;
    };
    Stored values[kTileRows];
    work_out(kLabel, label, values);  // first, since `fill` may overwrite the label's logit
    if (transform_.active()) {
      fill([transform = transform_](const Formula& formula, V stored) {
        auto [logit, slope] = transform(stored);
        return formula.at(logit) * slope;
      });
    } else {
      fill([](const Formula& formula, V logit) { return formula.at(logit); });
    }
    put(values, label);
    for (int64_t j = 0; tile_.end == logits_.classes && j < logits_.tail; ++j) {
      auto tail = [column = logits_.classes + j](int64_t) { return column; };
      work_out(kTail + j, tail, values);
      put(values, tail);
    }
  }

 private:
  REJECT_INLINE V field(int64_t index, int64_t i) const {
    return Memory<C>::load(table_.at<C>(index, tile_.first + i), tile_.count - i);
  }

  REJECT_INLINE Formula formulas(int64_t i) const {
    return {Memory<C>::load(shift_ + i), Memory<C>::load(d_exp_sum_ + i),
            Memory<C>::load(d_extra_ + i), power_};
  }

  REJECT_INLINE Formula formula(int64_t i) const {
    return {Math::splat(shift_[i]), Math::splat(d_exp_sum_[i]), Math::splat(d_extra_[i]), power_};
  }

  REJECT_INLINE V if_counted(int64_t i, V v) const {
    return Memory<C>::load(counted_ + i, tile_.count - i) > 0 ? v : V{};
  }

  // Short rows that lie back to back would leave most of a vector each empty.
  bool is_one_run() const {
    const Layout& in = logits_.layout;
    const int64_t columns = logits_.classes + logits_.tail;
    return columns <= kRunColumns && logits_.tail <= 1 && !transform_.active() &&
           in.class_stride == 1 && out_layout_.class_stride == 1 && in.stride[0] == columns &&
           out_layout_.stride[0] == columns;
  }

  // kLanes rows make `columns` whole vectors, in which each lane fetches its own row's numbers.
  void one_run() {
    const int columns = int(logits_.classes + logits_.tail);
    const C tail_column = C(logits_.classes);
    typename Math::Bits row_of[kRunColumns];
    V column_of[kRunColumns];
    for (int j = 0; j < columns; ++j) {
      const V at = Math::iota() + C(j * kLanes);
      const auto row = __builtin_convertvector((at + C(0.5)) / C(columns), Integers);
      row_of[j] = typename Math::Bits(row);
      column_of[j] = at - __builtin_convertvector(row, V) * C(columns);
    }
    alignas(kVectorBytes) C labels[kTileRows];  // -2 marks an ignored row
    for (int64_t i = 0; i < tile_.count; ++i) {
      labels[i] = counted_[i] ? C(int32_t(labels_.column(tile_.first + i, logits_.classes))) : -2;
    }

    const Stored* const in = in_;
    Stored* const out = out_;
    const int64_t elements = tile_.count * columns;
    for (int64_t i = 0, at = 0; at < elements; i += kLanes) {
      const Formula rows = formulas(i);
      const V scale = Memory<C>::load(scale_ + i),
              label = Memory<C>::load(labels + i, tile_.count - i);
      const V at_label = rows.at_label(field(kLabel, i) * scale);
      const V at_tail = logits_.tail ? field(kTail, i) * scale : V{};
      for (int j = 0; j < columns && at < elements; ++j, at += kLanes) {
        prefetch(out + at, kPrefetchBytes / 2);
        auto own = [from = row_of[j]](V v) { return Math::permute(v, from); };
        const Formula formula{own(rows.shift), own(rows.d_exp_sum), own(rows.d_extra), power_};
        V gradient = formula.at(Io::load(in + at, elements - at));
        gradient = column_of[j] == own(label) ? own(at_label) : gradient;
        gradient = column_of[j] == tail_column ? own(at_tail) : gradient;
        Io::store(out + at, own(label) == -2 ? V{} : gradient, elements - at);
      }
    }
  }

  template <class Derivative>
  void fill(Derivative derivative) {
    const Layout& in = logits_.layout;
    if (lanes_are_rows(in)) return across_rows(derivative);
    const int64_t width = tile_.end - tile_.begin;
    const int64_t in_rows = in.stride[0], out_rows = out_layout_.stride[0];
    const int64_t in_step = in.class_stride, out_step = out_layout_.class_stride;
    const Stored* from = in_ + tile_.begin * in_step;
    Stored* to = out_ + tile_.begin * out_step;
    const bool contiguous = in_step == 1 && out_step == 1;
    // A store may run on into later rows that lie back to back, since they are written after it.
    const bool runs_on =
        out_rows == logits_.classes + logits_.tail && width == logits_.classes && in_ != out_;

    for (int64_t i = 0; i < tile_.count; ++i) {
      const Stored* row = from + i * in_rows;
      Stored* out = to + i * out_rows;
      const Formula f = formula(i);
      if (!counted_[i]) {
        for (int64_t k = 0; k < width; k += kLanes) {
          Io::store(out + k * out_step, V{}, width - k, out_step);
        }
      } else if (contiguous && width >= kLanes) {
        contiguous_row(row, out, width, [&](V v) { return derivative(f, v); });
      } else if (contiguous) {
        Io::store(out, derivative(f, Io::peek(row, width, 1, in_end_)),
                  runs_on ? (tile_.count - i) * out_rows : width);
      } else {
        strided_row(row, in_step, out, out_step, width, [&](V v) { return derivative(f, v); });
      }
    }
  }

  // The first and last vectors overlap the others, which lets a long row's stores be aligned.
  // They are read before anything is written, since `to` may be `from`.
  template <class Map>
  static REJECT_INLINE void contiguous_row(const Stored* from, Stored* to, int64_t width, Map map) {
    const V first = Io::load(from), last = Io::load(from + width - kLanes);
    const bool aligns = width > 8 * kLanes;
    int64_t k = aligns ? kLanes - reinterpret_cast<uintptr_t>(to) / sizeof(Stored) % kLanes : 0;
    for (; k + 4 * kLanes <= width; k += 4 * kLanes) {
      V group[4];  // all loads before any store, so that the four chains can interleave
      for (int j = 0; j < 4; j += 2) Io::load_pair(from + k + j * kLanes, group + j);
      for (int j = 0; j < 4; ++j) {
        if (starts_line<Stored>(j * kLanes)) prefetch(from + k + j * kLanes, kPrefetchBytes);
        group[j] = map(group[j]);
      }
      for (int j = 0; j < 4; j += 2) Io::store_pair(to + k + j * kLanes, group + j);
    }
    for (; k + kLanes < width; k += kLanes) Io::store(to + k, map(Io::load(from + k)));
    if (aligns) Io::store(to, map(first));
    Io::store(to + width - kLanes, map(last));
  }

  // Packs a block before it reads any back, since a vector load stalls on fresh scalar stores.
  template <class Map>
  static void strided_row(const Stored* from, int64_t in_step, Stored* to, int64_t out_step,
                          int64_t width, Map map) {
    constexpr int kBlock = 256;
    Stored packed[kBlock];
    for (int64_t k = 0; k < width; k += kBlock) {
      int64_t count = smaller(width - k, kBlock);
      for (int64_t j = 0; j < count; ++j) packed[j] = from[(k + j) * in_step];
      for (int64_t j = 0; j < count; j += kLanes) {
        Io::store(to + (k + j) * out_step, map(Io::load(packed + j, count - j)), count - j,
                  out_step);
      }
    }
  }

  template <class Derivative>
  void across_rows(Derivative derivative) {
    const int64_t in_step = logits_.layout.class_stride, out_rows = out_layout_.stride[0];
    const int64_t count = tile_.count;
    for (int64_t k = tile_.begin; k < tile_.end; ++k) {
      const Stored* from = in_ + k * in_step;
      Stored* to = out_ + k * out_layout_.class_stride;
      for (int64_t i = 0; i < count; i += kLanes) {
        prefetch(from + i, 4 * in_step * sizeof(Stored));
        V gradient = derivative(formulas(i), Io::peek(from + i, count - i, 1, in_end_));
        Io::store(to + i * out_rows, if_counted(i, gradient), count - i, out_rows);
      }
    }
  }

  // The gradient at `column(i)` of each row i, from one field of the table.
  template <class Column>
  REJECT_INLINE void work_out(int64_t index, Column column, Stored* values) const {
    const Layout& in = logits_.layout;
    const int64_t count = tile_.count;
    bool transformed = transform_.active();
    for (int64_t i = 0; transformed && i < count; ++i) {
      values[i] = column(i) < 0 ? Stored{} : in_[i * in.stride[0] + column(i) * in.class_stride];
    }
    for (int64_t i = 0; i < count; i += kLanes) {
      V gradient = field(index, i) * Memory<C>::load(scale_ + i);
      if (index == kLabel) gradient = formulas(i).at_label(gradient);
      if (transformed) {
        gradient *= transform_(Io::load(values + i, count - i)).slope;
      }
      Io::store(values + i, if_counted(i, gradient));
    }
  }

  // Skips a row whose column is negative.
  template <class Column>
  REJECT_INLINE void put(const Stored* values, Column column) {
    Stored* const out = out_;
    const int64_t count = tile_.count;
    const int64_t row_stride = out_layout_.stride[0], class_stride = out_layout_.class_stride;
    for (int64_t i = 0; i < count; ++i) {
      if (int64_t k = column(i); k >= 0) out[i * row_stride + k * class_stride] = values[i];
    }
  }

  const Logits& logits_;
  const Labels labels_;
  const Tile tile_;
  const Table table_;
  const ScaleAndCap<Math> transform_;
  const C power_;
  const Layout& out_layout_;
  const Stored *const in_, *const in_end_;
  Stored* const out_;
  alignas(kVectorBytes) C counted_[kTileRows], scale_[kTileRows];
  alignas(kVectorBytes) C shift_[kTileRows], d_exp_sum_[kTileRows], d_extra_[kTileRows];
};

}  // namespace
}  // namespace reject_ops::cpu
