#include "cuda/sanitizer.h"

#include "cuda/driver.h"
#include "cuda/environment.h"

namespace tilewise::cuda {

bool under_sanitizer() {
  static const bool wanted = environment("TILEWISE_SANITIZER") == "1";
  return wanted;
}

void clear(std::uintptr_t address, std::size_t bytes, void* stream) {
  check(driver().set_bytes(address, 0, bytes, static_cast<CUstream>(stream)), "clear a flag");
}

}  // namespace tilewise::cuda
