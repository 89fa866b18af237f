#include "cpu/scratch.h"

#include <new>

namespace tilewise::cpu {
namespace {

constexpr std::size_t kCacheLine = 64;

#ifdef __SANITIZE_ADDRESS__
constexpr std::size_t kMaxKeptBytes = 0;  // Separate blocks let the sanitizer see each one's end.
#else
constexpr std::size_t kMaxKeptBytes = std::size_t{16} << 20;
#endif

std::byte* allocate(std::size_t bytes) {
  return static_cast<std::byte*>(::operator new(bytes, std::align_val_t{kCacheLine}));
}

}  // namespace

// Reserved once. Only the pages that a call touches take up memory.
struct Scratch::Store {
  Block block{allocate(kMaxKeptBytes)};
  std::size_t used = 0;
};

void Scratch::Free::operator()(std::byte* block) const {
  ::operator delete(block, std::align_val_t{kCacheLine});
}

Scratch::Store& Scratch::thread_store() {
  thread_local Store store;
  return store;
}

Scratch::Scratch() : store_(thread_store()), used_before_(store_.used) {}

Scratch::~Scratch() { store_.used = used_before_; }

void* Scratch::take_bytes(std::size_t bytes) {
  bytes = round_up(bytes, kCacheLine);
  if (store_.used + bytes > kMaxKeptBytes) {
    overflow_.push_back(Block(allocate(bytes)));
    return overflow_.back().get();
  }
  store_.used += bytes;
  return store_.block.get() + (store_.used - bytes);
}

}  // namespace tilewise::cpu
