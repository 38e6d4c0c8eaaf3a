#include "cpu/backend.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

#include <algorithm>
#include <atomic>
#include <memory>
#include <utility>

#include "core/dispatch.h"
#include "cpu/decide.h"
#include "cpu/openmp.h"
#include "cpu/sparse.h"

namespace reject_ops::cpu {
namespace {

struct InstructionSet {
  std::string name;
  const Kernels& kernels;
  const SoftKernels& soft;
};
using NamedKernels = std::vector<InstructionSet>;

const NamedKernels& usable_kernels() {
  static const NamedKernels usable = [] {
    NamedKernels found;
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
      found.push_back({"avx512", avx512, soft::avx512});
    }
    // Every processor with AVX2 and FMA has F16C.
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
      found.push_back({"avx2", avx2, soft::avx2});
    }
#endif
#if defined(__ARM_NEON)
    found.push_back({"neon", baseline, soft::baseline});
#else
    found.push_back({"baseline", baseline, soft::baseline});
#endif
    return found;
  }();
  return usable;
}

// Widely spread logits have denormal probabilities, and x86 takes up to a hundred cycles over each.
// While this lives, results below the compute type's smallest normal number become 0.
#if defined(__x86_64__)
struct FlushDenormals {
  const unsigned saved = _mm_getcsr();
  FlushDenormals() { _mm_setcsr(saved | _MM_FLUSH_ZERO_ON); }
  ~FlushDenormals() { _mm_setcsr(saved); }
};
#else
struct FlushDenormals {};
#endif

template <class Task>
void parallel_for(int threads, int64_t tasks, Task task) {
  on_team(tasks > 1 ? threads : 1, [&](int thread, int team_size) {
    [[maybe_unused]] FlushDenormals flush;
    const int64_t end = ceil_div(tasks * (thread + 1), team_size);
    for (int64_t i = ceil_div(tasks * thread, team_size); i < end; ++i) task(i);
  });
}

// For tasks of uneven size: each thread takes the next that is free.
template <class Task>
void parallel_queue(int threads, int64_t tasks, Task task) {
  std::atomic<int64_t> next{0};
  parallel_for(threads, smaller(threads, tasks), [&](int64_t) {
    for (int64_t i = next++; i < tasks; i = next++) task(i);
  });
}

// Adds up `of_tile(index)`, in an order that no thread count changes.
template <class OfTile>
Totals total(int threads, int64_t tiles, OfTile of_tile) {
  std::vector<Totals> totals(tiles);
  parallel_for(threads, tiles, [&](int64_t index) { totals[index] = of_tile(index); });
  Totals sum{0, 0, true};
  for (const Totals& tile : totals) {
    sum = {sum.loss + tile.loss, sum.weight + tile.weight, sum.valid && tile.valid};
  }
  return sum;
}

bool finish(const Losses& losses, Dtype dtype, const Totals& sum) {
  with_compute_type(dtype,
                    [&](auto compute) { losses.finish<decltype(compute)>(sum.loss, sum.weight); });
  return sum.valid;
}

int64_t counted_rows(const FewLabels& few) {
  int64_t count = 0;
  for (const int64_t* row = few.labels; row < few.labels + few.rows * few.slots; row += few.slots) {
    count +=
        std::any_of(row, row + few.slots, [&](int64_t label) { return label != few.ignore_index; });
  }
  return count;
}

// Room for the sums of each part of `rows` rows from `first`.
class Parts {
 public:
  Parts(const Logits& logits, int64_t count, int64_t first, int64_t rows, int64_t fields = kLabel)
      : scratch_(count > 1 ? count * fields * rows : 0),
        bytes_(fields * rows * (logits.dtype == Dtype::kFloat64 ? 8 : 4)),
        first_(first),
        rows_(rows) {}

  Table operator[](int64_t part) {
    return {reinterpret_cast<char*>(scratch_.data()) + part * bytes_, rows_, first_};
  }

 private:
  std::vector<double> scratch_;
  int64_t bytes_, first_, rows_;
};

}  // namespace

// Tiles are runs of rows; parts are ranges of classes. Both depend on the shape alone, so the
// order of every sum, and with it the result, is the same on any number of threads.
class Backend::Plan {
 public:
  Plan(const Layout& layout, int64_t rows, int64_t classes)
      : classes_(classes), run_(layout.size[0]), elements_(rows * (classes + kRowOverhead)) {
    bool across = lanes_are_rows(layout);
    part_width = across ? larger(1024, ceil_div(classes, 256)) : kTileElements;
    parts = larger(1, ceil_div(classes, part_width));
    tile_rows_ =
        across ? kTileRows : std::clamp<int64_t>(kTileElements / (classes + 1), 1, kTileRows);
    if (tile_rows_ > 16) tile_rows_ -= tile_rows_ % 16;
    tiles_per_run_ = ceil_div(run_, tile_rows_);
    tiles = rows == 0 ? 0 : rows / run_ * tiles_per_run_;
  }

