// Word to the host of bad offsets, lengths or block numbers.
#pragma once

#include "kernels/parameters.h"
#include "kernels/ptx/thread.cuh"

namespace tilewise {

TILEWISE_DEVICE void report_fault(FaultReport* report, const LayoutFault& fault, int sequence,
                                  bool of_keys) {
  report->fault = fault;
  report->sequence = sequence;
  report->of_keys = of_keys;
  __threadfence_system();
  report->pending = 1;
}

// Where many threads may find a fault, the first speaks, and the others find the report pending.
TILEWISE_DEVICE void report_one_of_many(const SharedFaultReport& report, const LayoutFault& fault,
                                        int sequence) {
  if (atomicExch(report.claim.word, report.claim.mark) == report.claim.mark) return;
  if (static_cast<volatile int&>(report.to->pending) == 0)
    report_fault(report.to, fault, sequence, /*of_keys=*/false);
  __threadfence_system();
  atomicExch(report.claim.word, 0);
}

}  // namespace tilewise
