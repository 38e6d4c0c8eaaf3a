// Reduce: one read of a tile's logits gives each row's statistics.
//
// Logits are staged a block at a time in the first-level cache, converted and with their maximum
// known. What follows is the same whether a vector holds many rows or many classes of one.
#pragma once

#include "core/statistics.h"
#include "cpu/kernels.h"
#include "cpu/memory.h"

namespace reject_ops::cpu {
namespace {

template <class Stored, Moment moment>
class Reducer {
  using C = Compute<Stored>;
  using Math = Simd<C>;
  using V = typename Math::Value;
  using Stats = Statistics<Math, moment>;
  using In = Memory<Stored>;
  static constexpr int kLanes = Math::kLanes;
  static constexpr int kBlock = 64;        // vectors staged at once
  static constexpr int kBlockAcross = 16;  // fewer when each is a stream of its own
  static constexpr int kBatch = 16;        // terms in a running sum, of vectors or of blocks
  static constexpr bool kOwnMaxima = moment >= Moment::kRunnersUp;  // each lane, to the row's end
  static_assert(kNarrowClasses % kLanes == 0);

 public:
  Reducer(const Logits& logits, const Labels& labels, const Tile& tile, const Table& table)
      : logits_(logits),
        labels_(labels),
        tile_(tile),
        table_(table),
        transform_(logits),
        power_(logits.power.at<C>(0)),
        row_stride_(logits.layout.stride[0]),
        class_stride_(logits.layout.class_stride),
        width_(tile.end - tile.begin),
        origin_(static_cast<const Stored*>(logits.data) + logits.layout.offset(tile.first) +
                tile.begin * class_stride_),
        end_(static_cast<const Stored*>(logits.data) + logits.extent) {}

  void run() {
    bool across = lanes_are_rows(logits_.layout);
    if (!across && !is_narrow(logits_)) return along_rows();
    alignas(kVectorBytes) C label[kTileRows];
    for (int64_t i = 0; i < tile_.count; ++i) label[i] = C(label_in_tile(tile_.first + i));
    across ? across_rows(label) : narrow_rows(label);
  }

  static REJECT_INLINE void save(const Stats& stats, const Table& table, int64_t row, int64_t n) {
    Memory<C>::store(table.at<C>(kShift, row), stats.shift, n);
    Memory<C>::store(table.at<C>(kExpSum, row), stats.exp_sum, n);
    Memory<C>::store(table.at<C>(kExtra, row), stats.extra, n);
  }

 private:
  // Where the staged vectors stand in their rows, lane by lane.
  struct Place {
    V label;   // which vector holds the label; out of range if none does
    V length;  // how many vectors hold logits; the rest hold padding
    V first;   // class of the first vector
    C step;    // classes from one vector to the next
  };

  REJECT_INLINE int64_t label_in_tile(int64_t row) const {
    return labels_.column(row, logits_.classes) - tile_.begin;
  }

  REJECT_INLINE V transform(V* block, int count, V top) const {
    if (!transform_.active()) return top;
    const auto logit_of = transform_;  // a copy, which the stores cannot alias
    top = Math::splat(Stats::kLowest);
    for (int i = 0; i < count; ++i) top = Math::max(top, block[i] = logit_of(block[i]).logit);
    return top;
  }

  // Takes a staged block into `stats`. `fetch(i)` overlaps the next block's trip from memory with
  // this one's arithmetic.
  template <bool fresh, bool has_label, bool padded, class Fetch>
  static REJECT_INLINE void absorb(Stats& stats, const V* block, int count, V top,
                                   const Place& place, Fetch fetch) {
    if constexpr (moment == Moment::kRunnersUp && has_label) {
      top = Math::splat(Stats::kLowest);
      for (int i = 0; i < count; ++i) top = place.label == C(i) ? top : Math::max(top, block[i]);
    }
    Stats sums = stats.batch();
    sums.shift = Math::max(stats.shift, top);
    V index{}, best = Math::splat(INFINITY);
    for (int i = 0; i < count;) {
      Stats batch = sums.batch();
      for (int end = int(smaller(i + kBatch, count)); i < end; ++i, index += 1) {
        fetch(i);
        V logit = block[i];
        if constexpr (is_argmax(moment)) {
          best = (logit == top ? index : best) < best ? index : best;
        }
        Stats before = batch;
        if constexpr (has_label) {
          batch.add(logit, index == place.label);
        } else {
          batch.add(logit, false);
        }
        if constexpr (padded && (moment == Moment::kSum || moment == Moment::kLogitSquares)) {
          if (i + 1 < count) continue;  // padding is -inf, which only exponentials pass over
          batch.extra = index < place.length ? batch.extra : before.extra;
          batch.count = index < place.length ? batch.count : before.count;
        }
      }
      sums.add_sums(batch);
    }
    if constexpr (is_argmax(moment)) {
      sums.extra = stats.extra = top > stats.shift ? place.first + best * place.step : stats.extra;
    }
    if constexpr (fresh) {
      stats = sums;
    } else {
      stats.raise_shift(sums.shift);
      stats.add_sums(sums);
    }
  }