  // For a table alone.
  explicit Plan(int64_t rows) : Plan({1, {rows}, {1}, 1}, rows, 0) {}

  Tile tile(int64_t index, int64_t part = 0) const {
    int64_t start = index % tiles_per_run_ * tile_rows_;
    return {index / tiles_per_run_ * run_ + start, smaller(tile_rows_, run_ - start),
            part * part_width, smaller(classes_, (part + 1) * part_width)};
  }

  int threads(int available) const { return elements_ < kParallelElements ? 1 : available; }

  // Whether whole tiles would leave threads idle, so that they should share the parts of each.
  bool shares_rows(int threads) const {
    return parts > 1 && tiles % threads && tiles < 8 * threads;
  }

  int64_t tiles, parts, part_width;

 private:
  static constexpr int64_t kTileElements = 1 << 15, kParallelElements = 1 << 15;
  static constexpr int64_t kRowOverhead = 32;  // a row's fixed cost, in logits

  int64_t classes_, run_, elements_, tile_rows_, tiles_per_run_;
};

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const auto& entry : usable_kernels()) names.push_back(entry.name);
  return names;
}

Backend::Backend(const Args& args)
    : threads_(std::get<0>(args)),
      kernels_(usable_kernels().at(std::get<1>(args)).kernels),
      soft_(usable_kernels().at(std::get<1>(args)).soft) {}

// Fills the table for a tile, from the logits or from the sums of its parts.
void Backend::complete(const Plan& plan, const Logits& logits, const Labels& labels,
                       const Tile& tile, const Table& parts, const Table& table) const {
  if (plan.parts > 1) {
    kernels_.merge(logits, tile, parts, plan.part_width, table);
  } else {
    kernels_.reduce(logits, labels, tile, table);
  }
  kernels_.pick(logits, labels, tile, table);
}

// Adds up `then(tile)`, called once the tile's statistics are complete and still in cache.
template <class Then>
Totals Backend::reduce(const Logits& logits, const Labels& labels, const Table& table,
                       Then then) const {
  const Plan plan(logits.layout, logits.rows, logits.classes);
  Parts parts(logits, plan.parts, 0, logits.rows);
  if (plan.parts > 1) {
    parallel_for(plan.threads(threads_), plan.tiles * plan.parts, [&](int64_t task) {
      int64_t part = task % plan.parts;
      kernels_.reduce(logits, labels, plan.tile(task / plan.parts, part), parts[part]);
    });
  }
  return total(plan.threads(threads_), plan.tiles, [&](int64_t index) {
    complete(plan, logits, labels, plan.tile(index), parts[0], table);
    return then(plan.tile(index));
  });
}

void Backend::reduce(const Logits& logits, const Labels& labels, const Table& table) const {
  reduce(logits, labels, table, [](const Tile&) { return Totals{}; });
}

bool Backend::forward(const Logits* logits, const Labels& labels, const Table& table, Dtype dtype,
                      const Objective& objective, const Losses& losses) const {
  auto phi = [&](const Tile& tile) {
    return kernels_.phi(dtype, objective, labels, tile, table,
                        losses.per_row ? losses.data : nullptr);
  };
  if (logits) return finish(losses, dtype, reduce(*logits, labels, table, phi));
  const Plan plan(table.rows);
  return finish(losses, dtype, total(plan.threads(threads_), plan.tiles, [&](int64_t index) {
                  return phi(plan.tile(index));
                }));
}

