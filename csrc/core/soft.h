// The arithmetic of soft targets, whose loss is the sum of share_k L(u, k) over the classes.
//
// One class, the pivot, takes the label's place: the one with the largest logit, of all classes or
// of the few labels. With gap_k = u_k - u_pivot, every built-in Phi has
//
//   L(u, k) = L(u, pivot) + d_spread * rise(gap_k)
//
// where d_spread is the same for all k. So the loss is total * L(u, pivot) + d_spread * spread, for
// the sums below. No term of it is negative, so none cancels.
#pragma once

#include "core/phi.h"
#include "core/soft_target.h"

namespace reject_ops {

// With x = power * gap: fade = exp(q x), and rise = (1 - fade) / q, which is -x at q = 0.
template <class Math>
struct Curve {
  using C = typename Math::Scalar;
  using V = typename Math::Value;
  struct Point {
    V fade, rise;
  };

  C q, power, inverse;

  REJECT_MATH explicit Curve(const Objective& objective)
      : q(objective.phi == Phi::kSquared ? 1 : 0), power(objective.power.at<C>(0)) {
    const C given = objective.q.at<C>(0);
    if (objective.phi == Phi::kGeneralized && given > C(RowLoss<Math>::kSmallestQ)) q = given;
    inverse = q > 0 ? 1 / q : 0;
  }

  REJECT_MATH bool bends() const { return q > 0; }

  // A loop passes constants for both, and so is spared their branches.
  REJECT_MATH Point at(V gap, Moment moment, bool bent) const {
    if (moment == Moment::kExpSquared) return {Math::exp(gap), 1 - Math::exp(gap)};
    if (moment == Moment::kSum || moment == Moment::kLogitSquares) return {Math::splat(1), -gap};
    if (!bent) return {Math::splat(1), moment == Moment::kNone ? -gap : gap * -power};
    const V x = gap * (q * power);
    return {Math::exp(x), Math::expm1(x) * -inverse};
  }
};

template <class Math>
struct Mixture {
  using V = typename Math::Value;

  V pivot_share;
  V stray;   // sum of share * fade, without the pivot
  V spread;  // sum of share * rise

  REJECT_MATH void add(V share, const typename Curve<Math>::Point& point) {
    stray += share * point.fade, spread += weigh(share, point.rise);
  }

  // The pull is the sum of share * fade, with the pivot.
  REJECT_MATH typename RowLoss<Math>::Shares shares(const Curve<Math>& curve) const {
    const V pull = pivot_share + stray;
    if (!curve.bends()) return {pull, pull, V{}};
    return {pull + spread * curve.q, pull, spread};
  }
};

// What is known about some of a row's classes and their shares. Those at the shift stay out of the
// sums, as a label does, until a larger logit comes.
template <class Math, Moment moment>
struct SoftStatistics {
  using C = typename Math::Scalar;
  using V = typename Math::Value;

  Statistics<Math, moment> sums;
  V pivots;  // how many classes are at the shift
  Mixture<Math> mixture;

  static REJECT_MATH SoftStatistics empty(C power) {
    return {Statistics<Math, moment>::empty(power), V{}, {V{}, V{}, V{}}};
  }

  REJECT_MATH SoftStatistics batch() const { return {sums.batch(), V{}, {V{}, V{}, V{}}}; }

  REJECT_MATH void raise_shift(V higher, const Curve<Math>& curve) {
    const auto rises = higher > sums.shift;
    const auto step = curve.at(sums.shift - higher, moment, curve.bends());
    keep_pivots(rises ? V{} : pivots);
    const V moved = rises ? mixture.stray + mixture.pivot_share : mixture.stray;
    mixture = {rises ? V{} : mixture.pivot_share, V{}, mixture.spread};
    mixture.add(moved, step);
    sums.raise_shift(higher);
  }

  // Takes in a logit that is not above the shift.
  REJECT_MATH void add(V logit, V share, const Curve<Math>& curve, bool bent) {
    const auto is_pivot = logit == sums.shift;
    sums.add(logit, is_pivot);
    pivots += is_pivot ? Math::splat(1) : V{};
    mixture.pivot_share += is_pivot ? share : V{};
    mixture.add(is_pivot ? V{} : share, curve.at(logit - sums.shift, moment, bent));
  }

