// The Python face of a backend. Tensors arrive as addresses, sizes and strides, which
// reject_ops/_kernels/native.py has checked, so nothing here depends on PyTorch.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <optional>
#include <stdexcept>
#include <tuple>
#include <vector>

#include "core/soft_target.h"

namespace reject_ops::bindings {

namespace py = pybind11;

using Address = std::uintptr_t;
using Sizes = std::vector<int64_t>;
// address, stride, constant
using PerRowArgs = std::tuple<Address, int64_t, double>;
// address, dtype, shape, strides, class dimension, tail, scale, softcap, moment, power
using LogitsArgs =
    std::tuple<Address, int, Sizes, Sizes, size_t, int64_t, PerRowArgs, double, int, PerRowArgs>;
// address, ignore_index, first class
using LabelsArgs = std::tuple<Address, int64_t, int64_t>;
// phi, classes, smoothing, cost, q, reject logit, class weight, anchor, power
using ObjectiveArgs =
    std::tuple<int, int64_t, double, PerRowArgs, PerRowArgs, Address, Address, int, PerRowArgs>;
// address, per row, mean, divisor
using LossesArgs = std::tuple<Address, bool, bool, Address>;
// address, strides, upstream, divisor, the reject logit's address
using GradientArgs = std::tuple<Address, Sizes, PerRowArgs, PerRowArgs, Address>;
// address, dtype, strides in the order of the logits' dimensions
using OperandArgs = std::tuple<Address, int, Sizes>;
// labels, weights, slots, ignore_index, columns
using FewLabelsArgs = std::tuple<Address, Address, int64_t, int64_t, Address>;
// logits, objective, then probabilities and their gradient, or else few labels
using SoftArgs = std::tuple<LogitsArgs, ObjectiveArgs, std::optional<OperandArgs>,
                            std::optional<OperandArgs>, std::optional<FewLabelsArgs>>;

inline void* pointer(Address address) { return reinterpret_cast<void*>(address); }

inline PerRow per_row(const PerRowArgs& args) {
  return {pointer(std::get<0>(args)), std::get<1>(args), std::get<2>(args)};
}

inline Labels labels(const LabelsArgs& args) {
  auto [target, ignore_index, first_class] = args;
  return {static_cast<const int64_t*>(pointer(target)), ignore_index, first_class};
}

// Drops dimensions of size 1 and joins neighbours that are one run under every set of strides.
template <class... Others>
Layout layout(const Sizes& shape, size_t class_dim, const Sizes& own, const Others&... others) {
  Layout result{0, {1}, {0}, own.at(class_dim)};
  size_t inner = 0;
  for (size_t d = shape.size(); d-- > 0;) {
    if (d == class_dim || shape[d] == 1) continue;
    auto continues = [&](const Sizes& s) { return s.at(d) == s.at(inner) * shape[inner]; };
    if (result.dims > 0 && (continues(own) && ... && continues(others))) {
      result.size[result.dims - 1] *= shape[d];
    } else {
      if (result.dims == kMaxRowDims) throw std::invalid_argument("too many row dimensions");
      result.size[result.dims] = shape[d];
      result.stride[result.dims++] = own.at(d);
    }
    inner = d;
  }
  if (result.dims == 0) result.dims = 1;
  return result;
}

inline int64_t extent(const Sizes& shape, const Sizes& strides) {
  int64_t result = 1;
  for (size_t d = 0; d < shape.size(); ++d) {
    if (shape[d] == 0) return 0;  // whatever the strides; the data may be null
    result += (shape[d] - 1) * strides.at(d);
  }
  return result;
}

// `others` are the strides of what is read or written beside the logits.
template <class... Others>
Logits logits(const LogitsArgs& args, const Others&... others) {
  const auto& [data, dtype, shape, strides, class_dim, tail, scale, softcap, moment, power] = args;
  int64_t rows = 1;
  for (size_t d = 0; d < shape.size(); ++d) rows *= d == class_dim ? 1 : shape[d];
  return {pointer(data),
          Dtype(dtype),
          layout(shape, class_dim, strides, others...),
          extent(shape, strides),
          rows,
          shape.at(class_dim) - tail,
          tail,
          per_row(scale),
          softcap,
          Moment(moment),
          per_row(power)};
}

inline Objective objective(const ObjectiveArgs& args) {
  const auto& [phi, classes, smoothing, cost, q, reject_logit, class_weight, anchor, power] = args;
  return {Phi(phi),
          classes,
          smoothing,
          per_row(cost),
          per_row(q),
          pointer(reject_logit),
          pointer(class_weight),
          Anchor(anchor),
          per_row(power)};
}

inline Losses losses(const LossesArgs& args) {
  const auto& [loss, each, mean, divisor] = args;
  return {pointer(loss), each, mean, pointer(divisor)};
}

template <class... Others>
Gradient gradient(const GradientArgs& args, const LogitsArgs& input, const Others&... others) {
  const auto& [data, strides, upstream, divisor, reject_logit] = args;
  return {pointer(data),
          layout(std::get<2>(input), std::get<4>(input), strides, std::get<3>(input), others...),
          per_row(upstream), per_row(divisor), pointer(reject_logit)};
}

inline std::pair<SoftProblem, Gradient> soft_problem(const SoftArgs& args,
                                                     const std::optional<GradientArgs>& out) {
  const auto& [input, goal, given, d_given, few] = args;
  const Sizes& own = std::get<3>(input);
  GradientArgs wanted = out.value_or(GradientArgs{});
  Sizes& written = std::get<1>(wanted);
  if (!std::get<0>(wanted)) written = own;  // no gradient for the logits
  const Sizes& target = given ? std::get<2>(*given) : own;
  const Sizes& d_target = d_given ? std::get<2>(*d_given) : own;
  SoftProblem problem{logits(input, written, target, d_target), objective(goal), {}, {}};

  if (few) {
    const auto& [labels, weights, slots, ignore_index, columns] = *few;
    problem.few = {static_cast<const int64_t*>(pointer(labels)),
                   pointer(weights),
                   problem.logits.rows,
                   slots,
                   ignore_index,
                   static_cast<int64_t*>(pointer(columns))};
  } else {
    const size_t dim = std::get<4>(input);
    Sizes shape = std::get<2>(input);
    shape.at(dim) = problem.logits.classes;
    auto operand = [&](const OperandArgs& each) {
      const auto& [data, dtype, strides] = each;
      return Operand{pointer(data), Dtype(dtype),
                     layout(shape, dim, strides, own, written, target, d_target),
                     extent(shape, strides)};
    };
    problem.probabilities = {operand(given.value()), d_given ? operand(*d_given) : Operand{}, 1, 0};
    problem.smooth_the_target();
  }
  return {problem, gradient(wanted, input, target, d_target)};
}

// `Backend` is built from its Args and has reduce, forward and expand, the last two also for soft
// targets.
template <class Backend>
void define(py::module_& module) {
  using Args = typename Backend::Args;
  using Unlocked = py::call_guard<py::gil_scoped_release>;

  module.def(
      "reduce",
      [](const Args& backend, const LogitsArgs& input, const LabelsArgs& target, Address table) {
        Logits in = logits(input);
        Backend(backend).reduce(in, labels(target), {pointer(table), in.rows});
      },
      Unlocked());

  // Reduce, then Phi. Without `input`, the table already holds the statistics.
  module.def(
      "forward",
      [](const Args& backend, const std::optional<LogitsArgs>& input, const LabelsArgs& target,
         Address table, int64_t rows, int dtype, const ObjectiveArgs& goal, const LossesArgs& out) {
        Logits in = input ? logits(*input) : Logits{};
        return Backend(backend).forward(input ? &in : nullptr, labels(target),
                                        {pointer(table), rows}, Dtype(dtype), objective(goal),
                                        losses(out));
      },
      Unlocked());

  module.def(
      "expand",
      [](const Args& backend, const LogitsArgs& input, const LabelsArgs& target, Address table,
         const GradientArgs& out) {
        Logits in = logits(input, std::get<1>(out));
        Backend(backend).expand(in, labels(target), {pointer(table), in.rows},
                                gradient(out, input));
      },
      Unlocked());

  // With `out`, forward makes the gradient too. Its divisor is then that of `sums`.
  module.def(
      "soft_forward",
      [](const Args& backend, const SoftArgs& args, Address table, const LossesArgs& sums,
         const std::optional<GradientArgs>& out) {
        auto [problem, early] = soft_problem(args, out);
        early.divisor = {losses(sums).divisor, 0, 0};
        return Backend(backend).soft_forward(problem, {pointer(table), problem.logits.rows},
                                             losses(sums), early);
      },
      Unlocked());

  module.def(
      "soft_expand",
      [](const Args& backend, const SoftArgs& args, Address table, const GradientArgs& out) {
        const auto [problem, written] = soft_problem(args, out);
        Backend(backend).soft_expand(problem, {pointer(table), problem.logits.rows}, written);
      },
      Unlocked());
}

}  // namespace reject_ops::bindings