bool Backend::one_read(const Logits& logits, const Labels& labels, const Objective& objective,
                       Losses losses, Gradient gradient) const {
  const Plan plan(logits.layout, logits.rows, logits.classes);
  const int threads = plan.threads(threads_);
  alignas(double) char divisor[sizeof(double)];
  losses.divisor = divisor;
  gradient.divisor = {losses.mean ? divisor : nullptr, 0, 1};

  if (plan.shares_rows(threads)) {
    std::vector<double> fields((kTail + 1) * logits.rows);
    const Table table{fields.data(), logits.rows};
    if (!forward(&logits, labels, table, logits.dtype, objective, losses)) return false;
    if (gradient.data) expand(logits, labels, table, gradient);
    return true;
  }

  auto weigh = [&](int64_t index) {
    return kernels_.weigh(logits.dtype, objective, labels, plan.tile(index));
  };
  if (gradient.data && losses.mean) {
    finish(losses, logits.dtype, total(logits.rows < 1 << 14 ? 1 : threads, plan.tiles, weigh));
  }
  return finish(losses, logits.dtype, total(threads, plan.tiles, [&](int64_t index) {
                  const Tile tile = plan.tile(index);
                  constexpr int kSpacing =
                      kTileRows + 16;  // off a power of two, or fields share cache sets
                  alignas(64) double fields[(kTail + 1) * kSpacing];
                  const Table table{fields, kSpacing, tile.first};
                  Parts parts(logits, plan.parts, tile.first, tile.count);
                  for (int64_t part = 0; plan.parts > 1 && part < plan.parts; ++part) {
                    kernels_.reduce(logits, labels, plan.tile(index, part), parts[part]);
                  }
                  complete(plan, logits, labels, tile, parts[0], table);
                  const Totals totals = kernels_.phi(logits.dtype, objective, labels, tile, table,
                                                     losses.per_row ? losses.data : nullptr);
                  // Last part first, which is the likeliest to be in cache.
                  for (int64_t part = plan.parts; gradient.data && totals.valid && part-- > 0;) {
                    kernels_.expand(logits, labels, plan.tile(index, part), table, gradient);
                  }
                  return totals;
                }));
}

bool Backend::soft_forward(const SoftProblem& problem, const Table& table, const Losses& losses,
                           const Gradient& gradient) const {
  const Logits& logits = problem.logits;
  const bool few = problem.has_few_labels();
  const Labels pivots = problem.few.pivots();
  const Plan plan(logits.layout, logits.rows, logits.classes);
  const int threads = plan.threads(threads_);
  Parts parts(logits, plan.parts, 0, logits.rows, few ? int{kLabel} : kProbabilityFields);
  std::atomic<bool> valid{true};

  auto pick = [&](int64_t index) {
    if (few && !soft_.pick(problem, plan.tile(index), table)) valid = false;
  };
  auto reduce_part = [&](int64_t index, int64_t part) {
    const Table sums = plan.parts > 1 ? parts[part] : table;
    if (few) return kernels_.reduce(logits, pivots, plan.tile(index, part), sums);
    if (!soft_.reduce(problem, plan.tile(index, part), sums)) valid = false;
  };
  auto phi = [&](int64_t index) {
    const Tile tile = plan.tile(index);
    if (few && plan.parts > 1) kernels_.merge(logits, tile, parts[0], plan.part_width, table);
    if (few) kernels_.pick(logits, pivots, tile, table);
    if (!few) soft_.merge(problem, tile, parts[0], plan.part_width, table);
    return soft_.phi(problem, tile, table, losses.per_row ? losses.data : nullptr);
  };

  if (plan.shares_rows(threads)) {
    parallel_for(1, plan.tiles, pick);
    parallel_for(threads, plan.tiles * plan.parts,
                 [&](int64_t task) { reduce_part(task / plan.parts, task % plan.parts); });
    if (!finish(losses, logits.dtype, total(1, plan.tiles, phi)) || !valid) return false;
    if (gradient.data) soft_expand(problem, table, gradient);
    return true;
  }
  if (gradient.data) {  // the divisor is needed before any loss is known
    const int64_t counted = few && losses.mean ? counted_rows(problem.few) : logits.rows;
    finish(losses, logits.dtype, {0, double(counted), true});
  }
  const Totals sum = total(threads, plan.tiles, [&](int64_t index) {
    pick(index);
    for (int64_t part = 0; part < plan.parts; ++part) reduce_part(index, part);
    const Totals totals = phi(index);
    for (int64_t part = plan.parts; gradient.data && totals.valid && part-- > 0;) {
      soft_expand(problem, plan.tile(index, part), table, gradient);
    }
    return totals;
  });
  return finish(losses, logits.dtype, sum) && valid;
}

void Backend::soft_expand(const SoftProblem& problem, const Tile& tile, const Table& table,
                          const Gradient& gradient) const {
  if (!problem.has_few_labels()) return soft_.expand(problem, tile, table, gradient);
  kernels_.expand(problem.logits, problem.few.pivots(), tile, table, gradient);
  soft_.put(problem, tile, table, gradient);
}