  // Calls visit(own, other's) for each sum.
  template <class Visit>
  REJECT_MATH void each_sum(const SoftStatistics& other, Visit visit) {
    visit(sums.exp_sum, other.sums.exp_sum), visit(pivots, other.pivots);
    if constexpr (sums_extra(moment)) visit(sums.extra, other.sums.extra);
    if constexpr (moment == Moment::kSum) visit(sums.count, other.sums.count);
    visit(mixture.pivot_share, other.mixture.pivot_share);
    visit(mixture.stray, other.mixture.stray), visit(mixture.spread, other.mixture.spread);
  }

  // Takes in the sums of statistics that have the same shift.
  REJECT_MATH void add_sums(const SoftStatistics& other) {
    each_sum(other, [](V& own, V more) { own += more; });
  }

  REJECT_MATH void merge(SoftStatistics other, const Curve<Math>& curve) {
    const V higher = Math::max(sums.shift, other.sums.shift);
    raise_shift(higher, curve);
    other.raise_shift(higher, curve);
    add_sums(other);
  }

  // One of the classes that tie is the pivot. Where all are masked, that has a logit of -inf.
  template <class Row>
  REJECT_MATH void save(const Row& row) {
    keep_pivots(pivots > 0 ? Math::splat(1) : V{});
    row.set(kShift, sums.shift), row.set(kExpSum, sums.exp_sum), row.set(kExtra, sums.extra);
    row.set(kLabel, pivots > 0 ? sums.shift : Math::splat(C(-INFINITY)));
    row.set(kPivotShare, mixture.pivot_share);
    row.set(kStray, mixture.stray), row.set(kSpread, mixture.spread);
  }

  template <class Row>
  static REJECT_MATH SoftStatistics load(const Row& row, int64_t classes, C power) {
    return {{row.get(kShift), row.get(kExpSum), row.get(kExtra), Math::splat(C(classes)), power},
            row.get(kLabel) == row.get(kShift) ? Math::splat(1) : V{},
            {row.get(kPivotShare), row.get(kStray), row.get(kSpread)}};
  }

 private:
  // The other classes at the shift join the sums.
  REJECT_MATH void keep_pivots(V kept) {
    const V joining = pivots - kept;
    if constexpr (moment == Moment::kLogitSquares) {
      sums.extra += weigh(joining, sums.shift * sums.shift);
    } else {
      sums.exp_sum += joining;
      if constexpr (moment != Moment::kNone && moment != Moment::kSum) sums.extra += joining;
    }
    pivots = kept;
  }
};

// Phi for either kind of target. A `Row` gets and sets the fields of its place in the table.
template <class Math>
struct SoftPhi {
  using C = typename Math::Scalar;
  using V = typename Math::Value;

  const Objective& objective;
  const Moment moment;
  const ScaleAndCap<Math> transform;
  const Curve<Math> curve;
  const int64_t slots;  // 0 for probabilities

  REJECT_MATH SoftPhi(const Logits& logits, const Objective& objective, int64_t slots)
      : objective(objective),
        moment(logits.moment),
        transform(logits),
        curve(objective),
        slots(slots) {}

  // Replaces the row's statistics by their derivatives, and returns its loss.
  template <class Row>
  REJECT_MATH V operator()(const Row& row, V reject, V mass) const {
    const V shift = row.get(kShift), exp_sum = row.get(kExpSum), pivot = row.get(kLabel);
    Mixture<Math> mixture{row.get(slots ? share_field(0) : int64_t{kPivotShare}), V{}, V{}};
    if (!slots) mixture.stray = row.get(kStray), mixture.spread = row.get(kSpread);
    for (int64_t slot = 1; slot < slots; ++slot) {
      const V logit = transform(row.get(logit_field(slot))).logit;
      mixture.add(row.get(share_field(slot)), point(logit, pivot));
    }

    const auto shares = mixture.shares(curve);
    const typename RowLoss<Math>::Row sums{shift, exp_sum, row.get(kExtra), pivot, reject, mass};
    auto result = RowLoss<Math>::of(objective, objective.q.at<C>(0), sums, shares);
    const V unclaimed = smooth_the_rest(sums, shares.total, result);
    const V d_share = result.d_spread * curve.power;
    row.set(kExpSum, result.d_exp_sum), row.set(kExtra, result.d_extra);
    row.set(kLabel, result.d_label + d_share * mixture.stray), row.set(kTail, result.d_reject);

    for (int64_t slot = 1; slot < slots; ++slot) {
      const auto label = transform(row.get(logit_field(slot)));
      const V own = d_share * row.get(share_field(slot)) * point(label.logit, pivot).fade;
      row.set(logit_field(slot), (through_sums(shift, result, label.logit) - own) * label.slope);
    }
    if (!slots) {
      // Only a pivot that outweighs the others needs its own formula, and then none is near it.
      const C gap = moment == Moment::kLogitSquares ? C(-INFINITY) : C(0.5);
      row.set(kPeakGap, exp_sum < C(0.5) ? Math::splat(gap) : Math::splat(C(-INFINITY)));
      row.set(kPivotLoss, result.loss), row.set(kSpreadSlope, result.d_spread);
    }
    // A row with NaN in it has a loss of NaN, whatever its shares.
    const V of_pivot = result.loss == result.loss ? weigh(shares.total, result.loss) : result.loss;
    return of_pivot + weigh(result.d_spread, mixture.spread) + unclaimed;
  }

