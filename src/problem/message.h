// How errors are worded. Nothing here runs unless a call is about to fail.
#pragma once

#include <string>
#include <string_view>
#include <type_traits>

#include "problem/shape.h"
#include "tilewise/error.h"
#include "tilewise/tensor.h"

namespace tilewise {

std::string spell(Shape shape);
std::string spell(DType dtype);
std::string spell(Device device);
std::string spell(double number);
inline std::string_view spell(std::string_view text) { return text; }

template <class Integer>
  requires std::is_integral_v<Integer>
std::string spell(Integer number) {
  return std::to_string(number);
}

template <class Exception = ValueError, class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void refuse(Parts... parts) {
  std::string message = "attention: ";
  (message.append(spell(parts)), ...);
  throw Exception(message);
}

}  // namespace tilewise
