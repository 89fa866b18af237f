// tilewise._core. Its Python types are in tilewise/_core.pyi.
#include <nanobind/nanobind.h>

#include <cstdint>
#include <exception>

#include "call.h"
#include "cpu/cpu.h"
#include "cuda/backend.h"
#include "functions.h"
#include "library.h"
#include "tilewise/attention.h"
#include "tilewise/info.h"

namespace tilewise::python {
namespace {

// nanobind turns the rest into RuntimeError, and std::bad_alloc into MemoryError.
void translate_error(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const ValueError& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  } catch (const TypeError& error) {
    PyErr_SetString(PyExc_TypeError, error.what());
  } catch (const UnsupportedError& error) {
    PyErr_SetString(PyExc_NotImplementedError, error.what());
  }
}

// The whole of a common call that wants only `out`, for the sake of host time. Any other call is
// left to Python, and gets its route back.
nb::object attend_or_route(const Torch& torch, nb::handle q, nb::handle k, nb::handle v,
                           const nb::tuple& options) {
  const Route route = torch.route(nb::make_tuple(q, k, v), options);
  nb::object out = route == Route::kDirect ? torch.new_common_output(q, v) : nb::none();
  if (out.is_none()) return nb::int_(static_cast<int>(route));
  forward(torch, nb::make_tuple(q, k, v, out, nb::none(), nb::none()), options, nb::none(),
          nb::none());
  return out;
}

// Ctrl-C, and any other signal whose handler raises, ends a long CPU call. Python runs handlers on
// its main thread alone, so other threads leave the GIL be.
void let_signals_interrupt() {
  static const auto kMainThread = nb::cast<std::uint64_t>(
      nb::module_::import_("threading").attr("main_thread")().attr("ident"));
  cpu::set_interrupt_check([] {
    if (PyThread_get_thread_ident() != kMainThread) return;
    const nb::gil_scoped_acquire locked;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  });
}

nb::dict facts_by_topic() {
  nb::dict facts;
  for (const Fact& fact : describe_system()) facts[fact.topic.c_str()] = fact.text.c_str();
  return facts;
}

void define(nb::module_& module) {
  nb::set_leak_warnings(false);  // PyTorch keeps operators, and what they refer to, past exit.
  nb::register_exception_translator(translate_error);
  let_signals_interrupt();

  nb::class_<Functions>(module, "Functions").def(nb::new_(&make_functions));
  nb::class_<Library>(module, "Library")
      .def("forward", forward, nb::arg(), nb::arg(), nb::arg() = nb::none(), nb::arg() = nb::none())
      .def("backward", backward, nb::arg(), nb::arg(), nb::arg() = nb::none())
      .def("merge", merge_partials);
  nb::class_<Capsules, Library>(module, "Capsules").def(nb::init<std::uintptr_t, nb::callable>());
  nb::class_<Torch, Library>(module, "Torch")
      .def(nb::init<nb::handle>())
      .def("attend_or_route", attend_or_route, nb::arg().none(), nb::arg().none(), nb::arg().none(),
           nb::arg())
      .def("route", [](const Torch& torch, const nb::tuple& tensors, const nb::tuple& options) {
        return static_cast<int>(torch.route(tensors, options));
      });
  module.attr("DIRECT") = static_cast<int>(Route::kDirect);
  module.attr("AUTOGRAD") = static_cast<int>(Route::kAutograd);
  module.attr("DISPATCHER") = static_cast<int>(Route::kDispatcher);

  module.def("version", version).def("describe_system", facts_by_topic);
  module.def("wait_for_default_stream", cuda::wait_for_default_stream,
             nb::call_guard<nb::gil_scoped_release>());
  module.def("check_device_errors", check_device_errors,
             "Raise the ValueError for bad indices that a finished GPU call has found.");
}

}  // namespace
}  // namespace tilewise::python

NB_MODULE(_core, module) { tilewise::python::define(module); }