  void along_rows() {
    for (int64_t i = 0; i < tile_.count; ++i) {
      int64_t row = tile_.first + i;
      if (labels_.ignored(row)) {
        save(Stats::empty(power_), table_, row, 1);
        continue;
      }
      const Stored* from = origin_ + i * row_stride_;
      int64_t label = label_in_tile(row);
      Stats stats = Stats::empty(power_);
      along_block<true>(stats, from, 0, label);
      for (int64_t k = kBlock * kLanes; k < width_;) {
        Stats span = stats.batch();
        if (is_argmax(moment)) span.extra = stats.extra;
        for (int blocks = 0; blocks < kBatch && k < width_; ++blocks, k += kBlock * kLanes) {
          if (!quick_block(span, from, k, label - k)) along_block<false>(span, from, k, label - k);
        }
        stats.merge(span);
      }
      if (width_ > kBlock * kLanes || kOwnMaxima) join_maxima(stats);
      stats.exp_sum = Math::fold_sum(stats.exp_sum);
      if (sums_extra(moment)) {
        stats.extra = Math::fold_sum(stats.extra);
      }
      *table_.at<C>(kShift, row) = stats.shift[0];
      *table_.at<C>(kExpSum, row) = stats.exp_sum[0];
      *table_.at<C>(kExtra, row) = stats.extra[0];
    }
  }

  static REJECT_INLINE void join_maxima(Stats& stats) {
    V top = Math::fold_max(stats.shift);
    if constexpr (is_argmax(moment)) {
      stats.extra = -Math::fold_max(stats.shift == top ? -stats.extra : Math::splat(-INFINITY));
    }
    stats.raise_shift(top);
  }

  // Most blocks of a long row need no staging: the row's maximum so far is near enough to theirs to
  // serve as the shift. False, with nothing changed, for a block where that or anything else fails.
  REJECT_INLINE bool quick_block(Stats& stats, const Stored* row, int64_t k, int64_t label) const {
    constexpr int kClasses = kBlock * kLanes;
    if (is_argmax(moment) || class_stride_ != 1 || transform_.active() || width_ - k < kClasses ||
        (label >= 0 && label < kClasses)) {
      return false;
    }
    Stats sums = stats.batch();
    V top = stats.shift;
    for (const Stored* from = row + k; from < row + k + kClasses;) {
      Stats batch = sums.batch();
#pragma GCC unroll 4
      for (int i = 0; i < kBatch; i += 2) {
        V pair[2];
        In::load_pair(from, pair);
        for (V logit : pair) {
          prefetch(from, kPrefetchBytes);
          top = Math::max(top, logit);
          batch.add(logit, false);
          from += kLanes;
        }
      }
      sums.add_sums(batch);
    }
    const C rise = Math::fold_max(top - stats.shift)[0];
    if (moment != Moment::kLogitSquares && !(rise * power_ <= 12)) return false;
    stats.add_sums(sums);
    stats.raise_shift(top);
    return true;
  }

