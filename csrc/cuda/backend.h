// The CUDA backend: chooses launch shapes and queues kernels. It never waits for the device.
#pragma once

#include <functional>
#include <string>
#include <tuple>

#include "core/soft_target.h"

namespace reject_ops::cuda {

// Why the kernels cannot run on a device; empty when they can.
std::string probe(int device);

class Backend {
 public:
  using Allocate = std::function<uintptr_t(int64_t bytes)>;  // from PyTorch's allocator
  using Args = std::tuple<int, uintptr_t, Allocate>;         // device, stream, workspace

  explicit Backend(const Args& args);

  void reduce(const Logits&, const Labels&, const Table&) const;
  // Always true: a target, a cost or q out of range asserts on the device.
  bool forward(const Logits*, const Labels&, const Table&, Dtype, const Objective&,
               const Losses&) const;
  void expand(const Logits&, const Labels&, const Table&, const Gradient&) const;

  // The same two for a soft target. Forward goes on to expand, if the gradient has data.
  bool soft_forward(const SoftProblem&, const Table&, const Losses&, const Gradient&) const;
  void soft_expand(const SoftProblem&, const Table&, const Gradient&) const;

 private:
  template <class C, class Kernel, class... Inputs>
  void sum_losses(Kernel, const Table&, const Losses&, Inputs...) const;
  template <class C>
  void soft_reduce(const SoftProblem&, const Table&) const;
  template <class T>
  T* allocate(int64_t count) const;

  uintptr_t stream_;
  const Allocate& allocate_;
};

}  // namespace reject_ops::cuda
