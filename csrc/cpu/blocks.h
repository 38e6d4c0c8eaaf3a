// Moves blocks of a tile between an operand and the first-level cache, where they are vectors of
// the compute type. Only this code is compiled for each stored type and layout.
#pragma once

#include "core/soft_target.h"
#include "cpu/kernels.h"
#include "cpu/memory.h"

namespace reject_ops::cpu {
namespace {

constexpr int kBlockAlong = 64, kBlockAcross = 16;  // the most vectors in a block

// Classes of one row, or one vector for each class with a row in each lane.
struct Block {
  int64_t row, rows;  // counted from the start of the tile
  int64_t first;
  int classes;
  bool across;
};

template <class C>
struct Buffer {
  alignas(kVectorBytes) C data[kBlockAlong * Simd<C>::kLanes];
};

// Of a block in the cache, with its padding.
template <class C>
REJECT_INLINE int elements(const Block& block) {
  constexpr int kLanes = Simd<C>::kLanes;
  return (block.across ? block.classes : (block.classes + kLanes - 1) / kLanes) * kLanes;
}

template <class C>
class Blocks {
  using Math = Simd<C>;
  using V = typename Math::Value;
  static constexpr int kLanes = Math::kLanes;
  static_assert(kBlockAcross % kLanes == 0);

 public:
  Blocks(const Operand& operand, const Tile& tile)
      : data_(operand.data),
        dtype_(operand.dtype),
        extent_(operand.extent),
        size_(operand.dtype <= Dtype::kFloat64 ? sizeof(C) : 2),
        origin_(operand.layout.offset(tile.first)),
        row_stride_(operand.layout.stride[0]),
        class_stride_(operand.layout.class_stride) {}

  explicit operator bool() const { return data_; }

  // The block where it lies, if it needs no change, or else in `buffer`. A row's last vector is
  // filled with `padding`, and the lanes of missing rows with 0.
  REJECT_INLINE const C* read(const Block& block, C* buffer, C padding = 0) const {
    if (is_ready(block)) return static_cast<const C*>(data_) + offset(block);
    copy_in(block, buffer, padding);
    return buffer;
  }

  // Where to put what `write` will be given.
  REJECT_INLINE C* place(const Block& block, C* buffer) const {
    return is_ready(block) ? static_cast<C*>(data_) + offset(block) : buffer;
  }

  REJECT_INLINE void write(const Block& block, const C* values) const {
    if (!is_ready(block)) copy_out(block, values);
  }

  // One column of each of the tile's first rows; 0 where the column is negative.
  void gather(const int64_t* columns, int64_t rows, C* out) const {
    with_stored([&](auto stored) {
      using Stored = decltype(stored);
      const Stored* from = static_cast<const Stored*>(data_) + origin_;
      Stored picked[kTileRows];
      for (int64_t i = 0; i < rows; ++i) {
        picked[i] = columns[i] < 0 ? Stored{} : from[i * row_stride_ + columns[i] * class_stride_];
      }
      for (int64_t i = 0; i < rows; i += kLanes) {
        Memory<C>::store(out + i, Memory<Stored>::load(picked + i, rows - i), rows - i);
      }
    });
  }

  // Prefetches, at each element of a block, what a later block will hold there.
  struct Ahead {
    const char* start;
    int64_t step;
    REJECT_INLINE void operator()(int element) const {
      prefetch(start, element * step + kPrefetchBytes);
    }
  };

  REJECT_INLINE Ahead ahead(const Block& block) const {
    return {static_cast<const char*>(data_) + offset(block) * size_, size_};
  }

 private:
  REJECT_INLINE int64_t offset(const Block& block) const {
    return origin_ + block.row * row_stride_ + block.first * class_stride_;
  }

  REJECT_INLINE bool is_ready(const Block& block) const {
    return size_ == sizeof(C) && !block.across && class_stride_ == 1 && block.classes % kLanes == 0;
  }

  template <class Body>
  REJECT_INLINE void with_stored(Body body) const {
    if constexpr (sizeof(C) == 4) {
      if (dtype_ == Dtype::kBFloat16) return body(BFloat16{});
      if (dtype_ == Dtype::kFloat16) return body(Float16{});
    }
    body(C{});
  }

  __attribute__((noinline)) void copy_in(const Block block, C* buffer, C padding) const {
    with_stored([&](auto stored) {
      using Stored = decltype(stored);
      using In = Memory<Stored>;
      const Stored* from = static_cast<const Stored*>(data_) + offset(block);
      const Stored* end = static_cast<const Stored*>(data_) + extent_;
      const int64_t row_stride = row_stride_, class_stride = class_stride_;
      int k = 0;
      if (!block.across) {
        for (; class_stride == 1 && k + kLanes <= block.classes; k += kLanes) {
          Memory<C>::store(buffer + k, In::load(from + k));
        }
        for (; k < block.classes; k += kLanes) {
          const V v = In::peek(from + k * class_stride, block.classes - k, class_stride, end);
          Memory<C>::store(buffer + k,
                           Math::iota() < C(block.classes - k) ? v : Math::splat(padding));
        }
        return;
      }
      for (; class_stride == 1 && k + 1 < block.classes; k += kLanes) {
        V square[kLanes];
        for (int j = 0; j < kLanes; ++j) {
          prefetch(from, (4 * kLanes + j) * row_stride * int64_t(sizeof(Stored)));
          square[j] =
              j < block.rows ? In::peek(from + j * row_stride + k, block.classes - k, 1, end) : V{};
        }
        Math::transpose(square);
        std::memcpy(buffer + k * kLanes, square, sizeof square);
      }
      for (; k < block.classes; ++k) {
        prefetch(from, (kBlockAcross + k) * class_stride * int64_t(sizeof(Stored)));
        Memory<C>::store(buffer + k * kLanes,
                         In::load(from + k * class_stride, block.rows, row_stride));
      }
    });
  }

  __attribute__((noinline)) void copy_out(const Block block, const C* values) const {
    with_stored([&](auto stored) {
      using Stored = decltype(stored);
      using Out = Memory<Stored>;
      Stored* to = static_cast<Stored*>(data_) + offset(block);
      const int64_t row_stride = row_stride_, class_stride = class_stride_;
      int k = 0;
      if (!block.across) {
        for (; class_stride == 1 && k + kLanes <= block.classes; k += kLanes) {
          Out::store(to + k, Memory<C>::load(values + k));
        }
        for (; k < block.classes; k += kLanes) {
          Out::store(to + k * class_stride, Memory<C>::load(values + k), block.classes - k,
                     class_stride);
        }
        return;
      }
      // The last square overlaps the one before it, so that it too is whole.
      for (; class_stride == 1 && block.classes >= kLanes && k < block.classes; k += kLanes) {
        const int first = int(smaller(k, block.classes - kLanes));
        V square[kLanes];
        std::memcpy(square, values + first * kLanes, sizeof square);
        Math::transpose(square);
        for (int j = 0; j < block.rows; ++j) Out::store(to + j * row_stride + first, square[j]);
      }
      for (; k < block.classes; ++k) {
        Out::store(to + k * class_stride, Memory<C>::load(values + k * kLanes), block.rows,
                   row_stride);
      }
    });
  }

  void* const data_;
  const Dtype dtype_;
  const int64_t extent_, size_, origin_, row_stride_, class_stride_;
};

}  // namespace
}  // namespace reject_ops::cpu
