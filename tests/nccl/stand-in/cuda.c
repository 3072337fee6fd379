// Eight devices. A stream is a thread, and a device address is one that the host cannot follow.

#include <string.h>
#include <unistd.h>

#include "stand-in.h"

#define DEVICES 8
#define GREATEST_PRIORITY -5
#define UNMAPPED (1ull << 62)

typedef struct Task {
  void (*work)(void *);
  void *argument;
  struct Task *next;
} Task;

struct CUstream_st {
  int device, priority;
  bool is_reserved, is_destroyed, is_capturing;
  Task *first, **end;
  pthread_t thread;
};

// Events and streams are never freed, so that any use after their end is seen.
struct CUevent_st {
  int device;
  bool is_destroyed;
  atomic_bool *passed;
};

typedef struct Allocation {
  char *bytes;
  size_t length;
  // -1 for page-locked host memory.
  int device;
  atomic_int copies;
  struct Allocation *next;
} Allocation;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t change = PTHREAD_COND_INITIALIZER;
static Allocation *allocations;
static CUstream default_streams[DEVICES];
static atomic_bool is_initialised;
static atomic_int urgent_streams;
static __thread int contexts[16], depth;
static __thread CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
static atomic_int captures;
static atomic_bool is_capture_broken;
atomic_int live_objects;

// During a capture, such a call on any thread fails and spoils it, unless that thread is relaxed.
#define BREAKS_CAPTURES()                                           \
  if (captures && capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED) { \
    is_capture_broken = true;                                       \
    return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;                   \
  }

int standInLiveObjects(void) { return live_objects; }
int standInUrgentStreams(void) { return urgent_streams; }

int current_device(void) {
  REQUIRE(depth > 0, "a context must be current");
  return contexts[depth - 1];
}

static Allocation *find(int device, const char *start, size_t bytes) {
  pthread_mutex_lock(&lock);
  Allocation *each = allocations;
  while (each && !(each->device == device && each->bytes <= start &&
                   start + bytes <= each->bytes + each->length))
    each = each->next;
  pthread_mutex_unlock(&lock);
  return each;
}

void *device_bytes(int device, CUdeviceptr address, size_t bytes) {
  char *start = (char *)(address ^ UNMAPPED);
  REQUIRE(find(device, start, bytes), "the memory must lie in one live allocation of the device");
  return start;
}

static char *allocate(int device, size_t bytes) {
  REQUIRE(bytes > 0, "an allocation must not be empty");
  Allocation *made = calloc(1, sizeof *made);
  pthread_mutex_lock(&lock);
  *made = (Allocation){memset(malloc(bytes), 0xa5, bytes), bytes, device, 0, allocations};
  allocations = made;
  pthread_mutex_unlock(&lock);
  live_objects++;
  return made->bytes;
}

static CUresult release(int device, char *start) {
  Allocation *found = find(device, start, 1);
  REQUIRE(found && found->bytes == start, "only a live allocation can be freed");
  REQUIRE(found->copies == 0, "memory must outlive the copies that use it");
  pthread_mutex_lock(&lock);
  found->length = 0;
  pthread_mutex_unlock(&lock);
  free(start);
  live_objects--;
  return CUDA_SUCCESS;
}

static void *run_stream(void *given) {
  CUstream stream = given;
  pthread_mutex_lock(&lock);
  while (stream->first || !stream->is_destroyed) {
    Task *task = stream->first;
    if (!task) {
      pthread_cond_wait(&change, &lock);
      continue;
    }
    pthread_mutex_unlock(&lock);
    task->work(task->argument);
    pthread_mutex_lock(&lock);
    if (!(stream->first = task->next)) stream->end = &stream->first;
    free(task);
    pthread_cond_broadcast(&change);
  }
  pthread_mutex_unlock(&lock);
  return NULL;
}

static CUstream new_stream(int device, int priority) {
  CUstream stream = calloc(1, sizeof *stream);
  *stream = (struct CUstream_st){device, priority, .end = &stream->first};
  pthread_create(&stream->thread, NULL, run_stream, stream);
  pthread_detach(stream->thread);
  return stream;
}

static CUstream live(CUstream stream) {
  pthread_mutex_lock(&lock);
  if (!stream) {
    CUstream *slot = &default_streams[current_device()];
    stream = *slot = *slot ? *slot : new_stream(current_device(), 0);
  }
  REQUIRE(!stream->is_destroyed, "the stream must be live");
  pthread_mutex_unlock(&lock);
  return stream;
}

int device_of(CUstream stream) { return live(stream)->device; }

void reserve(CUstream stream, bool reserved) { live(stream)->is_reserved = reserved; }

void enqueue(CUstream stream, void (*work)(void *), void *argument) {
  stream = live(stream);
  REQUIRE(!stream->is_reserved, "a stream must not be used while NCCL is in progress on it");
  REQUIRE(!stream->is_capturing, "this stand-in's graphs are empty");
  Task *task = malloc(sizeof *task);
  *task = (Task){work, argument, NULL};
  pthread_mutex_lock(&lock);
  *stream->end = task;
  stream->end = &task->next;
  pthread_cond_broadcast(&change);
  pthread_mutex_unlock(&lock);
}

