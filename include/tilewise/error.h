// Everything that tilewise throws, besides std::bad_alloc. It never ends the process.
#pragma once

#include <stdexcept>

namespace tilewise {

struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A shape, device, option or offset is wrong.
struct ValueError : Error {
  using Error::Error;
};

// An element type is wrong.
struct TypeError : Error {
  using Error::Error;
};

// The call is valid, but this device cannot run it.
struct UnsupportedError : Error {
  using Error::Error;
};

// The driver or the run-time compiler is missing, or failed.
struct DeviceError : Error {
  using Error::Error;
};

}  // namespace tilewise