 private:
  // F.cross_entropy, which a head follows, spreads all of its smoothing whatever the shares sum to.
  // Adds the derivatives of the part that a few labels leave over, and returns its loss.
  REJECT_MATH V smooth_the_rest(const typename RowLoss<Math>::Row& sums, V total,
                                RowLoss<Math>& result) const {
    if (objective.anchor != Anchor::kChow || objective.smoothing == 0) return V{};
    Objective uniform = objective;
    uniform.phi = Phi::kCrossEntropy, uniform.anchor = Anchor::kChow, uniform.smoothing = 1;
    const V share = (1 - total) * C(objective.smoothing);
    const auto rest = RowLoss<Math>::of(uniform, 0, sums, {share, share, V{}});
    result.d_exp_sum += rest.d_exp_sum, result.d_extra += rest.d_extra;
    result.d_label += rest.d_label, result.d_reject += rest.d_reject;
    return weigh(share, rest.loss);
  }

  // The gap is 0 where both logits are -inf.
  REJECT_MATH typename Curve<Math>::Point point(V logit, V pivot) const {
    return curve.at(logit < pivot ? logit - pivot : V{}, Moment::kExpPower, curve.bends());
  }

  template <Moment known>
  REJECT_MATH V expanded(V shift, const RowLoss<Math>& of, V logit) const {
    return Expansion<Math, known>{shift, of.d_exp_sum, of.d_extra, curve.power}.at(logit);
  }

  REJECT_MATH V through_sums(V shift, const RowLoss<Math>& of, V logit) const {
    if (moment == Moment::kExpSquared) return expanded<Moment::kExpSquared>(shift, of, logit);
    if (moment == Moment::kSum) return expanded<Moment::kSum>(shift, of, logit);
    if (moment == Moment::kLogitSquares) return expanded<Moment::kLogitSquares>(shift, of, logit);
    if (moment == Moment::kExpPower) return expanded<Moment::kExpPower>(shift, of, logit);
    return expanded<Moment::kNone>(shift, of, logit);
  }
};

// The transpose of SoftStatistics::add, times `scale`.
template <class Math, Moment moment>
struct SoftExpansion {
  using V = typename Math::Value;

  Expansion<Math, moment> sums;
  V d_share, peak_gap, at_peak;

  template <class Row>
  REJECT_MATH SoftExpansion(const Row& row, V scale, const Curve<Math>& curve)
      : sums{row.get(kShift), row.get(kExpSum) * scale, row.get(kExtra) * scale, curve.power},
        d_share(row.get(kSpreadSlope) * curve.power * scale),
        peak_gap(row.get(kPeakGap)),
        at_peak(sums.at_label(row.get(kLabel) * scale)) {}

  REJECT_MATH V at(V logit, V share, const Curve<Math>& curve, bool bent) const {
    const V gap = logit - sums.shift;
    const V ordinary = sums.at(logit) - d_share * share * curve.at(gap, moment, bent).fade;
    return gap > -peak_gap ? at_peak : ordinary;
  }
};

// The derivative with respect to a class's share, which is L(u, k), times `scale`. A masked class
// with no share gets the pivot's, since inf would turn to NaN on its way through a softmax.
template <class Math>
struct ShareExpansion {
  using C = typename Math::Scalar;
  using V = typename Math::Value;

  V shift, loss, d_spread, scale;

  template <class Row>
  REJECT_MATH ShareExpansion(const Row& row, V scale)
      : shift(row.get(kShift)),
        loss(row.get(kPivotLoss)),
        d_spread(row.get(kSpreadSlope)),
        scale(scale) {}

  REJECT_MATH V at(V logit, V share, const Curve<Math>& curve) const {
    const V rise = curve.at(logit - shift, Moment::kExpPower, curve.bends()).rise;
    const V counted = share == 0 ? (rise == C(INFINITY) ? V{} : rise) : rise;
    return (loss + weigh(d_spread, counted)) * scale;
  }
};

}  // namespace reject_ops
