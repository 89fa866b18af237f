// Word to the host of a bad length, offset, page number or position.
#pragma once

#include "kernels/common/faults.cuh"

namespace tilewise::serving {

// Threads that find faults at the same moment must not mix their reports. One is enough.
__device__ int reporting = 0;

TILEWISE_DEVICE void report_once(FaultReport& report, const LayoutFault& fault, int sequence,
                                 bool of_keys) {
  if (atomicExch(&reporting, 1) != 0) return;
  report_fault(&report, fault, sequence, of_keys);
  atomicExch(&reporting, 0);
}

}  // namespace tilewise::serving
