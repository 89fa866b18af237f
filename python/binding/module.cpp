// tilewise._core. Its Python types are in tilewise/_core.pyi.
#include <nanobind/nanobind.h>
#include <nanobind/stl/vector.h>

#include <cstdint>
#include <exception>

#include "call.h"
#include "cpu/cpu.h"
#include "cuda/backend.h"
#include "eager.h"
#include "functions.h"
#include "library.h"
#include "tilewise/attention.h"
#include "tilewise/info.h"
#include "torch.h"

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

void define_libraries(nb::module_& module) {
  const nb::arg given;
  const auto any = nb::arg().none();
  nb::class_<Library>(module, "Library")
      .def(
          "forward",
          [](const Library& library, const nb::tuple& qkv, const nb::tuple& settings,
             int statistics, const nb::tuple& cache) {
            const Results results = forward(library, items_of(qkv), items_of(settings),
                                            static_cast<Statistics>(statistics), items_of(cache));
            return nb::make_tuple(results.out, results.lse, results.lse_residual);
          },
          given, given, given, nb::arg() = nb::tuple())
      .def(
          "backward",
          [](const Library& library, const nb::tuple& tensors, const nb::tuple& settings,
             const nb::tuple& wanted, const nb::tuple& targets, bool with_delta) {
            return backward(library, items_of(tensors), items_of(settings), items_of(wanted),
                            items_of(targets), with_delta);
          },
          given, given, given, nb::arg("targets") = nb::tuple(), nb::arg("with_delta") = false)
      .def("merge", merge_partials, any, any, any);
  nb::class_<Capsules, Library>(module, "Capsules")
      .def(nb::init<std::uintptr_t, nb::callable, nb::callable>());
}

void define_torch(nb::module_& module) {
  const nb::arg given;
  const auto any = nb::arg().none();
  nb::class_<Torch, Library>(module, "Torch")
      .def(nb::init<nb::handle, nb::callable>())
      .def("forward_and_save", forward_and_save)
      .def("with_seed", with_seed)
      .def("save",
           [](const Torch& torch, nb::handle context, const nb::tuple& inputs,
              const nb::tuple& outputs, const nb::tuple& given, const nb::tuple& settings) {
             const Results results{outputs[0], outputs[1], outputs[2]};
             context.attr("save_for_backward")(
                 *prepare_context(torch, context, items_of(inputs), results, given, settings));
           })
      .def("is_direct",
           [](const Torch& torch, const nb::tuple& tensors, const nb::tuple& settings) {
             return torch.route({items_of(tensors), items_of(settings)}) == Route::kDirect;
           });
  nb::class_<Eager>(module, "Eager")
      .def(nb::init<const Torch&, nb::callable, nb::callable>(), nb::keep_alive<1, 2>())
      .def("attend", &Eager::attend, given, given, any, given)
      .def("differentiate", &Eager::differentiate, given, any, nb::arg() = nb::none());
  // Unlike a Python function, one of ours is not given `self` when it is found in a class.
  module.def("as_method", [](const nb::callable& function) {
    return nb::steal(PyInstanceMethod_New(function.ptr()));
  });
}

void define(nb::module_& module) {
  nb::set_leak_warnings(false);  // PyTorch keeps operators, and what they refer to, past exit.
  nb::register_exception_translator(translate_error);
  let_signals_interrupt();

  nb::class_<Functions>(module, "Functions").def(nb::new_(&make_functions));
  define_libraries(module);
  define_torch(module);
  module.def("version", version).def("describe_system", facts_by_topic);
  module.def("wait_for_default_stream", cuda::wait_for_default_stream,
             nb::call_guard<nb::gil_scoped_release>());
  module.def("check_device_errors", check_device_errors,
             "Raise the ValueError for bad indices that a finished GPU call has found.");
}

}  // namespace
}  // namespace tilewise::python

NB_MODULE(_core, module) { tilewise::python::define(module); }
