// All that nccl.h needs from the CUDA runtime, whose headers need its compiler.
#include <cuda.h>
typedef CUstream cudaStream_t;
typedef CUevent cudaEvent_t;
