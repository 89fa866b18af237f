// What TILEWISE_SANITIZER=1 changes, so that NVIDIA's compute-sanitizer makes no false reports.
// The kernels know it as ptx::kSanitizer.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "rules/basics.h"

namespace tilewise {
struct TicketCounter;
}

namespace tilewise::cuda {

bool under_sanitizer();

// These parts of the workspace are read before they are written: they count as set only if they
// hold a mark that no data is likely to. They are cleared for initcheck, and the rest is not.
template <class T>
constexpr bool kHoldsMarks = std::is_same_v<T, u64> || std::is_same_v<T, TicketCounter>;

void clear(std::uintptr_t address, std::size_t bytes, void* stream);

}  // namespace tilewise::cuda
