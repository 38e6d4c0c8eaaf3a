// Reduce and expand for probability targets. Each reads the logits and the target once.
#pragma once

#include "cpu/blocks.h"
#include "cpu/soft_loss.h"

namespace reject_ops::cpu {
namespace {

// Reads the blocks of a tile as logits and shares.
template <class C>
class Stage {
  using Math = Simd<C>;
  using V = typename Math::Value;
  using Io = Memory<C>;
  static constexpr int kLanes = Math::kLanes;

 public:
  Stage(const SoftProblem& problem, const Tile& tile)
      : across(lanes_are_rows(problem.logits.layout) || is_narrow(problem.logits)),
        transform(problem.logits),
        of_logits(operand(problem.logits), tile),
        of_target(problem.probabilities.values, tile),
        of_weights_({const_cast<void*>(problem.objective.class_weight),
                     sizeof(C) == 4 ? Dtype::kFloat32 : Dtype::kFloat64,
                     {1, {1}, {0}, 1},  // the same for every row
                     problem.logits.classes},
                    tile),
        tile_(tile),
        target_(problem.probabilities) {}

  // Each row's blocks come in the order of their classes.
  template <class Visit>
  REJECT_INLINE void each_block(Visit visit) const {
    const int64_t classes = tile_.end - tile_.begin;
    // Equal widths, so that no block is left with a class or two.
    const int64_t width =
        across ? ceil_div(classes, ceil_div(classes, kClassesAcross)) : kBlockVectors * kLanes;
    const int64_t height = across ? kBlockVectors / kClassesAcross * kLanes : 1;
    Block block{0, 0, tile_.begin, 0, across};
    while (block.row < tile_.count && block.first < tile_.end) {
      block.classes = int(smaller(width, tile_.end - block.first));
      block.rows = smaller(height, tile_.count - block.row);
      visit(block);
      if (across && (block.row += height) >= tile_.count) block.row = 0, block.first += width;
      if (!across && (block.first += width) >= tile_.end) block.first = tile_.begin, ++block.row;
    }
  }

  __attribute__((noinline)) void read_logits(const Block& block) {
    logits = of_logits.read(block, logits_.data, -INFINITY);
    if (!transform.active()) return;
    const auto logit_of = transform;  // a copy, which the stores cannot alias
    const C* stored = logits;
    for (int i = 0, end = elements<C>(block); i < end; i += kLanes) {
      const auto [logit, slope] = logit_of(Io::load(stored + i));
      Io::store(logits_.data + i, logit), Io::store(slopes.data + i, slope);
    }
    logits = logits_.data;
  }

  REJECT_INLINE void read(const Block& block) {
    read_logits(block);
    shares = probabilities = of_target.read(block, probabilities_.data);
    if (of_weights_ || target_.floor != 0) weigh_classes(block);
  }

  // Raises `top` to the group's largest logits, and notes the range of its probabilities.
  __attribute__((noinline)) V scan(int begin, int end, V top) {
    V odd = top, low = low_, high = high_;
    for (int i = begin, last = end - kLanes; i <= last; i += 2 * kLanes) {
      const int j = i < last ? i + kLanes : i;
      top = Math::max(top, Io::load(logits + i)), odd = Math::max(odd, Io::load(logits + j));
      const V a = Io::load(probabilities + i), b = Io::load(probabilities + j);
      low = a < low ? a : low, low = b < low ? b : low;
      high = Math::max(Math::max(high, a), b);
    }
    low_ = low, high_ = high;
    return Math::max(top, odd);
  }

  bool in_range() const {
    return Math::fold_max(-low_)[0] <= C(kSlack) && Math::fold_max(high_)[0] <= C(1 + kSlack);
  }

  const bool across;
  const ScaleAndCap<Math> transform;
  const Blocks<C> of_logits, of_target;
  const C *logits = nullptr, *probabilities = nullptr, *shares = nullptr, *weights = nullptr;
  Buffer<C> slopes;  // where the transform is active

 private:
  __attribute__((noinline)) void weigh_classes(const Block& block) {
    const C keep = C(target_.keep), floor = C(target_.floor);
    if (of_weights_) weights = of_weights_.read(block, weights_.data);
    const C *from = probabilities, *by = weights;
    const int end = elements<C>(block);
    for (int i = 0; i < end; i += kLanes) {
      const V share = Io::load(from + i) * keep + floor;
      Io::store(shares_.data + i, by ? share * Io::load(by + i) : share);
    }
    for (int i = block.classes; !across && i < end; ++i) shares_.data[i] = 0;
    shares = shares_.data;
  }