  template <bool fresh>
  REJECT_INLINE void along_block(Stats& stats, const Stored* row, int64_t k, int64_t label) const {
    const Stored* from = row + k * class_stride_;
    int classes = int(smaller(width_ - k, kBlock * kLanes)), count = 0;
    V block[kBlock], top = Math::splat(Stats::kLowest), odd = top;
    if (class_stride_ == 1) {
      for (; (count + 2) * kLanes <= classes; count += 2) {
        top = Math::max(top, block[count] = In::load(from + count * kLanes));
        odd = Math::max(odd, block[count + 1] = In::load(from + (count + 1) * kLanes));
      }
    } else {
      Stored packed[kBlock * kLanes];
      for (int i = 0; i < classes; ++i) packed[i] = from[i * class_stride_];
      for (; (count + 1) * kLanes <= classes; ++count) {
        top = Math::max(top, block[count] = In::load(packed + count * kLanes));
      }
    }
    for (; count * kLanes < classes; ++count) {
      int left = classes - count * kLanes;
      V v = In::peek(from + count * kLanes * class_stride_, left, class_stride_, end_);
      top = Math::max(top, block[count] = Math::iota() < C(left) ? v : Math::splat(-INFINITY));
    }
    top = transform(block, count, Math::max(top, odd));
    // A row of one block shares its maximum now, which saves rescaling its lanes later.
    if (fresh && width_ == classes && !kOwnMaxima) top = Math::fold_max(top);

    Place place{(C(label) - Math::iota()) * (C(1) / kLanes),
                (C(classes) - Math::iota()) * (C(1) / kLanes), C(tile_.begin + k) + Math::iota(),
                kLanes};
    auto fetch = [from](int i) { prefetch(from + i * kLanes, kPrefetchBytes); };
    if (label >= 0 && label < classes) {
      absorb<fresh, true, true>(stats, block, count, top, place, fetch);
    } else {
      absorb<fresh, false, true>(stats, block, count, top, place, fetch);
    }
  }

  void across_rows(const C* label) {
    Stats stats[kTileRows / kLanes];
    for (int64_t i = 0; i < tile_.count; i += kLanes) stats[i / kLanes] = Stats::empty(power_);
    for (int64_t k = 0; k < width_; k += kBlockAcross) {
      int count = int(smaller(width_ - k, kBlockAcross));
      for (int64_t i = 0; i < tile_.count; i += kLanes) {
        const Stored* from = origin_ + k * class_stride_ + i;
        int64_t rows = tile_.count - i;
        V block[kBlockAcross], top = Math::splat(Stats::kLowest);
        for (int j = 0; j < count; ++j) {
          top = Math::max(top, block[j] = In::peek(from + j * class_stride_, rows, 1, end_));
        }
        Place place{Memory<C>::load(label + i, rows) - C(k), Math::splat(C(count)),
                    Math::splat(C(tile_.begin + k)), 1};
        auto fetch = [from, step = class_stride_ * int64_t(sizeof(Stored))](int j) {
          prefetch(from, (kBlockAcross + j) * step);
        };
        top = transform(block, count, top);
        absorb<false, true, false>(stats[i / kLanes], block, count, top, place, fetch);
      }
    }
    for (int64_t i = 0; i < tile_.count; i += kLanes) {
      save(stats[i / kLanes], table_, tile_.first + i, tile_.count - i);
    }
  }

  void narrow_rows(const C* label) {
    const int count = int(width_), columns = count + int(logits_.tail);
    for (int64_t i = 0; i < tile_.count; i += kLanes) {
      const int64_t row = tile_.first + i, rows = smaller(tile_.count - i, kLanes);
      V block[kNarrowClasses], top = Math::splat(Stats::kLowest), label_logit{}, index{};
      for (int k = 0; k < columns; k += kLanes) {
        stage_square(origin_ + i * row_stride_ + k * class_stride_, rows, columns - k, block + k);
      }
      transform(block, columns, top);
      Place place{Memory<C>::load(label + i, rows), Math::splat(C(count)), V{}, 1};
      for (int k = 0; k < count; ++k, index += 1) {
        top = Math::max(top, block[k]);
        label_logit = index == place.label ? block[k] : label_logit;
      }
      Stats stats = Stats::empty(power_);
      absorb<true, true, false>(stats, block, count, top, place, [](int) {});
      save(stats, table_, row, rows);
      Memory<C>::store(table_.at<C>(kLabel, row), label_logit, rows);
      for (int k = count; k < columns; ++k) {
        Memory<C>::store(table_.at<C>(kTail + k - count, row), block[k], rows);
      }
    }
  }

