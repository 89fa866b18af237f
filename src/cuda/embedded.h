// The kernels' source, as it was when the library was built.
#pragma once

#include <span>
#include <string_view>

namespace tilewise::cuda {

struct EmbeddedFile {
  const char* name;  // As an #include spells it.
  const char* text;
};

std::span<const EmbeddedFile> embedded_files();

// The SHA-256 of all names and texts.
std::string_view embedded_digest();

}  // namespace tilewise::cuda