  const Blocks<C> of_weights_;
  const Tile tile_;
  const Probabilities& target_;
  V low_{}, high_{};
  Buffer<C> logits_, probabilities_, weights_, shares_;
};

// Calls body(whether the curve bends), as a type where that changes the formula.
template <Moment moment, class Math, class Body>
REJECT_INLINE void with_bend(const Curve<Math>& curve, Body body) {
  if constexpr (moment == Moment::kNone) {
    curve.bends() ? body(std::true_type{}) : body(std::false_type{});
  } else {
    body(curve.bends());
  }
}

template <class C, Moment moment>
bool reduce_probabilities(const SoftProblem& problem, const Tile tile, const Table table) {
  using Math = Simd<C>;
  using V = typename Math::Value;
  using Stats = SoftStatistics<Math, moment>;
  constexpr int kLanes = Math::kLanes;

  const Curve<Math> curve(problem.objective);
  Stage<C> stage(problem, tile);
  Stats all[kTileRows / kLanes];
  auto absorb = [&](const Block& block, const Group& group) {
    Stats& stats = all[block.across ? group.row / kLanes : 0];
    const bool fresh = block.first == tile.begin;
    if (fresh) stats = Stats::empty(curve.power);
    V top = stage.scan(group.begin, group.end, stats.sums.shift);
    if (!block.across) top = Math::fold_max(top);
    if (fresh) {
      stats.sums.shift = top;
    } else if (block.across || top[0] > stats.sums.shift[0]) {
      stats.raise_shift(top, curve);
    }

    const C *logits = stage.logits, *shares = stage.shares;
    const auto fetch_logits = stage.of_logits.ahead(block),
               fetch_target = stage.of_target.ahead(block);
    // Padding is -inf, which only exponentials pass over.
    constexpr bool kMinds = moment == Moment::kSum || moment == Moment::kLogitSquares;
    const int whole = kMinds && !block.across ? block.classes / kLanes * kLanes : group.end;
    Stats batch = stats.batch();
    with_bend<moment>(curve, [&](auto bent) {
      for (int i = group.begin; i < whole; i += kLanes) {
        fetch_logits(i), fetch_target(i);
        batch.add(Memory<C>::load(logits + i), Memory<C>::load(shares + i), curve, bent);
      }
    });
    if (kMinds && whole < group.end) {
      const Stats before = batch;
      batch.add(Memory<C>::load(logits + whole), Memory<C>::load(shares + whole), curve, false);
      batch.each_sum(before, [&](V& sum, V old) {
        sum = Math::iota() < C(block.classes - whole) ? sum : old;
      });
    }
    stats.add_sums(batch);

    if (block.first + block.classes < tile.end) return;
    if (block.across) return stats.save(TableRows<C>{table, tile.first + group.row, group.rows});
    stats.each_sum(stats, [](V& sum, V) { sum = Math::fold_sum(sum); });
    stats.save(TableRow<C>{table, tile.first + group.row});
  };
  stage.each_block([&](const Block& block) {
    stage.read(block);
    each_group<C>(block, [&](const Group& group) { absorb(block, group); });
  });
  return stage.in_range();
}

// Merges parts [begin, end) pairwise, so that rounding grows with the log of their number.
template <class C, Moment moment>
__attribute__((noinline)) SoftStatistics<Simd<C>, moment> merge_soft_parts(
    const SoftProblem& problem, const TableRows<C>& parts, int64_t width, int64_t begin,
    int64_t end) {
  const Curve<Simd<C>> curve(problem.objective);
  if (end - begin == 1) {
    const Table& all = parts.table;
    const Table part{all.at<C>(begin * kProbabilityFields, all.first), all.rows, all.first};
    return SoftStatistics<Simd<C>, moment>::load(
        TableRows<C>{part, parts.row, parts.count},
        smaller(width, problem.logits.classes - begin * width), curve.power);
  }
  const int64_t middle = (begin + end) / 2;
  auto stats = merge_soft_parts<C, moment>(problem, parts, width, begin, middle);
  stats.merge(merge_soft_parts<C, moment>(problem, parts, width, middle, end), curve);
  return stats;
}

// Calls visit(block) for the column past the classes.
template <class C, class Visit>
REJECT_INLINE void each_tail_block(const Logits& logits, const Tile& tile, Visit visit) {
  constexpr int64_t kRows = kBlockVectors * Simd<C>::kLanes;
  for (int64_t row = 0; row < tile.count; row += kRows) {
    visit(Block{row, smaller(kRows, tile.count - row), logits.classes, 1, true});
  }
}

template <class C>
void pick_tail(const SoftProblem& problem, const Tile tile, const Table table) {
  Stage<C> stage(problem, tile);
  each_tail_block<C>(problem.logits, tile, [&](const Block& block) {
    stage.read_logits(block);
    std::memcpy(table.at<C>(kTail, tile.first + block.row), stage.logits, block.rows * sizeof(C));
  });
}

// The gradient may take the logits' place, so each block is read before it is written.
template <class C>
class ProbabilityExpander {
  using Math = Simd<C>;
  using V = typename Math::Value;
  using Io = Memory<C>;
  static constexpr int kLanes = Math::kLanes;