  // Puts up to kLanes classes of up to kLanes rows into `out`, a class to a vector.
  REJECT_INLINE void stage_square(const Stored* from, int64_t rows, int classes, V* out) const {
    if (class_stride_ != 1 || rows < kLanes || end_ - from < (kLanes - 1) * row_stride_ + kLanes) {
      for (int j = 0; j < kLanes; ++j) {
        out[j] = j < rows ? In::peek(from + j * row_stride_, classes, class_stride_, end_) : V{};
      }
      return Math::transpose(out);
    }
    V square[kLanes];
#pragma GCC unroll 16
    for (int j = 0; j < kLanes; ++j) {
      prefetch(from + j * row_stride_, 4 * kLanes * row_stride_ * int64_t(sizeof(Stored)));
      square[j] = In::load(from + j * row_stride_);
    }
    Math::transpose(square);
#pragma GCC unroll 16
    for (int j = 0; j < kLanes; ++j) out[j] = square[j];
  }

  const Logits& logits_;
  const Labels labels_;
  const Tile tile_;
  const Table table_;
  const ScaleAndCap<Math> transform_;
  const C power_;
  const int64_t row_stride_, class_stride_, width_;
  const Stored *const origin_, *const end_;
};

// Merges parts [begin, end) pairwise, so that rounding grows with the log of their number.
template <class C, Moment moment>
Statistics<Simd<C>, moment> merge_parts(const Table& parts, int64_t width, const Logits& logits,
                                        int64_t row, int64_t rows, int64_t begin, int64_t end) {
  if (end - begin == 1) {
    auto field = [&](int f) { return Memory<C>::load(parts.at<C>(begin * kLabel + f, row), rows); };
    return {field(kShift), field(kExpSum), field(kExtra),
            Simd<C>::splat(C(smaller(width, logits.classes - begin * width))),
            logits.power.at<C>(0)};
  }
  int64_t middle = (begin + end) / 2;
  auto stats = merge_parts<C, moment>(parts, width, logits, row, rows, begin, middle);
  stats.merge(merge_parts<C, moment>(parts, width, logits, row, rows, middle, end));
  return stats;
}

// Copies the label's logit and the tail into the table.
template <class Stored>
void pick_columns(const Logits& logits, const Labels labels, const Tile tile, const Table table) {
  using C = Compute<Stored>;
  using V = typename Simd<C>::Value;
  constexpr int kLanes = Simd<C>::kLanes;
  const Stored* origin = static_cast<const Stored*>(logits.data) + logits.layout.offset(tile.first);
  const int64_t row_stride = logits.layout.stride[0], class_stride = logits.layout.class_stride;
  const int64_t classes = logits.classes;

  const ScaleAndCap<Simd<C>> transform(logits);
  Stored picked[kTileRows];
  auto save = [&](int64_t field) {
    for (int64_t i = 0; i < tile.count; i += kLanes) {
      V v = Memory<Stored>::load(picked + i, tile.count - i);
      if (transform.active()) v = transform(v).logit;
      Memory<C>::store(table.at<C>(field, tile.first + i), v, tile.count - i);
    }
  };
  for (int64_t i = 0; i < tile.count; ++i) {
    int64_t column = labels.column(tile.first + i, classes);
    picked[i] = column < 0 ? Stored{} : origin[i * row_stride + column * class_stride];
  }
  save(kLabel);
  for (int64_t j = 0; j < logits.tail; ++j) {
    const Stored* column = origin + (classes + j) * class_stride;
    for (int64_t i = 0; i < tile.count; ++i) picked[i] = column[i * row_stride];
    save(kTail + j);
  }
}

template <class C>
void clear_ignored(const Logits& logits, const Labels labels, const Tile tile, const Table table) {
  int64_t ignored = 0;
  for (int64_t i = 0; i < tile.count; ++i) ignored += labels.ignored(tile.first + i);
  for (int64_t field = 0; ignored && field < kTail + logits.tail; ++field) {
    C* values = table.at<C>(field, tile.first);
    for (int64_t i = 0; i < tile.count; ++i) {
      values[i] = labels.target[tile.first + i] == labels.ignore_index ? 0 : values[i];
    }
  }
}

}  // namespace
}  // namespace reject_ops::cpu
