// Picks the classes whose gradient a sampled step keeps. reject_ops/_core/sampling.py has the rule
// and is its check.
#pragma once

#include "core/statistics.h"
#include "cpu/kernels.h"
#include "cpu/memory.h"

namespace reject_ops::cpu {
namespace {

template <class Stored>
void sample_row(const Logits& logits, const Labels& labels, const Chances& chances,
                const Picks& picks, int64_t first_column, int64_t row) {
  using C = Compute<Stored>;
  using Math = Simd<C>;
  using V = typename Math::Value;
  using Ticks = typename VectorOf<int32_t, 4 * Math::kLanes>::Type;
  constexpr int kBlock = 64;  // classes, whose ticks add up within 32 bits

  const Stored* const from = static_cast<const Stored*>(logits.data) + logits.layout.offset(row);
  int32_t* const columns = picks.columns + row * picks.slots;
  Stored* const values = static_cast<Stored*>(picks.values) + row * picks.slots;
  const int64_t classes = logits.classes, label = labels.column(row, classes);
  const ScaleAndCap<Math> transform(logits);
  const C shift = static_cast<const C*>(chances.shift)[row];
  const C rate = static_cast<const C*>(chances.rate)[row];
  const V fewest = Math::splat(C(chances.fewest)), most = Math::splat(C(kCertain));

  auto keep = [&](int64_t slot, int64_t k) {
    columns[slot] = int32_t(first_column + k), values[slot] = from[k];
  };
  auto count_ticks = [&](V stored, int32_t* to) {
    const V logit = transform.active() ? transform(stored).logit : stored;
    const V length = Math::max(fewest, Math::exp(logit - shift) * rate);
    const Ticks ticks = __builtin_convertvector(length < most ? length : most, Ticks);
    std::memcpy(to, &ticks, sizeof ticks);
  };

  int64_t slot = chances.position[row] / kCertain;
  uint32_t phase = uint32_t(chances.position[row] % kCertain);
  for (int64_t k = 0; k < classes; k += kBlock) {
    alignas(kVectorBytes) int32_t ticks[kBlock];
    if (const int64_t left = classes - k; left >= kBlock) {
#pragma GCC unroll 8
      for (int i = 0; i < kBlock; i += Math::kLanes) {
        if (starts_line<Stored>(i)) prefetch(from + k + i, kPrefetchBytes);
        count_ticks(Memory<Stored>::load(from + k + i), ticks + i);
      }
    } else {
      for (int i = 0; i < left; i += Math::kLanes) {
        count_ticks(Memory<Stored>::load(from + k + i, left - i), ticks + i);
      }
      for (int64_t i = left; i < kBlock; ++i) ticks[i] = 0;
    }
    if (label >= k && label < k + kBlock) ticks[label - k] = 0, keep(picks.drawn, label);

    uint32_t end = phase;
    for (int32_t length : ticks) end += length;
    if (end >= kCertain) {              // most blocks of a trained layer hold no point
      uint8_t last_before[kBlock + 1];  // each point; written without a branch to mispredict
#pragma GCC unroll 8
      for (int i = 0; i < kBlock; ++i) {
        last_before[phase / kCertain] = uint8_t(i);
        phase += ticks[i];
      }
      for (uint32_t i = 0; i < end / kCertain; ++i, ++slot) {
        if (slot < picks.drawn) keep(slot, k + last_before[i]);
      }
    }
    phase = end % kCertain;
  }
  chances.position[row] = slot * kCertain + phase;
}

}  // namespace
}  // namespace reject_ops::cpu
