// The AMX instructions. They are assembly because GCC's intrinsics do not declare that they read
// memory, which lets it delete the stores that feed them.
#include "cpu/isa/amx_table.h"

namespace tilewise::cpu {
namespace {

struct alignas(64) TileConfiguration {
  unsigned char palette = 1;
  unsigned char reserved[15] = {};
  u16 row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
  unsigned char rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
};

struct TileUnit {
  static void configure() {
    static constexpr TileConfiguration kFullTiles;
    asm volatile("ldtilecfg %0" ::"m"(kFullTiles));
  }
  static void release() { asm volatile("tilerelease"); }

  template <int kTile>
  static void zero() {
    asm volatile("tilezero %%tmm%c0" ::"i"(kTile));
  }
  template <int kTile>
  static void load(const float* from, i64 stride) {
    asm volatile("tileloadd (%1,%2,4), %%tmm%c0" ::"i"(kTile), "r"(from), "r"(stride) : "memory");
    settle();
  }
  // For what is read once: it leaves the rest of the first-level cache in place.
  template <int kTile>
  static void stream(const float* from, i64 stride) {
    asm volatile("tileloaddt1 (%1,%2,4), %%tmm%c0" ::"i"(kTile), "r"(from), "r"(stride) : "memory");
    settle();
  }
  template <int kTile>
  static void store(float* to, i64 stride) {  // NOLINT(readability-non-const-parameter)
    asm volatile("tilestored %%tmm%c0, (%1,%2,4)" ::"i"(kTile), "r"(to), "r"(stride) : "memory");
  }
  template <int kC, int kA, int kB>
  static void multiply_add() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kC), "i"(kA), "i"(kB));
  }

 private:
  // In a shared machine, a core's tile unit often runs at a third of its speed for many
  // milliseconds. A gap after each load then saves a quarter of the time. Otherwise it is free.
  static void settle() { asm volatile(".rept 8; nop; .endr"); }
};

}  // namespace

KernelSet amx_kernels() { return tile_kernels<TileUnit>(); }

}  // namespace tilewise::cpu
