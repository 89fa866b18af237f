// The GPU back end of a library that was built without CUDA's headers.
#include "cuda/backend.h"

#include "cuda/describe.h"

namespace tilewise::cuda {
namespace {

constexpr const char* kReason =
    "this tilewise was built for the CPU alone. Build it with -DTILEWISE_CUDA=ON, and CUDA_HOME "
    "set to a toolkit of version 12.4 or later.";

}  // namespace

std::size_t forward_workspace_bytes(const Problem& /*problem*/) { throw UnsupportedError(kReason); }

void forward(const Problem& /*problem*/, const Resources& /*resources*/) {
  throw UnsupportedError(kReason);
}

std::size_t backward_workspace_bytes(const BackwardProblem& /*problem*/) {
  throw UnsupportedError(kReason);
}

void backward(const BackwardProblem& /*problem*/, const Resources& /*resources*/) {
  throw UnsupportedError(kReason);
}

void merge(const MergeProblem& /*problem*/, const Resources& /*resources*/) {
  throw UnsupportedError(kReason);
}

void wait_for_default_stream(int /*device*/) { throw UnsupportedError(kReason); }

void throw_reported_fault() {}

void describe(std::vector<Fact>& facts) {
  facts.push_back({"GPU", std::string("none: ") + kReason});
}

}  // namespace tilewise::cuda
