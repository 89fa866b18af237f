#include "eager.h"

#include <cstddef>
#include <vector>

#include "arguments.h"
#include "call.h"

namespace tilewise::python {
namespace {

constexpr std::size_t kSavedCount = 6;  // q, k, v, out, lse and its residual.

// Places among the inputs of `apply`.
constexpr int kQInput = 2;
constexpr int kSinksInput = 5;

using Row = std::vector<PyObject*>;

// Borrows these objects, and has room for those of a call with a few tensors among its settings.
Row row_of(std::initializer_list<nb::handle> items) {
  Row row;
  row.reserve(12);
  for (const nb::handle item : items) row.push_back(item.ptr());
  return row;
}

nb::object call_with(nb::handle function, const Row& arguments) {
  PyObject* result =
      PyObject_Vectorcall(function.ptr(), arguments.data(), arguments.size(), nullptr);
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

nb::tuple mapped(const nb::tuple& items, const auto& replacement) {
  nb::tuple_builder result(items.size());
  for (std::size_t place = 0; place < items.size(); ++place)
    result.put(replacement(place, nb::handle(items[place])));
  return result.commit();
}

}  // namespace

nb::object Eager::attend(const nb::tuple& qkv, const nb::tuple& settings, nb::handle wants_lse,
                         nb::handle cache) const {
  const Route route = torch_.route({qkv, settings, cache});
  if (route == Route::kDispatcher || (route == Route::kAutograd && !cache.is_none()))
    return nb::none();
  const bool return_lse = is_truthy(wants_lse);
  if (route == Route::kDirect) {
    const nb::tuple results = forward(torch_, qkv, with_seed(torch_, settings, qkv[0]),
                                      return_lse ? Statistics::kLse : Statistics::kNone, cache);
    return nb::make_tuple(results[0], results[1]);
  }
  Row inputs = row_of({settings, nb::bool_(return_lse), qkv[0], qkv[1], qkv[2], settings[kSinks]});
  if (settings.size() > kFirstMask) inputs.push_back(settings[kBias].ptr());
  for (std::size_t place = kFirstCaptured; place < settings.size(); ++place)
    inputs.push_back(settings[place].ptr());
  nb::object results = call_with(apply_, inputs);
  if (return_lse) return results;
  return nb::make_tuple(results, nb::none());
}

nb::tuple Eager::differentiate(nb::handle context, nb::object grad_out, nb::handle grad_lse) const {
  const auto saved = nb::cast<nb::tuple>(context.attr("saved_tensors"));
  auto settings = nb::cast<nb::tuple>(context.attr("settings"));
  if (std::size_t next = kSavedCount; next < saved.size()) {
    settings = mapped(settings, [&](std::size_t /*place*/, nb::handle item) {
      return item.is(Py_Ellipsis) && next < saved.size() ? nb::handle(saved[next++]) : item;
    });
  }
  if (grad_out.is_none()) grad_out = nb::module_::import_("torch").attr("zeros_like")(saved[3]);
  const nb::handle residual = saved[5].is_none() ? nb::handle(Py_Ellipsis) : nb::handle(saved[5]);
  const nb::tuple given = nb::make_tuple(saved[0], saved[1], saved[2], saved[3], saved[4], residual,
                                         grad_out, grad_lse);
  const auto needs = nb::cast<nb::tuple>(context.attr("needs_input_grad"));
  const auto wanted =
      nb::steal<nb::tuple>(PyTuple_GetSlice(needs.ptr(), kSinksInput, PY_SSIZE_T_MAX));
  const nb::list gradients = torch_.route({given, settings}) == Route::kDirect
                                 ? backward(torch_, given, settings, wanted)
                                 : nb::cast<nb::list>(dispatch_backward_(given, settings, wanted));
  return mapped(needs, [&](std::size_t place, nb::handle /*need*/) -> nb::object {
    return place < kQInput ? nb::none() : nb::object(gradients[place - kQInput]);
  });
}

nb::tuple with_seed(const Torch& torch, const nb::tuple& settings, nb::handle q) {
  if (!settings[kDropoutSeed].is_none() || !is_truthy(settings[kDropoutRate])) return settings;
  const nb::object seed = torch.draw_seed(q);
  return mapped(settings, [&](std::size_t place, nb::handle item) {
    return place == kDropoutSeed ? nb::handle(seed) : item;
  });
}

nb::object forward_and_save(const Torch& torch, nb::handle context, const nb::tuple& settings,
                            bool return_lse, const nb::args& inputs) {
  const nb::tuple seeded = with_seed(torch, settings, inputs[0]);
  const nb::tuple outputs = forward(
      torch, inputs, seeded, return_lse ? Statistics::kBoth : Statistics::kStacked, nb::none());
  save(torch, context, inputs, outputs, settings, seeded[kDropoutSeed]);
  if (!return_lse) return outputs[0];
  context.attr("set_materialize_grads")(false);
  return nb::make_tuple(outputs[0], outputs[1]);
}

void save(const Torch& torch, nb::handle context, const nb::tuple& inputs, const nb::tuple& outputs,
          const nb::tuple& settings, nb::handle drawn) {
  Row tensors = row_of({inputs[0], inputs[1], inputs[2], outputs[0], outputs[1], outputs[2]});
  const nb::tuple others = mapped(settings, [&](std::size_t place, nb::handle item) -> nb::handle {
    if (place == kDropoutSeed && item.is_none()) return drawn;
    if (!torch.is_tensor(item)) return item;
    tensors.push_back(item.ptr());
    return Py_Ellipsis;
  });
  nb::setattr(context, "settings", others);
  call_with(nb::getattr(context, "save_for_backward"), tensors);
}

}  // namespace tilewise::python
