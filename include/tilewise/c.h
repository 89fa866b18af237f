// The C interface. tilewise/attention.h says what each field means.
//
// Zero is every field's default, so start from `tilewise_call call = {.size = sizeof call};`.
// Later versions only add fields at the end of the call: a compiled program keeps working.
#pragma once

#include <stddef.h>
#include <stdint.h>

#define TILEWISE_C_VERSION 1

#ifdef __cplusplus
extern "C" {
#endif

// NOLINTBEGIN(readability-identifier-naming)
typedef enum tilewise_status {
  TILEWISE_OK = 0,
  TILEWISE_VALUE_ERROR = 1,
  TILEWISE_TYPE_ERROR = 2,
  TILEWISE_UNSUPPORTED = 3,
  TILEWISE_DEVICE_ERROR = 4,
  TILEWISE_OUT_OF_HOST_MEMORY = 5,
  TILEWISE_INTERNAL_ERROR = 6,
} tilewise_status;

enum {
  TILEWISE_FLOAT16 = 1,
  TILEWISE_BFLOAT16 = 2,
  TILEWISE_FLOAT32 = 3,
  TILEWISE_FLOAT64 = 4,
  TILEWISE_INT32 = 5,
  TILEWISE_INT64 = 6,
};

enum { TILEWISE_CPU = 0, TILEWISE_CUDA = 1 };

// All zeros: not given.
typedef struct tilewise_tensor {
  void* data;
  int32_t dtype;
  int32_t device;
  int32_t device_index;
  int32_t rank;
  int64_t shape[5];
  int64_t strides[5];  // In elements.
} tilewise_tensor;

typedef struct tilewise_call {
  size_t size;  // sizeof(tilewise_call), as the caller compiled it.

  tilewise_tensor q, k, v;
  tilewise_tensor out, lse, lse_residual;

  // Only the backward reads these.
  tilewise_tensor grad_out, grad_lse;
  tilewise_tensor grad_q, grad_k, grad_v, grad_sinks, delta;

  // Null: the default scale, and no bound.
  const double* scale;
  const int64_t* window_left;
  const int64_t* window_right;
  int32_t causal;
  int32_t align_top_left;
  int64_t chunk;
  double softcap;
  tilewise_tensor alibi_slopes, sinks;
  double dropout_rate;
  tilewise_tensor dropout_state;
  tilewise_tensor query_offsets, query_lengths, key_offsets, key_lengths;
  int64_t shard_query_offset, shard_key_offset, shard_head_offset;
  int32_t spare_multiprocessors;

  void* stream;
  void* workspace;
  size_t workspace_bytes;
} tilewise_call;
// NOLINTEND(readability-identifier-naming)

// The library's TILEWISE_C_VERSION.
int tilewise_c_version(void);

// The first `rank` sizes of `shape`, row-major with no gaps, on the CPU.
tilewise_tensor tilewise_contiguous(const void* data, int32_t dtype, int32_t rank,
                                    const int64_t* shape);

tilewise_status tilewise_attention(const tilewise_call* call);
tilewise_status tilewise_attention_backward(const tilewise_call* call);
tilewise_status tilewise_attention_workspace_bytes(const tilewise_call* call, size_t* bytes);
tilewise_status tilewise_attention_backward_workspace_bytes(const tilewise_call* call,
                                                            size_t* bytes);
tilewise_status tilewise_check_device_errors(void);

// The message of this thread's last failure. It lasts until the next one.
const char* tilewise_last_error(void);

#ifdef __cplusplus
}
#endif
