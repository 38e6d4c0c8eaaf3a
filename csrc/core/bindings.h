// The Python face of a backend. Tensors arrive as addresses, sizes and strides, which
// reject_ops/_kernels/native.py has checked, so nothing here depends on PyTorch.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <optional>
#include <stdexcept>
#include <tuple>
#include <vector>

#include "core/problem.h"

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

inline void* pointer(Address address) { return reinterpret_cast<void*>(address); }

inline PerRow per_row(const PerRowArgs& args) {
  return {pointer(std::get<0>(args)), std::get<1>(args), std::get<2>(args)};
}

inline Labels labels(const LabelsArgs& args) {
  auto [target, ignore_index, first_class] = args;
  return {static_cast<const int64_t*>(pointer(target)), ignore_index, first_class};
}

// Drops dimensions of size 1 and joins neighbours that are one run under both sets of strides.
inline Layout layout(const Sizes& shape, size_t class_dim, const Sizes& own, const Sizes& other) {
  Layout result{0, {1}, {0}, own.at(class_dim)};
  size_t inner = 0;
  for (size_t d = shape.size(); d-- > 0;) {
    if (d == class_dim || shape[d] == 1) continue;
    auto continues = [&](const Sizes& s) { return s.at(d) == s.at(inner) * shape[inner]; };
    if (result.dims > 0 && continues(own) && continues(other)) {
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

inline Logits logits(const LogitsArgs& args, const Sizes& gradient_strides) {
  const auto& [data, dtype, shape, strides, class_dim, tail, scale, softcap, moment, power] = args;
  int64_t rows = 1, extent = 1;
  for (size_t d = 0; d < shape.size(); ++d) {
    if (d != class_dim) rows *= shape[d];
    extent += (shape[d] - 1) * strides.at(d);
  }
  if (rows * shape.at(class_dim) == 0) extent = 0;  // whatever the strides; `data` may be null
  return {pointer(data),  Dtype(dtype),   layout(shape, class_dim, strides, gradient_strides),
          extent,         rows,           shape.at(class_dim) - tail,
          tail,           per_row(scale), softcap,
          Moment(moment), per_row(power)};
}

inline Logits logits(const LogitsArgs& args) { return logits(args, std::get<3>(args)); }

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

inline Gradient gradient(const GradientArgs& args, const LogitsArgs& input) {
  const auto& [data, strides, upstream, divisor, reject_logit] = args;
  return {pointer(data),
          layout(std::get<2>(input), std::get<4>(input), strides, std::get<3>(input)),
          per_row(upstream), per_row(divisor), pointer(reject_logit)};
}

// `Backend` is built from its Args and has reduce, forward and expand.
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
}

}  // namespace reject_ops::bindings
