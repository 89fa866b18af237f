#include "cuda/backend.h"

namespace tilewise::cuda {

std::size_t forward_workspace_bytes(const Problem&) { return 0; }
void forward(const Problem&, const Resources&) { throw UnsupportedError("no GPU back end"); }

std::size_t backward_workspace_bytes(const BackwardProblem&) { return 0; }
void backward(const BackwardProblem&, const Resources&) {
  throw UnsupportedError("no GPU back end");
}

void throw_reported_fault() {}

}  // namespace tilewise::cuda
