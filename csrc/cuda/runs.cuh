// Moves runs of a row between an operand and registers, where they have the compute type. The
// stored type is known only at run time, so that one kernel serves every mix of them.
#pragma once

#include "core/soft_target.h"
#include "cuda/threads.cuh"

namespace reject_ops::cuda {

// The classes first + j * step of a part, for j below kSize, where the part has them.
template <class C>
struct Run {
  static constexpr int kSize = sizeof(C) == 4 ? 8 : 2;  // a pack of the narrowest stored type
  int first, step, width;

  __device__ bool is_whole() const { return step == 1 && first >= 0 && first + kSize <= width; }

  // Calls visit(j, class).
  template <class Visit>
  __device__ __forceinline__ void each(Visit visit) const {
#pragma unroll
    for (int j = 0; j < kSize; ++j) {
      if (unsigned(first + j * step) < unsigned(width)) visit(j, first + j * step);
    }
  }
};

// One part of one row of an operand.
template <class C>
class Strip {
  static constexpr int kSize = Run<C>::kSize, kPack = Pack<C>::kSize, kPacks = kSize / kPack;
  static constexpr bool kSingle = sizeof(C) == 4;

 public:
  // A run as it came from memory. Nothing waits for it before `widened`.
  struct Loaded {
    Pack<C> packs[kPacks];
    bool paired;  // half precision, two to a word of the first pack; otherwise one to a word
  };

  __device__ Strip(const Operand& operand, int64_t row, int64_t first)
      : dtype_(operand.dtype),
        stride_(operand.layout.class_stride),
        data_(static_cast<char*>(operand.data)) {
    data_ += (operand.layout.offset(row) + first * stride_) * size();
  }

  // Calls visit(run) for this thread's runs. Packed ones are aligned in this strip.
  template <class Visit>
  __device__ __forceinline__ void each_run(const Share& share, bool packed, Visit visit) const {
    const int past = unsigned(reinterpret_cast<uintptr_t>(data_)) / size() % kSize;
    Run<C> run{packed ? share.lane * kSize - past : share.lane, packed ? 1 : share.group,
               share.width};
#pragma unroll 1
    for (; run.first < run.width; run.first += kSize * share.group) visit(run);
  }

  __device__ __forceinline__ Loaded load(const Run<C>& run) const {
    Loaded loaded{};
    if (is_aligned(run)) {
      const C* from = reinterpret_cast<const C*>(data_ + run.first * size());
      loaded.packs[0] = Pack<C>::load(from), loaded.paired = is_half();
      if (kPacks > 1 && !is_half()) loaded.packs[kPacks - 1] = Pack<C>::load(from + kPack);
    } else if (is_half()) {
      run.each([&](int j, int k) { loaded.packs[j / 4].word[j % 4] = *at<uint16_t>(k); });
    } else {
      run.each([&](int j, int k) { loaded.packs[j / kPack].set(j % kPack, *at<C>(k)); });
    }
    return loaded;
  }

  __device__ __forceinline__ void widened(const Loaded& loaded, C (&values)[kSize]) const {
#pragma unroll
    for (int j = 0; j < kSize; ++j) {
      values[j] = loaded.packs[j / kPack].at(j % kPack);
      if (!is_half()) continue;
      values[j] = from_half(loaded.paired ? loaded.packs[0].word[j / 2] >> j % 2 * 16
                                          : loaded.packs[j / 4].word[j % 4]);
    }
  }

  __device__ __forceinline__ void store(const Run<C>& run, const C (&values)[kSize]) const {
    Pack<C> packs[kPacks] = {};
#pragma unroll
    for (int j = 0; j < kSize; ++j) packs[j / kPack].set(j % kPack, values[j]);
    if (is_half()) {
#pragma unroll
      for (int j = 0; j < kSize; j += 2) packs[0].word[j / 2] = to_halves(values[j], values[j + 1]);
    }
    if (is_aligned(run)) {
      C* to = reinterpret_cast<C*>(data_ + run.first * size());
      packs[0].store(to);
      if (kPacks > 1 && !is_half()) packs[kPacks - 1].store(to + kPack);
    } else if (is_half()) {
      run.each(
          [&](int j, int k) { *at<uint16_t>(k) = uint16_t(packs[0].word[j / 2] >> j % 2 * 16); });
    } else {
      run.each([&](int j, int k) { *at<C>(k) = values[j]; });
    }
  }

  __device__ C get(int64_t k) const { return is_half() ? from_half(*at<uint16_t>(k)) : *at<C>(k); }

  __device__ void set(int64_t k, C value) const {
    if (is_half()) {
      *at<uint16_t>(k) = uint16_t(to_halves(value, 0));
    } else {
      *at<C>(k) = value;
    }
  }

 private:
  __device__ bool is_half() const { return kSingle && dtype_ != Dtype::kFloat32; }
  __device__ int size() const { return is_half() ? 2 : sizeof(C); }

  template <class T>
  __device__ T* at(int64_t k) const {
    return reinterpret_cast<T*>(data_) + k * stride_;
  }

  __device__ bool is_aligned(const Run<C>& run) const {
    return stride_ == 1 && run.is_whole() &&
           (reinterpret_cast<uintptr_t>(data_) + run.first * size()) % kPackBytes == 0;
  }

  __device__ float from_half(uint32_t bits) const {
    return dtype_ == Dtype::kBFloat16 ? widen(BFloat16{uint16_t(bits)})
                                      : widen(Float16{uint16_t(bits)});
  }

  __device__ uint32_t to_halves(C low, C high) const {
    return dtype_ == Dtype::kBFloat16 ? narrow_pair(float(low), float(high), BFloat16{})
                                      : narrow_pair(float(low), float(high), Float16{});
  }

  Dtype dtype_;
  int64_t stride_;
  char* data_;
};

}  // namespace reject_ops::cuda
