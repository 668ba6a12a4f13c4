// What the runner gives to the kernels that it runs.

#pragma once
#pragma GCC visibility push(default)

#include <vector_types.h>

extern uint3 threadIdx, blockIdx;
extern dim3 blockDim, gridDim;

namespace sim {

extern void* const dynamic_shared;

// Returns once every thread of the block has got to a barrier or has finished.
void barrier();
// Ends the launch, with one of CUDA's statuses or with one of these.
void fail(int status);
enum { DIVIDED_BY_ZERO = -1, NOT_MODELLED = -2 };

}  // namespace sim

#pragma GCC visibility pop
