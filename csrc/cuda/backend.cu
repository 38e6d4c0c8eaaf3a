#include "cuda/backend.h"

#include <algorithm>
#include <stdexcept>

#include "cuda/expand.cuh"
#include "cuda/few_labels.cuh"
#include "cuda/loss.cuh"
#include "cuda/probabilities.cuh"

namespace reject_ops::cuda {
namespace {

constexpr int64_t kBlocksToFill = 1024;  // about eight for each multiprocessor of a large GPU
constexpr int64_t kMostParts = 65535;    // the limit on gridDim.y

// Of the largest group that has at most so many threads.
int group_bits(int64_t threads) {
  int bits = 0;
  while (2 << bits <= smaller(threads, kThreads)) ++bits;
  return bits;
}

unsigned blocks_for(int64_t rows, int group_bits) {
  int64_t blocks = ceil_div(rows, kThreads >> group_bits);
  if (blocks > INT32_MAX) throw std::length_error("reject_ops: too many rows for one launch");
  return unsigned(blocks);
}

struct Plan {
  Shape shape;
  bool packed;  // rows are contiguous, and wide enough for 16-byte accesses by at least 8 threads
  unsigned blocks, parts;
};

Plan plan_for(const Logits& logits, const Layout& gradient) {
  const bool contiguous = logits.layout.class_stride == 1 && gradient.class_stride == 1;
  const int64_t classes = logits.classes;
  const int64_t pack =
      with_dtype(logits.dtype, [](auto stored) { return Pack<decltype(stored)>::kSize; });
  const bool packed = contiguous && classes >= 8 * pack;
  const int64_t batch = packed ? kPacksInFlight * pack : kScalarsInFlight;

  // In (N, C, H, W) neighbouring threads take neighbouring rows. Otherwise a row gets as many
  // threads as have a full batch of loads each, and enough that together they read whole sectors.
  const bool across = !contiguous && logits.layout.stride[0] == 1 && logits.layout.size[0] >= 8;
  const int bits = across ? 0 : group_bits(larger(classes / batch / 2, smaller(classes / 2, 8)));
  const unsigned blocks = blocks_for(logits.rows, bits);

  // Rows are split when there are too few to fill the chip, and so that no thread adds up more
  // than 128 batches.
  const int64_t round = batch << bits;
  int64_t rounds = ceil_div(classes, round * ceil_div(kBlocksToFill, blocks));
  rounds = larger(std::clamp<int64_t>(rounds, 4, 128), ceil_div(classes, round * kMostParts));
  const int64_t width = rounds * round;
  return {{bits, int(width)}, packed, blocks, unsigned(larger(1, ceil_div(classes, width)))};
}

// Calls body(a stored logit, moment, packed), the last two as types.
template <bool differentiable, class Body>
void with_kernel(const Logits& logits, const Plan& plan, Body body) {
  with_dtype(logits.dtype, [&](auto stored) {
    auto with_packing = [&](auto moment) {
      plan.packed ? body(stored, moment, std::true_type{})
                  : body(stored, moment, std::false_type{});
    };
    if constexpr (differentiable) {
      with_differentiable_moment(logits.moment, with_packing);
    } else {
      with_moment(logits.moment, with_packing);
    }
  });
}

// A group of threads for the slots of each row.
Shape slots_shape(const FewLabels& few) {
  if (few.slots > INT32_MAX - kThreads)
    throw std::length_error("reject_ops: too many labels a row");
  return {group_bits(few.slots), int(few.slots)};
}

}  // namespace

std::string probe(int device) { return obstacle(sum_blocks<float>, device); }

Backend::Backend(const Args& args) : stream_(std::get<1>(args)), allocate_(std::get<2>(args)) {
  use_device(std::get<0>(args));
}

template <class T>
T* Backend::allocate(int64_t count) const {
  return reinterpret_cast<T*>(allocate_(count * sizeof(T)));
}

void Backend::reduce(const Logits& logits, const Labels& labels, const Table& table) const {
  if (logits.rows == 0) return;
  const Plan plan = plan_for(logits, logits.layout);
  with_kernel<false>(logits, plan, [&](auto stored, auto tag, auto packed) {
    using C = Compute<decltype(stored)>;
    constexpr Moment moment = decltype(tag)::value;
    Table parts = table;
    if (plan.parts > 1) parts.data = allocate<C>(logits.rows * plan.parts * kLabel);
    launch(reduce_rows<decltype(stored), moment, decltype(packed)::value>, plan.blocks, plan.parts,
           kThreads, stream_, logits, labels, plan.shape, parts, table);
    if (plan.parts == 1) return;
    const Shape merging{group_bits(plan.parts / 2), plan.shape.width};
    launch(merge_parts<C, moment>, blocks_for(logits.rows, merging.group_bits), 1, kThreads,
           stream_, logits, labels, merging, parts, table);
  });
}

template <class C, class Kernel, class... Inputs>
void Backend::sum_losses(Kernel phi, const Table& table, const Losses& losses,
                         Inputs... inputs) const {
  const int blocks = int(std::clamp<int64_t>(table.rows / (2 * kThreads), 1, kBlocksToFill));
  Sums* of_block = blocks > 1 ? allocate<Sums>(blocks) : nullptr;
  launch(phi, blocks, 1, kThreads, stream_, inputs..., table, losses, of_block);
  if (of_block) launch(sum_blocks<C>, 1, 1, kThreads, stream_, of_block, blocks, losses);
}

bool Backend::forward(const Logits* logits, const Labels& labels, const Table& table, Dtype dtype,
                      const Objective& objective, const Losses& losses) const {
  if (logits) reduce(*logits, labels, table);
  with_compute_type(dtype, [&](auto compute) {
    using C = decltype(compute);
    sum_losses<C>(apply_phi<C>, table, losses, objective, labels);
  });
  return true;
}

void Backend::expand(const Logits& logits, const Labels& labels, const Table& table,
                     const Gradient& gradient) const {
  if (logits.rows == 0) return;
  const Plan plan = plan_for(logits, gradient.layout);
  with_kernel<true>(logits, plan, [&](auto stored, auto tag, auto packed) {
    launch(expand_rows<decltype(stored), decltype(tag)::value, decltype(packed)::value>,
           plan.blocks, plan.parts, kThreads, stream_, logits, labels, plan.shape, table, gradient);
  });
}

template <class C>
void Backend::soft_reduce(const SoftProblem& problem, const Table& table) const {
  const Logits& logits = problem.logits;
  if (logits.rows == 0) return;
  if (problem.has_few_labels()) {
    const Shape shape = slots_shape(problem.few);
    launch(pick_labels<C>, blocks_for(logits.rows, shape.group_bits), 1, kThreads, stream_, logits,
           problem.few, problem.objective, shape, table);
    return reduce(logits, problem.few.pivots(), table);
  }
  const Plan plan = plan_for(logits, logits.layout);
  Table parts = table;
  if (plan.parts > 1) parts.data = allocate<C>(logits.rows * plan.parts * kProbabilityFields);
  with_differentiable_moment(logits.moment, [&](auto tag) {
    constexpr Moment moment = decltype(tag)::value;
    launch(reduce_probabilities<C, moment>, plan.blocks, plan.parts, kThreads, stream_, logits,
           problem.probabilities, problem.objective, plan.shape, plan.packed, parts, table);
    if (plan.parts == 1) return;
    const Shape merging{group_bits(plan.parts / 2), plan.shape.width};
    launch(merge_soft_parts<C, moment>, blocks_for(logits.rows, merging.group_bits), 1, kThreads,
           stream_, logits.classes, problem.objective, merging, parts, table);
  });
}

bool Backend::soft_forward(const SoftProblem& problem, const Table& table, const Losses& losses,
                           const Gradient& gradient) const {
  with_compute_type(problem.logits.dtype, [&](auto compute) {
    using C = decltype(compute);
    soft_reduce<C>(problem, table);
    sum_losses<C>(apply_soft_phi<C>, table, losses, problem.logits, problem.few, problem.objective);
  });
  if (gradient.data) soft_expand(problem, table, gradient);
  return true;
}

void Backend::soft_expand(const SoftProblem& problem, const Table& table,
                          const Gradient& gradient) const {
  const Logits& logits = problem.logits;
  if (logits.rows == 0) return;
  with_compute_type(logits.dtype, [&](auto compute) {
    using C = decltype(compute);
    if (problem.has_few_labels()) {
      expand(logits, problem.few.pivots(), table, gradient);
      const Shape shape = slots_shape(problem.few);
      return launch(put_labels<C>, blocks_for(logits.rows, shape.group_bits), 1, kThreads, stream_,
                    logits, problem.few, shape, table, gradient);
    }
    auto run = [&](auto kernel, const Layout& out) {
      const Plan plan = plan_for(logits, out);
      launch(kernel, plan.blocks, plan.parts, kThreads, stream_, logits, problem.probabilities,
             problem.objective, plan.shape, plan.packed, table, gradient);
    };
    if (const Operand& out = problem.probabilities.gradient; out.data)
      run(expand_to_probabilities<C>, out.layout);
    if (!gradient.data) return;
    with_differentiable_moment(logits.moment, [&](auto tag) {
      run(expand_probabilities<C, decltype(tag)::value>, gradient.layout);
    });
  });
}

}  // namespace reject_ops::cuda