void Backend::soft_expand(const SoftProblem& problem, const Table& table,
                          const Gradient& gradient) const {
  const Plan plan(problem.logits.layout, problem.logits.rows, problem.logits.classes);
  parallel_for(plan.threads(threads_), plan.tiles * plan.parts, [&](int64_t task) {
    soft_expand(problem, plan.tile(task / plan.parts, task % plan.parts), table, gradient);
  });
}

bool Backend::decide(const Logits& logits, const PerRow& reject, Rule rule,
                     const Decisions& out) const {
  return with_compute_type(logits.dtype, [&](auto compute) {
    using C = decltype(compute);
    const std::unique_ptr<C[]> fields(new C[(kTail + logits.tail) * logits.rows]);
    const Table table{fields.get(), logits.rows};
    auto of_tile = [&](const Tile& tile) {
      return decide_tile<C>(table, logits.tail, tile, reject, rule, out);
    };
    return reduce(logits, {nullptr, -1, 0}, table, of_tile).valid;
  });
}

void Backend::expand(const Logits& logits, const Labels& labels, const Table& table,
                     const Gradient& gradient) const {
  Plan plan(logits.layout, logits.rows, logits.classes);
  parallel_for(plan.threads(threads_), plan.tiles * plan.parts, [&](int64_t task) {
    kernels_.expand(logits, labels, plan.tile(task / plan.parts, task % plan.parts), table,
                    gradient);
  });
}

void Backend::sample(const Logits& logits, const Labels& labels, const Chances& chances,
                     const Picks& picks, int64_t first_column) const {
  const Plan plan(logits.layout, logits.rows, logits.classes);
  parallel_for(plan.threads(threads_), logits.rows, [&](int64_t row) {
    if (!labels.ignored(row)) kernels_.sample(logits, labels, chances, picks, first_column, row);
  });
}

void Backend::gather(const Picks& picks, const Matrix& source, const Matrix& sums) const {
  // All rows take from one span of the source before the next, so it comes from memory once.
  constexpr int64_t kSpanElements = 1 << 20, kTaskRows = 16;
  const int64_t span = larger(256, kSpanElements / larger(source.columns, 1));
  with_compute_type(source.dtype, [&](auto compute) {
    using C = decltype(compute);
    for (int64_t begin = 0; begin < source.rows; begin += span) {
      const int64_t end = smaller(begin + span, source.rows);
      parallel_queue(threads_, ceil_div(picks.rows, kTaskRows), [&](int64_t task) {
        for (int64_t row = task * kTaskRows; row < smaller((task + 1) * kTaskRows, picks.rows);
             ++row) {
          for_runs(picks, row, begin, end, [&](int64_t slot, int64_t count) {
            kernels_.add_rows(source, picks.columns + slot, static_cast<C*>(picks.values) + slot,
                              count, static_cast<C*>(sums.data) + row * sums.stride);
          });
        }
      });
    }
  });
}

void Backend::scatter(const Picks& picks, const Matrix& source, const void* common, int64_t sharing,
                      const Matrix& out) const {
  // One thread makes each row of `out`, in the order of the source's rows.
  const int64_t span = larger(256, ceil_div(out.rows, larger(64, 8 * threads_)));
  with_compute_type(source.dtype, [&](auto compute) {
    using C = decltype(compute);
    parallel_queue(threads_, ceil_div(out.rows, span), [&](int64_t task) {
      const int64_t begin = task * span, end = smaller(begin + span, out.rows);
      const ByColumn<C> sorted(picks, begin, end);
      std::vector<C> sums(out.columns);
      for (int64_t row = begin; row < end; ++row) {
        if (row < sharing) {
          std::copy_n(static_cast<const C*>(common), out.columns, sums.begin());
        } else {
          std::fill(sums.begin(), sums.end(), 0);
        }
        const int64_t first = sorted.starts[row - begin];
        kernels_.add_rows(source, sorted.rows.data() + first, sorted.values.data() + first,
                          sorted.starts[row - begin + 1] - first, sums.data());
        kernels_.store_row(sums.data(), out, row);
      }
    });
  });
}

void Backend::multiply(const Matrix& hidden, const Matrix& weight, const void* bias,
                       const Matrix& out) const {
  const int threads = weight.rows * weight.columns < 1 << 16 ? 1 : threads_;
  parallel_for(threads, ceil_div(weight.rows, kProductClasses), [&](int64_t task) {
    kernels_.multiply(hidden, weight, bias, task * kProductClasses, out);
  });
}

}  // namespace reject_ops::cpu
