#include "cpu/backend.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

#include <algorithm>
#include <utility>

#include "core/dispatch.h"

namespace reject_ops::cpu {
namespace {

using NamedKernels = std::vector<std::pair<std::string, const Kernels*>>;

const NamedKernels& usable_kernels() {
  static const NamedKernels usable = [] {
    NamedKernels found;
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
      found.emplace_back("avx512", &avx512);
    }
    // Every processor with AVX2 and FMA has F16C.
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
      found.emplace_back("avx2", &avx2);
    }
#endif
#if defined(__ARM_NEON)
    found.emplace_back("neon", &baseline);
#else
    found.emplace_back("baseline", &baseline);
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
void parallel_for([[maybe_unused]] int threads, int64_t tasks, Task task) {
#ifdef _OPENMP
#pragma omp parallel num_threads(threads) if (threads > 1 && tasks > 1)
#endif
  {
    [[maybe_unused]] FlushDenormals flush;
#ifdef _OPENMP
#pragma omp for schedule(static) nowait
#endif
    for (int64_t i = 0; i < tasks; ++i) task(i);
  }
}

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

  int64_t tiles, parts, part_width;

 private:
  static constexpr int64_t kTileElements = 1 << 15, kParallelElements = 1 << 15;
  static constexpr int64_t kRowOverhead = 32;  // a row's fixed cost, in logits

  int64_t classes_, run_, elements_, tile_rows_, tiles_per_run_;
};

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const auto& entry : usable_kernels()) names.push_back(entry.first);
  return names;
}

Backend::Backend(const Args& args)
    : threads_(std::get<0>(args)), kernels_(*usable_kernels().at(std::get<1>(args)).second) {}

// Calls `finish(index)` once a tile's statistics are complete and still in cache.
template <class Finish>
void Backend::reduce(const Plan& plan, const Logits& logits, const Labels& labels,
                     const Table& table, Finish finish) const {
  std::vector<double> scratch;
  if (plan.parts > 1) {
    scratch.resize(plan.parts * kLabel * logits.rows);
    int64_t part_bytes = kLabel * logits.rows * (logits.dtype == Dtype::kFloat64 ? 8 : 4);
    parallel_for(plan.threads(threads_), plan.tiles * plan.parts, [&](int64_t task) {
      int64_t part = task % plan.parts;
      kernels_.reduce(logits, labels, plan.tile(task / plan.parts, part),
                      {reinterpret_cast<char*>(scratch.data()) + part * part_bytes, logits.rows});
    });
  }
  parallel_for(plan.threads(threads_), plan.tiles, [&](int64_t index) {
    Tile tile = plan.tile(index);
    if (plan.parts > 1) {
      kernels_.merge(logits, tile, {scratch.data(), logits.rows}, plan.part_width, table);
    } else {
      kernels_.reduce(logits, labels, tile, table);
    }
    kernels_.pick(logits, labels, tile, table);
    finish(index);
  });
}

void Backend::reduce(const Logits& logits, const Labels& labels, const Table& table) const {
  reduce(Plan(logits.layout, logits.rows, logits.classes), logits, labels, table, [](int64_t) {});
}

bool Backend::forward(const Logits* logits, const Labels& labels, const Table& table, Dtype dtype,
                      const Objective& objective, const Losses& losses) const {
  Plan plan = logits ? Plan(logits->layout, logits->rows, logits->classes) : Plan(table.rows);
  std::vector<Totals> totals(plan.tiles);
  auto phi = [&](int64_t index) {
    totals[index] = kernels_.phi(dtype, objective, labels, plan.tile(index), table,
                                 losses.per_row ? losses.data : nullptr);
  };
  if (logits) {
    reduce(plan, *logits, labels, table, phi);
  } else {
    parallel_for(plan.threads(threads_), plan.tiles, phi);
  }

  Totals sum{0, 0, true};
  for (const Totals& tile : totals) {
    sum = {sum.loss + tile.loss, sum.weight + tile.weight, sum.valid && tile.valid};
  }
  with_compute_type(dtype,
                    [&](auto compute) { losses.finish<decltype(compute)>(sum.loss, sum.weight); });
  return sum.valid;
}

void Backend::expand(const Logits& logits, const Labels& labels, const Table& table,
                     const Gradient& gradient) const {
  Plan plan(logits.layout, logits.rows, logits.classes);
  parallel_for(plan.threads(threads_), plan.tiles * plan.parts, [&](int64_t task) {
    kernels_.expand(logits, labels, plan.tile(task / plan.parts, task % plan.parts), table,
                    gradient);
  });
}

}  // namespace reject_ops::cpu
