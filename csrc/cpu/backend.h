// The CPU backend: cuts the logits into tiles and runs the kernels on them in parallel.
#pragma once

#include <string>
#include <tuple>
#include <vector>

#include "cpu/kernels.h"
#include "cpu/soft_kernels.h"

namespace reject_ops::cpu {

// The names of the instruction sets that this processor runs, best first.
std::vector<std::string> instruction_sets();

// Each has one entry a row.
struct Decisions {
  int64_t* label;
  bool* rejected;
  void* margin;
};

// What the reject entry is compared with. Mirrored in reject_ops/_core/decision.py.
enum class Rule {
  kLogits,    // the best class logit
  kAnchored,  // that, less the classes' logsumexp
  kChow,      // the best probability, as a log of their ratio
};

class Backend {
 public:
  using Args = std::tuple<int, size_t>;  // threads, index into instruction_sets()

  explicit Backend(const Args& args);

  void reduce(const Logits&, const Labels&, const Table&) const;
  // False when a target, a cost or q is out of range; the outputs then mean nothing.
  bool forward(const Logits*, const Labels&, const Table&, Dtype, const Objective&,
               const Losses&) const;
  void expand(const Logits&, const Labels&, const Table&, const Gradient&) const;
  // Forward and, if the gradient has data, expand, while each tile is in cache. It gives their
  // bits, and needs no table or divisor.
  bool one_read(const Logits&, const Labels&, const Objective&, Losses, Gradient) const;
  // Forward and expand for a soft target. If its gradient has data, forward is one_read, but it
  // still fills the table and the divisor, which must be the gradient's.
  bool soft_forward(const SoftProblem&, const Table&, const Losses&, const Gradient&) const;
  void soft_expand(const SoftProblem&, const Table&, const Gradient&) const;
  // The reject entry is the tail's largest or, where there is no tail, `reject`. False when Chow's
  // rule meets a row that may not hold probabilities.
  bool decide(const Logits&, const PerRow& reject, Rule, const Decisions&) const;

  // Adds the picks among a tile of a layer's logits. Tiles must come in order.
  void sample(const Logits&, const Labels&, const Chances&, const Picks&,
              int64_t first_column) const;
  // In the next two, the picks are a sparse matrix P of the compute type.
  // sums += P @ source, in the compute type.
  void gather(const Picks&, const Matrix& source, const Matrix& sums) const;
  // out = P.T @ source, with the row `common` added to the first `sharing` rows before rounding.
  void scatter(const Picks&, const Matrix& source, const void* common, int64_t sharing,
               const Matrix& out) const;
  // out = hidden @ weight.T + bias, for up to kFewRows hidden states in the compute type.
  void multiply(const Matrix& hidden, const Matrix& weight, const void* bias,
                const Matrix& out) const;

 private:
  class Plan;
  void complete(const Plan&, const Logits&, const Labels&, const Tile&, const Table& parts,
                const Table&) const;
  template <class Then>
  Totals reduce(const Logits&, const Labels&, const Table&, Then) const;
  void soft_expand(const SoftProblem&, const Tile&, const Table&, const Gradient&) const;

  int threads_;
  const Kernels& kernels_;
  const SoftKernels& soft_;
};

}  // namespace reject_ops::cpu
