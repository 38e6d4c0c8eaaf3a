// Phi: from a row's statistics to its loss, Phi(u, y) + (1 - cost) Phi(u, reject), and the loss's
// derivative with respect to each statistic. reject_ops/_core/reference.py is its check.
#pragma once

#include "core/statistics.h"

namespace reject_ops {

// A term of weight 0 is left out, even when it is infinite.
template <class V>
REJECT_MATH V weigh(V weight, V term) {
  return weight == 0 ? V{} : weight * term;
}

template <class Math>
struct RowLoss {
  using C = typename Math::Scalar;
  using V = typename Math::Value;

  struct Row {
    V shift, exp_sum, extra, label, reject;
    V mass;  // 1 - cost, the weight of the reject term
  };

  // Of a soft target whose pivot is the label; see soft.h. They weigh the derivatives alone.
  struct Shares {
    V total, pull, spread;
  };

  // Below this, GCE equals CE to the last bit and 1 / q is near overflow.
  static constexpr double kSmallestQ = 1e-20;

  V loss, d_exp_sum, d_extra, d_label, d_reject;
  V d_spread = V{};

  static REJECT_MATH RowLoss of(const Objective& objective, C q, Row row) {
    return of(objective, q, row, {Math::splat(1), Math::splat(1), V{}});
  }

  static REJECT_MATH RowLoss of(const Objective& objective, C q, Row row, const Shares& shares) {
    if (objective.phi == Phi::kLeastSquares) return least_squares(row, shares.total);
    Classes classes{};
    const bool anchored = objective.anchor != Anchor::kNone;
    if (anchored) {  // worked at shift 0, or large logits would swallow the offset
      row.label -= row.shift, row.shift = V{};
      V e_label = Math::exp(row.label), total = row.exp_sum + e_label, unit = 1 / total;
      V excess = row.label == 0 ? row.exp_sum : total - 1;
      classes = {unit, e_label * unit, row.exp_sum * unit,
                 total > 0 ? Math::log1p(excess) : Math::splat(C(NAN))};
      row.reject += classes.log_total;
    }
    const bool powered = objective.anchor == Anchor::kChow && objective.phi == Phi::kGeneralized;
    const C power = powered ? objective.power.at<C>(0) : 1;
    if (powered) row.exp_sum = row.extra, row.label *= power, row.reject *= power;

    Softmax p(row);
    if (objective.phi == Phi::kSquared) return classes.pass_on(anchored, squared(row, p, shares));
    Terms terms{-p.log_label, -p.log_reject, Math::splat(1), row.mass};
    if (objective.phi == Phi::kGeneralized && q > C(kSmallestQ)) terms = generalized(row, p, q);
    const V slope = terms.pull_label;
    terms.pull_label *= shares.pull, terms.pull_reject *= shares.total;
    RowLoss result = of_log_probs(row, p, terms);
    result.d_spread = slope * C(1 - objective.smoothing);
    if (powered) return classes.unpowered(power, row, result);
    if (objective.smoothing > 0 && objective.anchor != Anchor::kChow) {
      return classes.pass_on(anchored, smoothed(objective, row, p, result, shares.total));
    }
    if (anchored) {  // log p_reject is free of the classes; pass_on would only cancel it
      result.d_exp_sum = terms.pull_label * classes.unit;
      result.d_label = -terms.pull_label * classes.others;
    }
    if (objective.smoothing > 0) return classes.smoothed(objective, row, p, result, shares.total);
    return result;
  }

 private:
  // The softmax over all K + 1 entries. `others` is every class but the label.
  struct Softmax {
    V top, log_total;  // log p_k = u_k - top - log_total
    V unit;            // p_k = unit * exp(u_k - shift)
    V label, reject, others, log_label, log_reject;

    REJECT_MATH explicit Softmax(const Row& row) {
      top = Math::max(row.shift, row.reject);
      V factor = Math::exp(row.shift - top), e_others = row.exp_sum * factor;
      V e_label = Math::exp(row.label - top), e_reject = Math::exp(row.reject - top);
      V total = e_others + e_label + e_reject;
      // total - 1, without cancellation where that would cost log p_label or log p_reject digits.
      V excess = row.label == top    ? e_others + e_reject
                 : row.reject == top ? e_others + e_label
                                     : total - 1;
      log_total = total > 0 ? Math::log1p(excess) : Math::splat(C(NAN));
      V inverse = 1 / total;
      unit = factor * inverse;
      label = e_label * inverse, reject = e_reject * inverse, others = e_others * inverse;
      log_label = row.label - top - log_total, log_reject = row.reject - top - log_total;
    }
  };

  // The softmax over the classes alone, which is the slope of an anchored reject logit.
  struct Classes {
    V unit, label, others, log_total;

    REJECT_MATH RowLoss pass_on(bool anchored, RowLoss result) const {
      if (anchored) {
        result.d_exp_sum += result.d_reject * unit, result.d_label += result.d_reject * label;
      }
      return result;
    }

