#include <pybind11/functional.h>

#include "core/bindings.h"
#include "cuda/backend.h"

PYBIND11_MODULE(_cuda, module) {
  reject_ops::bindings::define<reject_ops::cuda::Backend>(module);
  module.def("probe", &reject_ops::cuda::probe);
}
