// The arithmetic of reduce and expand, for one value or a vector of them.
//
// `Math` supplies the types Scalar and Value, splat, max, exp, expm1 and log1p. `max(a, b)` gives
// `a` when `b` is NaN. exp must hold for x <= 12, expm1 for x <= 0, and log1p for x > -0.25.
#pragma once

#include <cfloat>
#include <cmath>

#include "core/problem.h"

namespace reject_ops {

// What is known about some of a row's classes. The label stays out of the sums, so that
// 1 - p_label is a sum of small terms and not a difference of large ones.
template <class Math, Moment moment>
struct Statistics {
  using C = typename Math::Scalar;
  using V = typename Math::Value;

  V shift;    // the maximum
  V exp_sum;  // of u - shift
  V extra;    // see Moment
  V count;    // classes seen; kept for Moment::kSum alone
  C power;    // of Moment::kExpPower

  // The shift starts finite, so that a run of -inf logits gives exp(-inf) and not exp(NaN).
  static constexpr C kLowest = C(sizeof(C) == 4 ? -FLT_MAX : -DBL_MAX);

  static REJECT_MATH Statistics empty(C power) {
    return {Math::splat(kLowest), V{}, V{}, V{}, power};
  }

  // No classes yet, at this shift. Summing a batch apart lets small terms count beside a large one.
  REJECT_MATH Statistics batch() const { return {shift, V{}, V{}, V{}, power}; }

  REJECT_MATH void raise_shift(V higher) {
    if constexpr (moment != Moment::kLogitSquares && moment != Moment::kArgmaxAlone) {
      V gap = shift - higher, factor = Math::exp(gap);
      exp_sum *= factor;
      if constexpr (moment == Moment::kExpSquared) extra *= factor * factor;
      if constexpr (moment == Moment::kSum) extra += count > 0 ? count * gap : V{};
      if constexpr (moment == Moment::kExpPower) extra *= Math::exp(gap * power);
      if constexpr (moment == Moment::kRunnersUp) {
        extra = factor > 0 ? extra * factor + exp_sum * gap : V{};
      }
    }
    shift = higher;
  }

  // Takes in a logit that is not far above the shift.
  template <class Mask>
  REJECT_MATH void add(V logit, Mask is_label) {
    if constexpr (moment == Moment::kLogitSquares) {
      V other = is_label ? V{} : logit;
      extra += other * other;
    } else if constexpr (moment == Moment::kArgmaxAlone) {
      exp_sum += logit == C(-INFINITY) ? V{} : Math::max(logit, -logit);
    } else {
      V gap = logit - shift, e = Math::exp(gap);
      e = is_label ? V{} : e;
      exp_sum += e;
      if constexpr (moment == Moment::kExpSquared) extra += e * e;
      if constexpr (moment == Moment::kSum) extra += gap, count += 1;
      if constexpr (moment == Moment::kExpPower) extra += is_label ? V{} : Math::exp(gap * power);
      if constexpr (moment == Moment::kRunnersUp) extra += e > 0 ? e * gap : V{};
    }
  }

  // Takes in the sums of statistics that have the same shift.
  REJECT_MATH void add_sums(const Statistics& other) {
    exp_sum += other.exp_sum;
    if constexpr (sums_extra(moment)) extra += other.extra;
    if constexpr (moment == Moment::kSum) count += other.count;
  }

  REJECT_MATH void merge(Statistics other) {
    if constexpr (is_argmax(moment)) {
      V first = other.extra < extra ? other.extra : extra;
      extra = other.shift == shift ? first : other.shift > shift ? other.extra : extra;
    }
    V higher = Math::max(shift, other.shift);
    raise_shift(higher);
    other.raise_shift(higher);
    add_sums(other);
  }
};

// The transpose of Statistics::add: a class's gradient from the derivatives of the sums.
template <class Math, Moment moment>
struct Expansion {
  using V = typename Math::Value;

  V shift, d_exp_sum, d_extra;
  typename Math::Scalar power;

  REJECT_MATH V at(V logit) const {
    if constexpr (moment == Moment::kLogitSquares) return (d_extra + d_extra) * logit;
    V e = Math::exp(logit - shift);
    if constexpr (moment == Moment::kExpSquared) return (d_exp_sum + (d_extra + d_extra) * e) * e;
    if constexpr (moment == Moment::kSum) return d_exp_sum * e + d_extra;
    if constexpr (moment == Moment::kExpPower) {
      return d_exp_sum * e + d_extra * power * Math::exp((logit - shift) * power);
    }
    return d_exp_sum * e;
  }

  REJECT_MATH V at_label(V d_label) const {
    return moment == Moment::kSum ? d_label + d_extra : d_label;
  }
};

// From a stored value to its logit, and the slope of that.
template <class Math>
struct ScaleAndCap {
  using C = typename Math::Scalar;
  using V = typename Math::Value;
  struct Result {
    V logit, slope;
  };

  C scale, softcap, rate;

  REJECT_MATH explicit ScaleAndCap(const Logits& logits)
      : scale(logits.scale.at<C>(0)),
        softcap(C(logits.softcap)),
        rate(softcap ? 2 * scale / softcap : 0) {}

  REJECT_MATH bool active() const { return scale != 1 || softcap != 0; }

  REJECT_MATH Result operator()(V stored) const {
    if (softcap == 0) return {stored * scale, Math::splat(scale)};
    V x = stored * rate, m = Math::expm1(x < 0 ? x : -x);
    V tanh = (x < 0 ? m : -m) / (m + 2);
    // A class masked with -inf stays masked.
    return {stored == C(-INFINITY) ? stored : tanh * softcap, (1 - tanh * tanh) * scale};
  }
};

}  // namespace reject_ops
