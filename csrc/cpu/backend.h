// The CPU backend: cuts the logits into tiles and runs the kernels on them in parallel.
#pragma once

#include <string>
#include <tuple>
#include <vector>

#include "cpu/kernels.h"

namespace reject_ops::cpu {

// The names of the instruction sets that this processor runs, best first.
std::vector<std::string> instruction_sets();

class Backend {
 public:
  using Args = std::tuple<int, size_t>;  // threads, index into instruction_sets()

  explicit Backend(const Args& args);

  void reduce(const Logits&, const Labels&, const Table&) const;
  // False when a target, a cost or q is out of range; the outputs then mean nothing.
  bool forward(const Logits*, const Labels&, const Table&, Dtype, const Objective&,
               const Losses&) const;
  void expand(const Logits&, const Labels&, const Table&, const Gradient&) const;

 private:
  class Plan;
  template <class Finish>
  void reduce(const Plan&, const Logits&, const Labels&, const Table&, Finish) const;

  int threads_;
  const Kernels& kernels_;
};

}  // namespace reject_ops::cpu
