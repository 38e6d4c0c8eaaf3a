#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>
#ifdef __GLIBC__
#include <malloc.h>
#endif

#include <cstdio>

#include "core/bindings.h"
#include "cpu/backend.h"
#include "cpu/openmp.h"

namespace {

// Faulting in a fresh gradient 4 KiB at a time costs several times the arithmetic.
void advise_huge_pages([[maybe_unused]] std::uintptr_t address, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  std::uintptr_t start = address - address % sysconf(_SC_PAGESIZE);
  madvise(reinterpret_cast<void*>(start), address + bytes - start, MADV_HUGEPAGE);
#endif
}

// These two serve reject_ops/_kernels/heap.py. Without /proc, the process never seems to grow.
int64_t resident_bytes() {
  long long mapped = 0, resident = 0;
  if (FILE* file = std::fopen("/proc/self/statm", "r")) {
    if (std::fscanf(file, "%lld %lld", &mapped, &resident) != 2) resident = 0;
    std::fclose(file);
  }
  return resident * sysconf(_SC_PAGESIZE);
}

void trim_heap() {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

using namespace reject_ops::bindings;
using reject_ops::cpu::Backend;

// A look-up by handle searches only that library and its dependencies, so it finds PyTorch's
// runtime even where another package has loaded its own.
bool borrow_openmp() {
  py::object torch = py::module_::import("sys").attr("modules").attr("get")("torch._C");
  if (torch.is_none()) return false;
  const auto path = py::module_::import("os").attr("fsencode")(torch.attr("__file__"));
  void* library = dlopen(path.cast<std::string>().c_str(), RTLD_LAZY | RTLD_NOLOAD);
  auto find = [&](auto& function, const char* name) {
    function = reinterpret_cast<std::decay_t<decltype(function)>>(dlsym(library, name));
    return function != nullptr;
  };
  auto& openmp = reject_ops::cpu::openmp;
  return library && find(openmp.thread, "omp_get_thread_num") &&
         find(openmp.team_size, "omp_get_num_threads") && find(openmp.parallel, "GOMP_parallel");
}

bool one_read(const Backend::Args& backend, const LogitsArgs& input, const LabelsArgs& target,
              const ObjectiveArgs& goal, const LossesArgs& out,
              const std::optional<GradientArgs>& early) {
  return Backend(backend).one_read(early ? logits(input, std::get<1>(*early)) : logits(input),
                                   labels(target), objective(goal), losses(out),
                                   early ? gradient(*early, input) : reject_ops::Gradient{});
}

bool decide(const Backend::Args& backend, const LogitsArgs& input, const PerRowArgs& reject,
            int rule, Address label, Address rejected, Address margin) {
  return Backend(backend).decide(logits(input), per_row(reject), reject_ops::cpu::Rule(rule),
                                 {static_cast<int64_t*>(pointer(label)),
                                  static_cast<bool*>(pointer(rejected)), pointer(margin)});
}

// address, dtype, rows, columns, stride
using MatrixArgs = std::tuple<Address, int, int64_t, int64_t, int64_t>;
// columns, values, rows, slots, drawn
using PicksArgs = std::tuple<Address, Address, int64_t, int64_t, int64_t>;
// shift, rate, fewest, position
using ChancesArgs = std::tuple<Address, Address, int64_t, Address>;

reject_ops::cpu::Matrix matrix(const MatrixArgs& args) {
  const auto& [data, dtype, rows, columns, stride] = args;
  return {pointer(data), reject_ops::Dtype(dtype), rows, columns, stride};
}

reject_ops::cpu::Picks picks(const PicksArgs& args) {
  const auto& [columns, values, rows, slots, drawn] = args;
  return {static_cast<int32_t*>(pointer(columns)), pointer(values), rows, slots, drawn};
}

void sample(const Backend::Args& backend, const LogitsArgs& input, const LabelsArgs& target,
            const ChancesArgs& chances, const PicksArgs& out, int64_t first_column) {
  const auto& [shift, rate, fewest, position] = chances;
  Backend(backend).sample(
      logits(input), labels(target),
      {pointer(shift), pointer(rate), fewest, static_cast<int64_t*>(pointer(position))}, picks(out),
      first_column);
}

void gather(const Backend::Args& backend, const PicksArgs& sparse, const MatrixArgs& source,
            const MatrixArgs& sums) {
  Backend(backend).gather(picks(sparse), matrix(source), matrix(sums));
}

void scatter(const Backend::Args& backend, const PicksArgs& sparse, const MatrixArgs& source,
             Address common, int64_t sharing, const MatrixArgs& out) {
  Backend(backend).scatter(picks(sparse), matrix(source), pointer(common), sharing, matrix(out));
}

void multiply(const Backend::Args& backend, const MatrixArgs& hidden, const MatrixArgs& weight,
              Address bias, const MatrixArgs& out) {
  if (matrix(hidden).rows > reject_ops::cpu::kFewRows) throw std::invalid_argument("too many rows");
  Backend(backend).multiply(matrix(hidden), matrix(weight), pointer(bias), matrix(out));
}

}  // namespace

PYBIND11_MODULE(_cpu, module) {
  define<Backend>(module);
  module.def("one_read", &one_read, py::call_guard<py::gil_scoped_release>());
  module.def("decide", &decide, py::call_guard<py::gil_scoped_release>());
  module.def("sample", &sample, py::call_guard<py::gil_scoped_release>());
  module.def("gather", &gather, py::call_guard<py::gil_scoped_release>());
  module.def("scatter", &scatter, py::call_guard<py::gil_scoped_release>());
  module.def("multiply", &multiply, py::call_guard<py::gil_scoped_release>());
  module.def("instruction_sets", &reject_ops::cpu::instruction_sets);
  module.def("resident_bytes", resident_bytes);
  module.def("trim_heap", trim_heap);
  module.def("advise_huge_pages", &advise_huge_pages);
  module.attr("threaded") = borrow_openmp();
}
