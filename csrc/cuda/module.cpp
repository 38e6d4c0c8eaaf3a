#include <pybind11/functional.h>

#include "core/bindings.h"
#include "cuda/backend.h"

PYBIND11_MODULE(_cuda, module) {
  using reject_ops::cuda::Backend;
  namespace bindings = reject_ops::bindings;
  bindings::define<Backend>(module);
  module.def("probe", &reject_ops::cuda::probe);
  module.def("suits_one_read", [](const Backend::Args& backend, const bindings::LogitsArgs& input) {
    return Backend(backend).suits_one_read(bindings::logits(input));
  });
}
