// Philox4x32-10 (Salmon et al., 2011), which is the generator of PyTorch's GPUs.
#pragma once

#include <array>
#include <cstdint>

namespace tilewise::python {

// A draw takes this much of the generator's offset.
constexpr std::uint64_t kPhiloxWords = 4;

// The first 64 bits that one thread of a kernel draws.
constexpr std::uint64_t philox(std::uint64_t seed, std::uint64_t offset, std::uint32_t thread) {
  const auto low = [](std::uint64_t x) { return static_cast<std::uint32_t>(x); };
  const auto high = [](std::uint64_t x) { return static_cast<std::uint32_t>(x >> 32); };
  std::array key{low(seed), high(seed)};
  std::array x{low(offset / kPhiloxWords), high(offset / kPhiloxWords), thread, 0U};
  for (int round = 0; round < 10; ++round) {
    const std::uint64_t first = std::uint64_t{0xd2511f53} * x[0];
    const std::uint64_t second = std::uint64_t{0xcd9e8d57} * x[2];
    x = {high(second) ^ x[1] ^ key[0], low(second), high(first) ^ x[3] ^ key[1], low(first)};
    key = {key[0] + 0x9e3779b9, key[1] + 0xbb67ae85};
  }
  return std::uint64_t{x[0]} << 32 | x[1];
}

static_assert(philox(0, 0, 0) == 0x6627e8d5'e169c58d, "The published answer for all zeros.");

}  // namespace tilewise::python
