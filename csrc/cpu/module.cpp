#include <sys/mman.h>
#include <unistd.h>

#include "core/bindings.h"
#include "cpu/backend.h"

namespace {

// Faulting in a fresh gradient 4 KiB at a time costs several times the arithmetic.
void advise_huge_pages([[maybe_unused]] std::uintptr_t address, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  std::uintptr_t start = address - address % sysconf(_SC_PAGESIZE);
  madvise(reinterpret_cast<void*>(start), address + bytes - start, MADV_HUGEPAGE);
#endif
}

using namespace reject_ops::bindings;
using reject_ops::cpu::Backend;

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

}  // namespace

PYBIND11_MODULE(_cpu, module) {
  define<Backend>(module);
  module.def("one_read", &one_read, py::call_guard<py::gil_scoped_release>());
  module.def("decide", &decide, py::call_guard<py::gil_scoped_release>());
  module.def("instruction_sets", &reject_ops::cpu::instruction_sets);
  module.def("advise_huge_pages", &advise_huge_pages);
#ifdef _OPENMP
  module.attr("threaded") = true;
#else
  module.attr("threaded") = false;
#endif
}
