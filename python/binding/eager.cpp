#include "eager.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <vector>

#include "arguments.h"
#include "call.h"

namespace tilewise::python {
namespace {

constexpr std::size_t kSavedCount = 6;  // q, k, v, out, lse and its residual.

// Places among the inputs of `apply`.
constexpr std::size_t kQInput = 1;
constexpr std::size_t kSinksInput = 4;

nb::object call_with(nb::handle function, Items arguments) {
  PyObject* result =
      PyObject_Vectorcall(function.ptr(), arguments.data(), arguments.size(), nullptr);
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

nb::tuple mapped(Items items, const auto& replacement) {
  nb::tuple_builder result(items.size());
  for (std::size_t place = 0; place < items.size(); ++place)
    result.put(replacement(place, nb::handle(items[place])));
  return result.commit();
}

nb::tuple tuple_of(Items items) {
  return mapped(items, [](std::size_t /*place*/, nb::handle item) { return item; });
}

}  // namespace

nb::object Eager::attend(const nb::tuple& qkv, const nb::tuple& settings, nb::handle wants_lse,
                         const nb::tuple& cache) const {
  const Items tensors = items_of(qkv);
  const Items row = items_of(settings);
  const Route route = torch_.route({tensors, row, items_of(cache)});
  if (route == Route::kDispatcher || (route == Route::kAutograd && !cache.empty()))
    return nb::none();
  const bool return_lse = is_truthy(wants_lse);
  if (route == Route::kDirect) {
    const Results results =
        forward(torch_, tensors, items_of(with_seed(torch_, settings, tensors[0])),
                return_lse ? Statistics::kLse : Statistics::kNone, items_of(cache));
    return nb::make_tuple(results.out, results.lse);
  }
  for (const std::size_t place : {kScale, kSoftcap, kAlibiSlopes}) {  // These get no gradient.
    if (torch_.requires_grad(row[place])) return nb::none();
  }

  // `apply` spends time on each input, and most on those that are no tensors.
  const nb::tuple call = nb::make_tuple(settings, return_lse);
  std::vector inputs{call.ptr(), tensors[0], tensors[1], tensors[2], row[kSinks]};
  if (row.size() > kFirstMask) {
    inputs.push_back(row[kBias]);
    inputs.insert(inputs.end(), row.begin() + kFirstCaptured, row.end());
  }
  while (inputs.size() > kSinksInput && !torch_.requires_grad(inputs.back())) inputs.pop_back();
  nb::object results = call_with(apply_, inputs);
  if (return_lse) return results;
  return nb::make_tuple(results, nb::none());
}

nb::tuple Eager::differentiate(nb::handle context, nb::object grad_out, nb::handle grad_lse) const {
  const auto saved_tensors = nb::cast<nb::tuple>(context.attr("saved_tensors"));
  const Items saved = items_of(saved_tensors);
  auto settings = nb::cast<nb::tuple>(context.attr("settings"));
  if (std::size_t next = kSavedCount; next < saved.size()) {
    settings = mapped(items_of(settings), [&](std::size_t /*place*/, nb::handle item) {
      return item.is(Py_Ellipsis) && next < saved.size() ? nb::handle(saved[next++]) : item;
    });
  }
  if (grad_out.is_none())
    grad_out = nb::module_::import_("torch").attr("zeros_like")(nb::handle(saved[3]));
  PyObject* const residual = saved[5] == Py_None ? Py_Ellipsis : saved[5];
  const std::array given{saved[0], saved[1], saved[2],       saved[3],
                         saved[4], residual, grad_out.ptr(), grad_lse.ptr()};
  const auto needs = nb::cast<nb::tuple>(context.attr("needs_input_grad"));
  const Items wanted = items_of(needs).subspan(kSinksInput);
  const auto for_inputs = [&](const auto& gradients) {
    return mapped(items_of(needs), [&](std::size_t place, nb::handle /*need*/) -> nb::object {
      return place < kQInput ? nb::none() : nb::object(gradients[place - kQInput]);
    });
  };
  if (torch_.route({given, items_of(settings)}) == Route::kDirect)
    return for_inputs(backward(torch_, given, items_of(settings), wanted));
  return for_inputs(dispatch_backward_(tuple_of(given), settings, tuple_of(wanted)));
}

nb::tuple with_seed(const Torch& torch, const nb::tuple& settings, nb::handle q) {
  if (!settings[kDropoutSeed].is_none() || !is_truthy(settings[kDropoutRate])) return settings;
  const nb::object seed = torch.draw_seed(q);
  return mapped(items_of(settings), [&](std::size_t place, nb::handle item) {
    return place == kDropoutSeed ? nb::handle(seed) : item;
  });
}

nb::object forward_and_save(const Torch& torch, nb::handle context, const nb::tuple& call,
                            const nb::args& inputs) {
  const auto settings = nb::cast<nb::tuple>(call[0]);
  const bool return_lse = is_truthy(call[1]);
  const nb::tuple seeded = with_seed(torch, settings, inputs[0]);
  const Results outputs = forward(torch, items_of(inputs), items_of(seeded),
                                  return_lse ? Statistics::kBoth : Statistics::kStacked);
  // Outside torch.func this is all that save_for_backward does, and it runs no Python.
  context.attr("to_save") =
      prepare_context(torch, context, items_of(inputs), outputs, settings, seeded);
  if (!return_lse) return outputs.out;
  context.attr("set_materialize_grads")(false);
  return nb::make_tuple(outputs.out, outputs.lse);
}

nb::tuple prepare_context(const Torch& torch, nb::handle context, Items inputs,
                          const Results& outputs, const nb::tuple& given,
                          const nb::tuple& settings) {
  const auto is_tensor = [&](nb::handle item) { return torch.is_tensor(item); };
  const auto arrays = std::ranges::count_if(items_of(given), is_tensor);
  nb::tuple_builder tensors(kSavedCount + arrays);
  for (const nb::handle input : inputs.first(3)) tensors.put(input);
  for (const auto& output : {outputs.out, outputs.lse, outputs.lse_residual}) tensors.put(output);
  const auto set_aside = [&](std::size_t place, nb::handle item) -> nb::handle {
    if (!is_tensor(given[place])) return item;
    tensors.put(item);
    return Py_Ellipsis;
  };
  nb::setattr(context, "settings", arrays == 0 ? settings : mapped(items_of(settings), set_aside));
  return tensors.commit();
}

}  // namespace tilewise::python
