// Causal attention through the C interface.
#include <stdio.h>
#include <tilewise/c.h>

int main(void) {
  // Three tokens with one head of size 1. Equal scores give the running mean of the values.
  const int64_t shape[] = {1, 3, 1, 1};
  const float zeros[] = {0, 0, 0};
  const float v[] = {2, 4, 12};
  float out[3];

  const tilewise_call call = {.size = sizeof call,
                              .q = tilewise_contiguous(zeros, TILEWISE_FLOAT32, 4, shape),
                              .k = tilewise_contiguous(zeros, TILEWISE_FLOAT32, 4, shape),
                              .v = tilewise_contiguous(v, TILEWISE_FLOAT32, 4, shape),
                              .out = tilewise_contiguous(out, TILEWISE_FLOAT32, 4, shape),
                              .causal = 1};
  if (tilewise_attention(&call) != TILEWISE_OK) {
    puts(tilewise_last_error());
    return 1;
  }
  printf("%g %g %g\n", out[0], out[1], out[2]);
  return out[0] == 2 && out[1] == 3 && out[2] == 6 ? 0 : 1;
}
