// The copy engine (TMA), and the other ways that blocks of data move.
#pragma once

#include "kernels/parameters.h"
#include "kernels/ptx/barrier.cuh"

namespace tilewise::ptx {

// How soon the L2 cache should let go of a line. These are createpolicy's encodings.
enum class Keep : u64 {
  kBriefly = 0x12f0000000000000,
  kNormally = 0x1000000000000000,
};

TILEWISE_DEVICE void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

TILEWISE_DEVICE void load_box(void* to, const TensorMap& map, int column, const BoxOrigin& at,
                              Barrier& done, Keep keep) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8;" ::"r"(shared_address(to)),
      "l"(&map), "r"(column), "r"(at.row), "r"(at.head), "r"(at.low), "r"(at.high),
      "r"(done.address()), "l"(static_cast<u64>(keep))
      : "memory");
}

// What lies out of bounds is dropped.
TILEWISE_DEVICE void store_box(const void* from, const TensorMap& map, int column,
                               const BoxOrigin& at) {
  asm volatile(
      "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group.L2::cache_hint "
      "[%1, {%2, %3, %4, %5, %6}], [%0], %7;" ::"r"(shared_address(from)),
      "l"(&map), "r"(column), "r"(at.row), "r"(at.head), "r"(at.low), "r"(at.high),
      "l"(static_cast<u64>(Keep::kBriefly))
      : "memory");
}

TILEWISE_DEVICE void load_bytes(void* to, const void* from, u32 bytes, Barrier& done) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(done.address())
      : "memory");
}

TILEWISE_DEVICE void store_bytes(void* to, const void* from, u32 bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to),
               "r"(shared_address(from)), "r"(bytes)
               : "memory");
}

TILEWISE_DEVICE void add_floats(float* to, const void* from, u32 bytes) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(to),
      "r"(shared_address(from)), "r"(bytes)
      : "memory");
}

// Until this thread's stores and add_floats have read their source.
TILEWISE_DEVICE void wait_until_stores_read() {
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// Until they have also been written.
TILEWISE_DEVICE void wait_until_stores_land() {
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;" ::: "memory");
}

// Predicated, so that several such loads are in flight at once.
TILEWISE_DEVICE uint4 load_once_or_zero(const uint4* from, bool wanted) {
  uint4 x{};
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global.cs.v4.u32 {%0, %1, %2, %3}, [%4];}"
      : "+r"(x.x), "+r"(x.y), "+r"(x.z), "+r"(x.w)
      : "l"(from), "r"(u32{wanted}));
  return x;
}

// A pointer that was kept in shared memory would otherwise give a slower, generic store.
TILEWISE_DEVICE void store_global(float* to, float x) {
  asm volatile("st.global.f32 [%0], %1;" ::"l"(to), "f"(x));
}

constexpr u32 kLineBytes = 128;

TILEWISE_DEVICE void prefetch_line(const void* line) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(line));
}

// These 128 bytes will not be read again, so the cache need not write them back.
TILEWISE_DEVICE void discard_line(const void* line) {
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory");
}

TILEWISE_DEVICE void add_to_global(float* to, float x) {
  asm volatile("red.global.add.f32 [%0], %1;" ::"l"(to), "f"(x));
}

TILEWISE_DEVICE void add_to_global(float4* to, float4 x) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(x.x), "f"(x.y),
               "f"(x.z), "f"(x.w)
               : "memory");
}

// Four 8 x 8 matrices of 16-bit elements. Each lane gives the shared address of one row.
TILEWISE_DEVICE void load_matrices(u32* to, u32 row) {
  asm volatile("ldmatrix.sync.aligned.x4.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(row)
               : "memory");
}

TILEWISE_DEVICE void load_matrices_transposed(u32* to, u32 row) {
  asm volatile("ldmatrix.sync.aligned.x4.trans.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(row)
               : "memory");
}

TILEWISE_DEVICE void store_matrices(u32 row, const u32* from) {
  asm volatile("stmatrix.sync.aligned.x4.m8n8.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
               : "memory");
}

}  // namespace tilewise::ptx
