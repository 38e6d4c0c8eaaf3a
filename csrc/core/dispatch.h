// Turns a run-time dtype or moment into a template argument.
#pragma once

#include <type_traits>

#include "core/problem.h"

namespace reject_ops {

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

template <class Stored>
using Compute = std::conditional_t<std::is_same_v<Stored, double>, double, float>;

template <class Body>
inline auto with_dtype(Dtype dtype, Body body) {
  if (dtype == Dtype::kFloat32) return body(float{});
  if (dtype == Dtype::kFloat64) return body(double{});
  if (dtype == Dtype::kBFloat16) return body(BFloat16{});
  return body(Float16{});
}

template <class Body>
inline auto with_compute_type(Dtype dtype, Body body) {
  return dtype == Dtype::kFloat64 ? body(double{}) : body(float{});
}

template <Moment moment>
using MomentTag = std::integral_constant<Moment, moment>;

// Expand compiles no code for the other moments.
template <class Body>
inline void with_differentiable_moment(Moment moment, Body body) {
  if (moment == Moment::kExpSquared) return body(MomentTag<Moment::kExpSquared>{});
  if (moment == Moment::kSum) return body(MomentTag<Moment::kSum>{});
  if (moment == Moment::kLogitSquares) return body(MomentTag<Moment::kLogitSquares>{});
  if (moment == Moment::kExpPower) return body(MomentTag<Moment::kExpPower>{});
  body(MomentTag<Moment::kNone>{});
}

template <class Body>
inline void with_moment(Moment moment, Body body) {
  if (moment == Moment::kRunnersUp) return body(MomentTag<Moment::kRunnersUp>{});
  if (moment == Moment::kArgmax) return body(MomentTag<Moment::kArgmax>{});
  if (moment == Moment::kArgmaxAlone) return body(MomentTag<Moment::kArgmaxAlone>{});
  with_differentiable_moment(moment, body);
}

}  // namespace reject_ops
