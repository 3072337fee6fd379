// A strict stand-in for the CUDA driver and NCCL, for machines without a GPU. It is compiled
// against NVIDIA's headers, moves real data, and aborts on any use that their manuals forbid.

#include <cuda.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

#define REQUIRE(condition, rule) \
  ((condition) ? (void)0 : (fprintf(stderr, "FORBIDDEN in %s: %s\n", __func__, rule), abort()))

// The device whose context is current on this thread.
int current_device(void);

// The host's view of device memory, which must lie in one allocation on `device`.
void *device_bytes(int device, CUdeviceptr address, size_t bytes);

// Runs `work` on the stream's own thread, after all that is there already.
void enqueue(CUstream stream, void (*work)(void *), void *argument);

int device_of(CUstream stream);

// NCCL has taken work for the stream and has yet to put it there, so nobody else may use it.
void reserve(CUstream stream, bool reserved);

// Streams, events, allocations and communicators that have not been released.
extern atomic_int live_objects;
