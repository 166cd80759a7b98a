// The Python face of one back end. The build names it through NDSPARSE_MODULE.
#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "common/handler.h"
#include "cpu/runtime/direct_call.h"
#include "gpu/runtime/probe.h"

namespace nb = nanobind;

// The extra level expands `name` before NB_MODULE pastes it.
#define NDSPARSE_DEFINE_MODULE(name, variable) NB_MODULE(name, variable)

NDSPARSE_DEFINE_MODULE(NDSPARSE_MODULE, module) {
  module.attr("jaxlib_version") = nb::make_tuple(NDSPARSE_JAXLIB_VERSION);
#ifdef NDSPARSE_HAS_DEVICE_CODE
  module.def("probe_device", &ndsparse::gpu::ProbeDevice);
  module.def("read_from_device", &ndsparse::gpu::ReadFromDevice,
             nb::call_guard<nb::gil_scoped_release>());
#endif
#ifdef NDSPARSE_HAS_HOST_CODE
  module.def("call_directly", &ndsparse::cpu::CallDirectly,
             nb::call_guard<nb::gil_scoped_release>());
#endif
  module.def("build_info", &ndsparse::BuildInfo);
  module.def("handlers", [] {
    nb::dict capsules;
    for (const auto& [name, handler] : ndsparse::Handlers()) {
      capsules[name.c_str()] = nb::capsule(reinterpret_cast<void*>(handler));
    }
    return capsules;
  });
}
