#include "cuda/backend.h"

#include <algorithm>
#include <stdexcept>

#include "cuda/expand.cuh"
#include "cuda/loss.cuh"
#include "cuda/reduce.cuh"

namespace reject_ops::cuda {
namespace {

constexpr int64_t kBlocksToFill = 1024;  // about eight for each multiprocessor of a large GPU
constexpr int64_t kMostParts = 65535;    // the limit on gridDim.y

int group_for(int64_t threads) {
  int group = 1;
  while (group * 2 <= threads && group < kThreads) group *= 2;
  return group;
}

unsigned blocks_for(int64_t rows, int group) {
  int64_t blocks = ceil_div(rows, kThreads / group);
  if (blocks > INT32_MAX) throw std::length_error("reject_ops: too many rows for one launch");
  return unsigned(blocks);
}

struct Plan {
  Shape shape;
  unsigned blocks, parts;
};

Plan plan_for(const Logits& logits, bool contiguous, int64_t element_bytes) {
  const int64_t classes = logits.classes, pack = kPackBytes / element_bytes;
  const bool packed = contiguous && classes >= 8 * pack;
  const int64_t batch = packed ? kPacksInFlight * pack : kScalarsInFlight;

  // In (N, C, H, W) neighbouring threads take neighbouring rows. Otherwise a row gets as many
  // threads as have a full batch of loads each, and enough that together they read whole sectors.
  const bool across = !contiguous && logits.layout.stride[0] == 1 && logits.layout.size[0] >= 8;
  const int group = across ? 1 : group_for(larger(classes / batch, smaller(classes / 2, 8)));
  const unsigned blocks = blocks_for(logits.rows, group);

  // Rows are split when there are too few to fill the chip, and so that no thread adds up more
  // than 128 batches.
  const int64_t round = batch * group;
  int64_t rounds = ceil_div(classes, round * ceil_div(kBlocksToFill, blocks));
  rounds = larger(std::clamp<int64_t>(rounds, 4, 128), ceil_div(classes, round * kMostParts));
  const int64_t width = rounds * round;
  return {{group, int(width), packed}, blocks, unsigned(larger(1, ceil_div(classes, width)))};
}

}  // namespace

std::string probe(int device) { return obstacle(sum_blocks<float>, device); }

Backend::Backend(const Args& args) : stream_(std::get<1>(args)), allocate_(std::get<2>(args)) {
  use_device(std::get<0>(args));
}

void Backend::reduce(const Logits& logits, const Labels& labels, const Table& table) const {
  if (logits.rows == 0) return;
  with_dtype(logits.dtype, [&](auto stored) {
    using Stored = decltype(stored);
    using C = Compute<Stored>;
    const Plan plan = plan_for(logits, logits.layout.class_stride == 1, sizeof(Stored));
    Table parts = table;
    if (plan.parts > 1) {
      parts.data =
          reinterpret_cast<void*>(allocate_(logits.rows * plan.parts * kLabel * sizeof(C)));
    }
    with_moment(logits.moment, [&](auto tag) {
      constexpr Moment moment = decltype(tag)::value;
      launch(reduce_rows<Stored, moment>, plan.blocks, plan.parts, kThreads, stream_, logits,
             labels, plan.shape, parts, table);
      if (plan.parts == 1) return;
      const int group = group_for(plan.parts / 2);
      launch(merge_parts<C, moment>, blocks_for(logits.rows, group), 1, kThreads, stream_, labels,
             logits.classes, plan.shape.width, group, parts, table);
    });
  });
}

bool Backend::forward(const Logits* logits, const Labels& labels, const Table& table, Dtype dtype,
                      const Objective& objective, const Losses& losses) const {
  if (logits) reduce(*logits, labels, table);
  const int blocks = int(std::clamp<int64_t>(ceil_div(table.rows, kThreads), 1, kBlocksToFill));
  Sums* of_block = blocks > 1 ? reinterpret_cast<Sums*>(allocate_(blocks * sizeof(Sums))) : nullptr;
  with_compute_type(dtype, [&](auto compute) {
    using C = decltype(compute);
    launch(apply_phi<C>, blocks, 1, kThreads, stream_, objective, labels, table, losses, of_block);
    if (of_block) launch(sum_blocks<C>, 1, 1, kThreads, stream_, of_block, blocks, losses);
  });
  return true;
}

void Backend::expand(const Logits& logits, const Labels& labels, const Table& table,
                     const Gradient& gradient) const {
  if (logits.rows == 0) return;
  with_dtype(logits.dtype, [&](auto stored) {
    using Stored = decltype(stored);
    const bool contiguous = logits.layout.class_stride == 1 && gradient.layout.class_stride == 1;
    const Plan plan = plan_for(logits, contiguous, sizeof(Stored));
    with_differentiable_moment(logits.moment, [&](auto tag) {
      launch(expand_rows<Stored, decltype(tag)::value>, plan.blocks, plan.parts, kThreads, stream_,
             logits, labels, plan.shape, table, gradient);
    });
  });
}

}  // namespace reject_ops::cuda