CUresult cuInit(unsigned flags) {
  REQUIRE(flags == 0, "the flags must be 0");
  is_initialised = true;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char **text) {
  *text = error == CUDA_ERROR_INVALID_DEVICE ? "invalid device ordinal" : "unknown error";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count) {
  REQUIRE(is_initialised, "cuInit must come first");
  *count = DEVICES;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
  REQUIRE(is_initialised, "cuInit must come first");
  *device = ordinal;
  return 0 <= ordinal && ordinal < DEVICES ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  *context = (CUcontext)(size_t)(device + 1);
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  REQUIRE((size_t)context - 1 < DEVICES && depth < 16, "it must be a context, and be popped again");
  contexts[depth++] = (size_t)context - 1;
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context) {
  *context = (CUcontext)(size_t)(current_device() + 1);
  depth--;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetStreamPriorityRange(int *least, int *greatest) {
  current_device();
  *least = 0, *greatest = GREATEST_PRIORITY;
  return CUDA_SUCCESS;
}

CUresult cuStreamCreateWithPriority(CUstream *stream, unsigned flags, int priority) {
  REQUIRE(flags <= CU_STREAM_NON_BLOCKING, "the flags must be known");
  *stream = new_stream(current_device(), priority);
  live_objects++;
  urgent_streams += priority == GREATEST_PRIORITY;
  return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
  CUstreamCaptureMode old = capture_mode;
  capture_mode = *mode, *mode = old;
  return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  REQUIRE(stream && mode == CU_STREAM_CAPTURE_MODE_GLOBAL, "this stand-in has only global captures");
  live(stream)->is_capturing = true, captures++;
  return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
  *status = live(stream)->is_capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
  live(stream)->is_capturing = false, captures--;
  return atomic_exchange(&is_capture_broken, false) ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : CUDA_SUCCESS;
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn work, void *argument) {
  return enqueue(stream, work, argument), CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
  BREAKS_CAPTURES();
  stream = live(stream);
  pthread_mutex_lock(&lock);
  while (stream->first) pthread_cond_wait(&change, &lock);
  pthread_mutex_unlock(&lock);
  return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream stream) {
  REQUIRE(stream && !live(stream)->is_reserved, "only a stream of one's own can be destroyed");
  pthread_mutex_lock(&lock);
  stream->is_destroyed = true;
  pthread_cond_broadcast(&change);
  pthread_mutex_unlock(&lock);
  live_objects--;
  urgent_streams -= stream->priority == GREATEST_PRIORITY;
  return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
  *event = calloc(1, sizeof **event);
  (*event)->device = current_device();
  live_objects++;
  return CUDA_SUCCESS;
}

static void pass(void *passed) { *(atomic_bool *)passed = true; }

static void await(void *passed) {
  pthread_mutex_lock(&lock);
  while (!*(atomic_bool *)passed) pthread_cond_wait(&change, &lock);
  pthread_mutex_unlock(&lock);
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  REQUIRE(!event->is_destroyed && event->device == device_of(stream), "one context must hold both");
  enqueue(stream, pass, event->passed = calloc(1, sizeof *event->passed));
  return CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
  REQUIRE(!event->is_destroyed && flags == 0, "the event must be live");
  if (event->passed) enqueue(stream, await, event->passed);
  return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event) {
  BREAKS_CAPTURES();
  REQUIRE(!event->is_destroyed, "the event must be live");
  return !event->passed || *event->passed ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuEventDestroy(CUevent event) {
  REQUIRE(!event->is_destroyed, "the event must be live");
  event->is_destroyed = true;
  live_objects--;
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t bytes) {
  BREAKS_CAPTURES();
  *address = (CUdeviceptr)allocate(current_device(), bytes) ^ UNMAPPED;
  return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) {
  BREAKS_CAPTURES();
  return release(current_device(), (char *)(address ^ UNMAPPED));
}

CUresult cuMemHostAlloc(void **pointer, size_t bytes, unsigned flags) {
  current_device();
  *pointer = allocate(-1, bytes);
  return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void *pointer) { return release(-1, pointer); }

typedef struct {
  void *to;
  const void *from;
  size_t bytes;
  Allocation *pinned;
} Copy;

static void run_copy(void *given) {
  Copy *copy = given;
  // A host that does not wait for the copy is then seen to read too early.
  usleep(20);
  memcpy(copy->to, copy->from, copy->bytes);
  if (copy->pinned) copy->pinned->copies--;
  free(copy);
}

// As with the driver, only a copy of page-locked memory is asynchronous.
static CUresult begin_copy(Copy copy, const void *host, CUstream stream) {
  if ((copy.pinned = find(-1, host, copy.bytes))) copy.pinned->copies++;
  enqueue(stream, run_copy, memcpy(malloc(sizeof copy), &copy, sizeof copy));
  return copy.pinned ? CUDA_SUCCESS : cuStreamSynchronize(stream);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t bytes, CUstream stream) {
  return begin_copy((Copy){device_bytes(device_of(stream), to, bytes), from, bytes}, from, stream);
}

CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return begin_copy((Copy){to, device_bytes(device_of(stream), from, bytes), bytes}, to, stream);
}
