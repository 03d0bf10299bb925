// disen_ops._C. Importing it registers torch.ops.disen; the module itself describes the build.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "bindings/backends.h"

PYBIND11_MODULE(_C, module) {
  module.attr("compiler") = __VERSION__;
  module.attr("built_with_torch") = DISEN_TORCH_VERSION;
  module.def("available_isas", disen::available_isas);
  module.def("current_isa", disen::current_isa);
  module.def("has_fast_bf16", disen::has_fast_bf16);
  module.def("use_isa", disen::use_isa);
  module.def("load_cuda", disen::load_cuda);
  module.def("load_emulation", disen::load_emulation);
}