    // From the derivatives for a row that was multiplied by `power`. Adding a constant to the
    // classes changes nothing, so the label's is minus the others', which spares a cancellation.
    REJECT_MATH RowLoss unpowered(C power, const Row& row, const RowLoss& of) const {
      V d_reject = of.d_reject * power;
      return {of.loss,      d_reject * unit,
              of.d_exp_sum, -(of.d_exp_sum * row.extra * power + d_reject * others),
              d_reject,     of.d_spread};
    }

    // Mixes the mean of -log p_k over the K classes into CE's label term.
    REJECT_MATH RowLoss smoothed(const Objective& objective, const Row& row, const Softmax& p,
                                 const RowLoss& plain, V total) const {
      C share = C(objective.smoothing / objective.classes), keep = C(1 - objective.smoothing);
      V label_term = weigh(Math::splat(keep), -p.log_label);
      V uniform = (p.top + p.log_total) * C(objective.smoothing) - row.extra * share;
      return {label_term + uniform + weigh(row.mass, -p.log_reject),
              unit * total,
              -share * total,
              (C(objective.smoothing) - others) * total,
              plain.d_reject,
              plain.d_spread};
    }
  };

  // Any Phi of log p_j alone. `pull` is the weighted -dPhi / dlog p_j.
  struct Terms {
    V phi_label, phi_reject, pull_label, pull_reject;
  };

  static REJECT_MATH RowLoss of_log_probs(const Row& row, const Softmax& p, const Terms& terms) {
    const auto& [phi_label, phi_reject, pull_label, pull_reject] = terms;
    return {phi_label + weigh(row.mass, phi_reject), (pull_label + pull_reject) * p.unit, V{},
            pull_reject * p.label - pull_label * (p.others + p.reject),
            pull_label * p.reject - pull_reject * (p.others + p.label)};
  }

  static REJECT_MATH Terms generalized(const Row& row, const Softmax& p, C q) {
    V label = p.log_label * q, reject = p.log_reject * q;
    return {Math::expm1(label) * (-1 / q), Math::expm1(reject) * (-1 / q), Math::exp(label),
            row.mass * Math::exp(reject)};
  }

  // Mixes in the mean of -log p_k over the K + 1 entries.
  static REJECT_MATH RowLoss smoothed(const Objective& objective, const Row& row, const Softmax& p,
                                      const RowLoss& plain, V total) {
    C classes = C(objective.classes), share = 1 / (classes + 1), keep = C(1 - objective.smoothing);
    V gaps = row.extra + (row.shift - p.top) * classes + (row.reject - p.top);
    V weight = (row.mass + 1) * C(objective.smoothing), pull = weight * total;
    return {weigh(Math::splat(keep), plain.loss) + weight * (p.log_total - gaps * share),
            plain.d_exp_sum,
            -pull * share,
            plain.d_label * keep + pull * p.label,
            plain.d_reject * keep + pull * (p.reject - share),
            plain.d_spread};
  }

  // For one term j, with D = sum p^2 - p_j: dPhi/du_k = 2 p_k (p_k - D), dPhi/du_j = -2 p_j Phi.
  static REJECT_MATH RowLoss squared(const Row& row, const Softmax& p, const Shares& shares) {
    V others = row.extra * p.unit * p.unit;
    V but_label = others + p.reject * p.reject, but_reject = others + p.label * p.label;
    V miss_label = p.others + p.reject, miss_reject = p.others + p.label;
    V phi_label = but_label + miss_label * miss_label;
    V phi_reject = but_reject + miss_reject * miss_reject;
    V spread_label = p.label * miss_label, spread_reject = p.reject * miss_reject;
    V d_label = but_label - spread_label, d_reject = but_reject - spread_reject;
    V cross = spread_label + spread_reject - others;          // p_k - D at the other term's entry
    V total = shares.total, moved = shares.spread * p.label;  // the loss holds 2 * moved
    return {phi_label + row.mass * phi_reject,
            -2 * p.unit * (total * (d_label + row.mass * d_reject) + moved),
            total * (row.mass + 1) * p.unit * p.unit,
            2 * (p.label * total * (row.mass * cross - phi_label) + moved * miss_label),
            2 * p.reject * (total * (cross - row.mass * phi_reject) - moved),
            2 * p.label};
  }

  static REJECT_MATH RowLoss least_squares(const Row& row, V total) {
    V y = row.label, r = row.reject;
    V phi_label = row.extra + (y - 1) * (y - 1) + r * r;
    V phi_reject = row.extra + y * y + (r - 1) * (r - 1);
    return {phi_label + weigh(row.mass, phi_reject),
            V{},
            total * (row.mass + 1),
            2 * total * (y - 1 + weigh(row.mass, y)),
            2 * total * (r + weigh(row.mass, r - 1)),
            Math::splat(2)};
  }
};

}  // namespace reject_ops
