// What the kernels are asked to do: plain structs that the CPU and CUDA code share.
#pragma once

#include <cstdint>

// Always inlined, so that no copy compiled for one instruction set is linked into another.
#ifdef __CUDACC__
#define REJECT_INLINE __host__ __device__ __forceinline__
#define REJECT_MATH __device__ __forceinline__
#else
#define REJECT_INLINE inline __attribute__((always_inline))
#define REJECT_MATH REJECT_INLINE
#endif

namespace reject_ops {

// These enums are mirrored in reject_ops/_core: dtypes.py, objective.py and table.py.
enum class Dtype { kFloat32, kFloat64, kBFloat16, kFloat16 };
enum class Phi { kCrossEntropy, kGeneralized, kSquared, kLeastSquares };

// What the reject logit means.
enum class Anchor {
  kNone,  // a logit like the others
  kOdds,  // an offset from the classes' logsumexp
  kChow,  // that, in a row of log-probabilities: GCE takes it to a power; smoothing skips reject
};

// What reduce gathers besides the maximum and the sum of exponentials.
enum class Moment {
  kNone,
  kExpSquared,    // sum of exp(u - shift)^2, without the label
  kSum,           // sum of u - shift, with the label
  kLogitSquares,  // sum of u^2, without the label; takes the place of the exponentials
  kExpPower,      // sum of exp(u - shift)^power, without the label
  // The rest have no derivative.
  kRunnersUp,    // sum of (u - shift) exp(u - shift); the label stays out of the maximum too
  kArgmax,       // first class that holds the maximum
  kArgmaxAlone,  // that, with the sum of |u| over unmasked classes in place of the exponentials
};

REJECT_INLINE constexpr bool is_argmax(Moment moment) { return moment >= Moment::kArgmax; }
REJECT_INLINE constexpr bool sums_extra(Moment moment) {
  return moment != Moment::kNone && !is_argmax(moment);
}

constexpr int kMaxRowDims = 4;

REJECT_INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
REJECT_INLINE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
REJECT_INLINE int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }

// Where the rows of a tensor lie, in elements. Dimension 0 is the innermost.
struct Layout {
  int dims;
  int64_t size[kMaxRowDims];
  int64_t stride[kMaxRowDims];
  int64_t class_stride;

  REJECT_INLINE int64_t offset(int64_t row) const {
    int64_t result = 0;
    for (int d = 0; d < kMaxRowDims && d < dims; ++d) {
      if (d + 1 == dims) return result + row * stride[d];
      result += row % size[d] * stride[d];
      row /= size[d];
    }
    return result;
  }
};

// A number for each row (stride 1), one for all rows (stride 0), or `constant` (no data).
// The data has the compute type: double for float64 logits, float otherwise.
struct PerRow {
  const void* data;
  int64_t stride;
  double constant;

  template <class C>
  REJECT_INLINE C at(int64_t row) const {
    return data ? static_cast<const C*>(data)[row * stride] : C(constant);
  }
};

// Each row holds `classes` class logits, then `tail` columns that reduce passes through.
struct Logits {
  const void* data;
  Dtype dtype;
  Layout layout;
  int64_t extent;  // elements from `data` to just past the last one
  int64_t rows, classes, tail;
  // A logit is softcap * tanh(scale * stored / softcap), or scale * stored when softcap is 0.
  PerRow scale;  // one number
  double softcap;
  Moment moment;
  PerRow power;  // one number, which is 1 but for Moment::kExpPower
};

struct Labels {
  const int64_t* target;  // one a row, or null: every row counts and none has a label
  int64_t ignore_index;
  int64_t first_class;  // the class of column 0, when the logits are a tile or a shard

  REJECT_INLINE bool ignored(int64_t row) const { return target && target[row] == ignore_index; }

  // The label's column, or -1 when it is not among these `classes` columns.
  REJECT_INLINE int64_t column(int64_t row, int64_t classes) const {
    if (!target) return -1;
    uint64_t local = uint64_t(target[row]) - uint64_t(first_class);
    return local < uint64_t(classes) ? int64_t(local) : -1;
  }
};

// Everything below holds the compute type.

// A (field, row) matrix. Reduce fills it with statistics. Phi replaces each by the derivative of
// the row's loss with respect to it, keeping kShift, and expand reads that.
enum Field { kShift, kExpSum, kExtra, kLabel, kTail };

struct Table {
  void* data;
  int64_t rows;
  int64_t first = 0;  // the row that it starts at

  template <class C>
  REJECT_INLINE C* at(int64_t field, int64_t row) const {
    return static_cast<C*>(data) + field * rows + (row - first);
  }
};

struct Objective {
  Phi phi;
  int64_t classes;
  double smoothing;
  PerRow cost, q;
  const void* reject_logit;  // one a row, or null: it is the table's kTail field
  const void* class_weight;  // one a class, or null
  Anchor anchor;
  PerRow power;  // the logits'

  // 1 - cost. A constant is subtracted before it is rounded, which matters for a cost near 1.
  template <class C, class V>
  REJECT_INLINE V mass(V row_cost) const {
    return cost.data ? 1 - row_cost : C(1 - cost.constant) - V{};
  }
};

struct Losses {
  void* data;  // one number, or one a row
  bool per_row, mean;
  void* divisor;  // receives the sum of the rows' weights for a mean, and 1 otherwise

  template <class C>
  REJECT_INLINE void finish(double loss_sum, double weight_sum) const {
    *static_cast<C*>(divisor) = C(mean ? weight_sum : 1);
    if (!per_row) *static_cast<C*>(data) = C(mean ? loss_sum / weight_sum : loss_sum);
  }
};

// The gradient of the logits is upstream / divisor times that of the table's derivatives. It may
// take the logits' own place.
struct Gradient {
  void* data;
  Layout layout;  // same sizes as the logits'
  PerRow upstream, divisor;
  void* reject_logit = nullptr;  // receives that of the objective's own reject logit, or null
};

}  // namespace reject_ops
