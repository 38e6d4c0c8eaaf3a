// Moves blocks of a tile between an operand and the first-level cache, where they are vectors of
// the compute type. Only this code is compiled for each stored type and layout.
#pragma once

#include "core/soft_target.h"
#include "cpu/kernels.h"
#include "cpu/memory.h"

namespace reject_ops::cpu {
namespace {

constexpr int kBlockVectors = 64;
constexpr int kClassesAcross = 16;  // in a block whose lanes are rows

// Classes of one row. Or, across, groups of a vector of rows, each with a vector for every class.
struct Block {
  int64_t row, rows;  // counted from the start of the tile
  int64_t first;
  int classes;
  bool across;
};

// A transposed square may run past the block's end.
template <class C>
struct Buffer {
  alignas(kVectorBytes) C data[(kBlockVectors + Simd<C>::kLanes) * Simd<C>::kLanes];
};

// Some rows of a block in the cache, and where their elements lie, padding included.
struct Group {
  int64_t row, rows;
  int begin, end;
};

template <class C, class Visit>
REJECT_INLINE void each_group(const Block& block, Visit visit) {
  constexpr int kLanes = Simd<C>::kLanes;
  const int size = (block.across ? block.classes : (block.classes + kLanes - 1) / kLanes) * kLanes;
  for (int i = 0, begin = 0; i < block.rows; i += kLanes, begin += size) {
    visit(Group{block.row + i, smaller(block.rows - i, kLanes), begin, begin + size});
  }
}

template <class C>
REJECT_INLINE int elements(const Block& block) {
  int end = 0;
  each_group<C>(block, [&](const Group& group) { end = group.end; });
  return end;
}

template <class C>
class Blocks {
  using Math = Simd<C>;
  using V = typename Math::Value;
  static constexpr int kLanes = Math::kLanes;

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

  // Prefetches, at each element of a block, what a later block of the row will hold there.
  struct Ahead {
    const char* start;
    int64_t step;
    REJECT_INLINE void operator()(int element) const {
      prefetch(start, element * step + kPrefetchBytes);
    }
  };

  REJECT_INLINE Ahead ahead(const Block& block) const {
    return {static_cast<const char*>(data_) + offset(block) * size_, block.across ? 0 : size_};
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

  __attribute__((noinline)) void copy_in(const Block& block, C* buffer, C padding) const {
    with_stored([&](auto stored) {
      const auto* data = static_cast<const decltype(stored)*>(data_);
      if (block.across)
        return read_across(data + offset(block), data + extent_, int(block.rows), block.classes,
                           buffer);
      read_along(data + offset(block), data + extent_, block.classes, buffer, padding);
    });
  }

  __attribute__((noinline)) void copy_out(const Block& block, const C* values) const {
    with_stored([&](auto stored) {
      auto* to = static_cast<decltype(stored)*>(data_) + offset(block);
      block.across ? write_across(to, int(block.rows), block.classes, values)
                   : write_along(to, block.classes, values);
    });
  }

  template <class Stored>
  REJECT_INLINE void read_along(const Stored* from, const Stored* end, int classes, C* buffer,
                                C padding) const {
    const int64_t step = class_stride_;
    int k = 0;
    for (; step == 1 && k + kLanes <= classes; k += kLanes) {
      Memory<C>::store(buffer + k, Memory<Stored>::load(from + k));
    }
    for (; k < classes; k += kLanes) {
      const V v = Memory<Stored>::peek(from + k * step, classes - k, step, end);
      Memory<C>::store(buffer + k, Math::iota() < C(classes - k) ? v : Math::splat(padding));
    }
  }

  template <class Stored>
  REJECT_INLINE void write_along(Stored* to, int classes, const C* values) const {
    const int64_t step = class_stride_;
    int k = 0;
    for (; step == 1 && k + kLanes <= classes; k += kLanes) {
      Memory<Stored>::store(to + k, Memory<C>::load(values + k));
    }
    for (; k < classes; k += kLanes) {
      Memory<Stored>::store(to + k * step, Memory<C>::load(values + k), classes - k, step);
    }
  }

  // Whole groups of contiguous rows are transposed. The rest go a class at a time, which finishes
  // with each cache line at once.
  template <class Stored>
  REJECT_INLINE void read_across(const Stored* from, const Stored* end, int rows, int classes,
                                 C* buffer) const {
    const int64_t row_stride = row_stride_, step = class_stride_;
    const int64_t ahead = rows * row_stride * int64_t(sizeof(Stored));
    int done = 0;
    for (; step == 1 && classes > 1 && done + kLanes <= rows; done += kLanes) {
      if (end - from < (done + kLanes - 1) * row_stride + classes + kLanes) break;
      for (int k = 0; k < classes; k += kLanes) {
        V square[kLanes];
#pragma GCC unroll 16
        for (int j = 0; j < kLanes; ++j) {
          prefetch(from + (done + j) * row_stride + k, ahead);
          square[j] = Memory<Stored>::load(from + (done + j) * row_stride + k);
        }
        Math::transpose(square);
#pragma GCC unroll 16
        for (int j = 0; j < kLanes; ++j)
          Memory<C>::store(buffer + done * classes + (k + j) * kLanes, square[j]);
      }
    }
    for (int k = 0; k < classes && done < rows; ++k) {
      for (int i = done; i < rows; i += kLanes) {
        const Stored* at = from + k * step + i * row_stride;
        prefetch(at, 2 * ahead);
        Memory<C>::store(buffer + i * classes + k * kLanes,
                         Memory<Stored>::load(at, rows - i, row_stride));
      }
    }
  }

  template <class Stored>
  REJECT_INLINE void write_across(Stored* to, int rows, int classes, const C* values) const {
    const int64_t row_stride = row_stride_, step = class_stride_;
    int done = 0;
    for (; step == 1 && classes >= kLanes && done + kLanes <= rows; done += kLanes) {
      for (int k = 0; k < classes; k += kLanes) {
        const int first = int(smaller(k, classes - kLanes));  // the last square overlaps another
        V square[kLanes];
#pragma GCC unroll 16
        for (int j = 0; j < kLanes; ++j)
          square[j] = Memory<C>::load(values + done * classes + (first + j) * kLanes);
        Math::transpose(square);
#pragma GCC unroll 16
        for (int j = 0; j < kLanes; ++j)
          Memory<Stored>::store(to + (done + j) * row_stride + first, square[j]);
      }
    }
    for (int k = 0; k < classes && done < rows; ++k) {
      for (int i = done; i < rows; i += kLanes) {
        Memory<Stored>::store(to + k * step + i * row_stride,
                              Memory<C>::load(values + i * classes + k * kLanes), rows - i,
                              row_stride);
      }
    }
  }

  void* const data_;
  const Dtype dtype_;
  const int64_t extent_, size_, origin_, row_stride_, class_stride_;
};

}  // namespace
}  // namespace reject_ops::cpu
