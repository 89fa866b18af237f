// Functions of a library that was opened with dlopen.
#pragma once

#include <dlfcn.h>

#include <string>

#include "tilewise/error.h"

namespace tilewise::cuda {

// Converts to any function pointer.
class Symbol {
 public:
  Symbol(void* library, const char* name) : address_(dlsym(library, name)) {
    if (address_ == nullptr) {
      throw DeviceError(std::string("the installed CUDA has no function ") + name + ".");
    }
  }

  template <class Function>
  operator Function*() const {  // NOLINT(google-explicit-constructor)
    return reinterpret_cast<Function*>(address_);
  }

 private:
  void* address_;
};

}  // namespace tilewise::cuda