  // A group's fields, lane by lane.
  struct Fields {
    V values[kProbabilityFields];
    REJECT_INLINE V get(int64_t field) const { return values[field]; }
  };

 public:
  ProbabilityExpander(const SoftProblem& problem, const Tile& tile, const Table& table,
                      const Gradient& gradient)
      : problem_(problem),
        tile_(tile),
        table_(table),
        gradient_(gradient),
        curve_(problem.objective),
        out_(operand(gradient, problem.logits), tile),
        target_out_(problem.probabilities.gradient, tile),
        stage_(problem, tile) {}

  void run() {
    stage_.each_block([&](const Block& block) {
      stage_.read(block);
      C* d_logits = out_ ? out_.place(block, d_logits_.data) : nullptr;
      C* d_target = target_out_ ? target_out_.place(block, d_target_.data) : nullptr;
      each_group<C>(block, [&](const Group& group) {
        if (block.across || block.first == tile_.begin) read_fields(group);
        if (d_target) to_target(group, d_target);
        if (!d_logits) return;
        with_differentiable_moment(problem_.logits.moment, [&](auto moment) {
          to_logits<moment.value>(block, group, d_logits);
        });
      });
      if (d_target) target_out_.write(block, d_target);
      if (d_logits) finish(block, d_logits);
    });
    if (out_ && tile_.end == problem_.logits.classes) to_reject();
  }

 private:
  REJECT_INLINE V scale(const Group& group, bool across) const {
    const int64_t row = tile_.first + group.row;
    const V upstream = across ? load_rows<C>(gradient_.upstream, row, group.rows)
                              : Math::splat(gradient_.upstream.at<C>(row));
    return upstream / gradient_.divisor.at<C>(0);
  }

  REJECT_INLINE void read_fields(const Group& group) {
    const int64_t row = tile_.first + group.row;
    for (int field = 0; field < kProbabilityFields; ++field) {
      fields_.values[field] = stage_.across ? TableRows<C>{table_, row, group.rows}.get(field)
                                            : TableRow<C>{table_, row}.get(field);
    }
    scale_ = scale(group, stage_.across);
  }

  void to_reject() {
    each_tail_block<C>(problem_.logits, tile_, [&](const Block& block) {
      each_group<C>(block, [&](const Group& group) {
        const TableRows<C> rows{table_, tile_.first + group.row, group.rows};
        Io::store(d_logits_.data + group.begin, rows.get(kTail) * scale(group, true));
      });
      if (C* own = static_cast<C*>(gradient_.reject_logit)) {
        std::memcpy(own + tile_.first + block.row, d_logits_.data, block.rows * sizeof(C));
      } else if (problem_.logits.tail) {
        if (stage_.transform.active()) stage_.read_logits(block);
        finish(block, d_logits_.data);
      }
    });
  }

  template <Moment moment>
  __attribute__((noinline)) void to_logits(const Block& block, const Group& group, C* to) const {
    const Curve<Math> curve = curve_;
    const SoftExpansion<Math, moment> formula(fields_, scale_, curve);
    const C *logits = stage_.logits, *shares = stage_.shares;
    const auto fetch_logits = stage_.of_logits.ahead(block),
               fetch_target = stage_.of_target.ahead(block);
    with_bend<moment>(curve, [&](auto bent) {
      for (int i = group.begin, end = group.end; i < end; i += kLanes) {
        fetch_logits(i), fetch_target(i);
        Io::store(to + i, formula.at(Io::load(logits + i), Io::load(shares + i), curve, bent));
      }
    });
  }

  REJECT_INLINE void finish(const Block& block, C* values) const {
    for (int i = 0, end = stage_.transform.active() ? elements<C>(block) : 0; i < end;
         i += kLanes) {
      Io::store(values + i, Io::load(values + i) * Io::load(stage_.slopes.data + i));
    }
    out_.write(block, values);
  }

  __attribute__((noinline)) void to_target(const Group& group, C* to) const {
    const Curve<Math> curve = curve_;
    const ShareExpansion<Math> formula(fields_, scale_ * C(problem_.probabilities.keep));
    const C *logits = stage_.logits, *shares = stage_.shares, *weights = stage_.weights;
    for (int i = group.begin, end = group.end; i < end; i += kLanes) {
      const V d_share = formula.at(Io::load(logits + i), Io::load(shares + i), curve);
      Io::store(to + i, weights ? d_share * Io::load(weights + i) : d_share);
    }
  }

  const SoftProblem& problem_;
  const Tile tile_;
  const Table table_;
  const Gradient& gradient_;
  const Curve<Math> curve_;
  const Blocks<C> out_, target_out_;
  Stage<C> stage_;
  Fields fields_{};
  V scale_{};
  Buffer<C> d_logits_, d_target_;
};

}  // namespace
}  // namespace reject_ops::cpu
