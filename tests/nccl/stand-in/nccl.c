// Communicators of up to eight ranks. With STAND_IN_FAILS_AFTER=N, a communicator's
// launch number N + 1 fails and aborts it. With STAND_IN_DIES_IN_SPLIT, a split kills the process.

#define _GNU_SOURCE
#include <errno.h>
#include <signal.h>
#include <sys/random.h>

#include "stand-in.h"
// These two need the one above.
#include "arithmetic.h"
#include "wire.h"

#define MOST_CALLS 256

typedef enum { BROADCAST, REDUCE, ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, SEND, RECV } Kind;

// What the ranks must agree on. For a message, `root` is the peer.
typedef struct {
  uint64_t kind, count, type, op, root;
} Terms;

typedef struct {
  Terms terms;
  char *input, *output;
} Call;

typedef struct {
  ncclComm_t comm;
  cudaStream_t stream;
  int count;
  Call calls[MOST_CALLS];
} Launch;

// It is never freed, so that any use after its end is seen.
struct ncclComm {
  Wires wires;
  uint64_t id;
  int device, splits, launches;
  _Atomic ncclResult_t state;
  atomic_int unfinished;
  bool is_blocking, has_helper, is_finalizing, is_gone;
  pthread_t helper;
  // Goes on its stream once the state has been asked for this often.
  Launch *unissued;
  int polls;
  int colour, key;
  ncclComm_t *child;
};

static __thread int group_depth;
static __thread Launch *group;
static const char *_Atomic last_error = "";

static atomic_int groups;

// How many groups with some work in them this process has ended.
int standInGroups(void) { return groups; }

static void require_ready(ncclComm_t comm) {
  REQUIRE(comm && !comm->is_gone && !comm->is_finalizing, "the communicator must be live");
  REQUIRE(comm->state != ncclInProgress, "the last call must have finished being issued");
}

ncclResult_t ncclGetVersion(int *version) { return *version = NCCL_VERSION_CODE, ncclSuccess; }

const char *ncclGetLastError(ncclComm_t comm) { return last_error; }

const char *ncclGetErrorString(ncclResult_t result) {
  return result == ncclSystemError ? "unhandled system error" : "invalid usage";
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
  return getrandom(id, sizeof *id, 0) == sizeof *id ? ncclSuccess : ncclSystemError;
}

static ncclComm_t new_comm(uint64_t id, int rank, int size, int device) {
  REQUIRE(0 <= rank && rank < size && size <= MOST_RANKS, "the rank must be below the size");
  ncclComm_t comm = calloc(1, sizeof *comm);
  *comm = (struct ncclComm){{rank, size}, id, device, .state = ncclInProgress};
  memset(comm->wires.sockets, -1, sizeof comm->wires.sockets);
  memset(comm->wires.alarms, -1, sizeof comm->wires.alarms);
  live_objects++;
  return comm;
}

static void *initialise(void *given) {
  ncclComm_t comm = given;
  Wires *wires = &comm->wires;
  char place[64] = "", places[MOST_RANKS][sizeof place];
  snprintf(place, sizeof place, "%d %s", comm->device, getenv("NCCL_HOSTID") ?: "");
  if (!connect_all(wires, wires->sockets, comm->id) || !connect_all(wires, wires->alarms, ~comm->id) ||
      !share(wires, place, places, sizeof place))
    return NULL;
  int same = 0;
  for (int rank = 0; rank < wires->size; rank++) same += !strcmp(places[rank], place);
  if (same > 1) last_error = "Duplicate GPU detected";
  comm->state = same > 1 ? ncclInvalidUsage : ncclSuccess;
  return NULL;
}

static ncclResult_t in_background(ncclComm_t comm, void *(*work)(void *)) {
  if (comm->has_helper) pthread_join(comm->helper, NULL);
  comm->state = ncclInProgress;
  comm->has_helper = !pthread_create(&comm->helper, NULL, work, comm);
  return ncclInProgress;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t *config) {
  REQUIRE(config && config->magic == 0xcafebeef, "NCCL_CONFIG_INITIALIZER must have been used");
  // The variables override the configuration.
  REQUIRE(config->blocking == 0 && !atoi(getenv("NCCL_COMM_BLOCKING") ?: "0"),
          "this stand-in has only communicators that do not block");
  REQUIRE(!atoi(getenv("NCCL_COMM_SPLIT_SHARE_RESOURCES") ?: "0"),
          "this stand-in's communicators do not share their abort flags");
  uint64_t short_id;
  memcpy(&short_id, &id, sizeof short_id);
  return in_background(*comm = new_comm(short_id, rank, size, current_device()), initialise);
}

// For the bare loop of benches/nccl.rs.
ncclResult_t ncclCommInitRank(ncclComm_t *comm, int size, ncclUniqueId id, int rank) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  ncclCommInitRankConfig(comm, size, id, rank, &config);
  while ((*comm)->state == ncclInProgress) usleep(200);
  (*comm)->is_blocking = true;
  return (*comm)->state;
}

static void end(ncclComm_t comm) {
  comm->wires.is_aborted = true;
  if (comm->has_helper) pthread_join(comm->helper, NULL);
  if (comm->unissued) reserve(comm->unissued->stream, false);
  while (comm->unfinished) usleep(100);
  for (int peer = 0; peer <= MOST_RANKS; peer++)
    close(comm->wires.sockets[peer]), close(comm->wires.alarms[peer]);
  comm->is_gone = true;
  live_objects--;
}

static void *split(void *given) {
  ncclComm_t parent = given;
  int own[2] = {parent->colour, parent->key}, all[MOST_RANKS][2], rank = 0, size = 0;
  if (!share(&parent->wires, own, all, sizeof own)) {
    REQUIRE(own[0] != NCCL_SPLIT_NOCOLOR, "NCCL stores this failure through a null communicator");
    return NULL;
  }
  for (int peer = 0; peer < parent->wires.size; peer++) {
    if (all[peer][0] != own[0]) continue;
    size++;
    rank += all[peer][1] < own[1] || (all[peer][1] == own[1] && peer < parent->wires.rank);
  }
  uint64_t id = (parent->id * 31 + ++parent->splits) * 65537 + own[0];
  ncclComm_t child = own[0] == NCCL_SPLIT_NOCOLOR ? NULL : new_comm(id, rank, size, parent->device);
  if (child) in_background(child, initialise);
  while (child && child->state == ncclInProgress && !parent->wires.is_aborted) usleep(200);
  if (child && parent->wires.is_aborted) return end(child), NULL;
  __atomic_store_n(parent->child, child, __ATOMIC_SEQ_CST);
  parent->state = ncclSuccess;
  return NULL;
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int colour, int key, ncclComm_t *child,
                           ncclConfig_t *config) {
  require_ready(comm);
  REQUIRE(!comm->unfinished && !group_depth, "no operation may be outstanding on the parent");
  REQUIRE(colour >= 0 || colour == NCCL_SPLIT_NOCOLOR, "a colour must not be negative");
  if (getenv("STAND_IN_DIES_IN_SPLIT")) raise(SIGKILL);
  comm->colour = colour, comm->key = key, comm->child = child;
  return in_background(comm, split);
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  require_ready(comm);
  comm->is_finalizing = true, comm->polls = 2, comm->state = ncclInProgress;
  return ncclInProgress;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  REQUIRE(!comm->is_gone && comm->is_finalizing && comm->state == ncclSuccess,
          "it blocks unless the communicator has been finalized");
  return end(comm), ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  REQUIRE(!comm->is_gone && !group_depth, "the communicator must be live");
  abort_wires(&comm->wires);
  return end(comm), ncclSuccess;
}

static bool run_collective(Wires *wires, Call *call) {
  Terms terms = call->terms, theirs[MOST_RANKS];
  if (!share(wires, &terms, theirs, sizeof terms)) return false;
  for (int peer = 0; peer < wires->size; peer++)
    REQUIRE(wires->is_stale || !memcmp(&terms, &theirs[peer], sizeof terms),
            "every rank must make the same call");
  size_t bytes = terms.count * size_of(terms.type);
  char *all = memset(malloc(bytes * wires->size), 0x5a, bytes * wires->size);
  Transfer transfers[2 * MOST_RANKS];
  int count = 0;
  for (int peer = 0; peer < wires->size; peer++) {
    bool to_root = terms.kind == REDUCE, from_root = terms.kind == BROADCAST;
    bool is_root = wires->rank == terms.root, has_root = peer == terms.root;
    char *given = call->input + (terms.kind == REDUCE_SCATTER ? peer * bytes : 0);
    if (to_root ? has_root : !from_root || is_root)
      transfers[count++] = (Transfer){peer, true, given, bytes};
    if (to_root ? is_root : !from_root || has_root)
      transfers[count++] = (Transfer){peer, false, all + peer * bytes, bytes};
  }
  bool has_moved = move(wires, transfers, count);
  if (has_moved && terms.kind == BROADCAST) memcpy(call->output, all + terms.root * bytes, bytes);
  else if (has_moved && terms.kind == ALL_GATHER) memcpy(call->output, all, bytes * wires->size);
  else if (has_moved && call->output) reduce(call->output, all, terms.count, wires->size, terms.type, terms.op);
  free(all);
  return has_moved;
}

static void run_launch(void *given) {
  Launch *launch = given;
  ncclComm_t comm = launch->comm;
  const char *limit = getenv("STAND_IN_FAILS_AFTER");
  if (limit && comm->launches++ == atoi(limit)) {
    last_error = "the stand-in's network has failed";
    comm->state = ncclSystemError;
    abort_wires(&comm->wires);
  }
  comm->wires.is_kernel = true;
  // The messages of a group go together, each behind its length.
  Transfer transfers[2 * MOST_CALLS];
  uint64_t lengths[MOST_CALLS];
  int count = 0;
  for (int index = 0; index < launch->count; index++) {
    Call *call = &launch->calls[index];
    bool is_send = call->terms.kind == SEND;
    lengths[index] = call->terms.count * size_of(call->terms.type);
    if (call->terms.kind < SEND) {
      run_collective(&comm->wires, call);
      continue;
    }
    char *bytes = is_send ? call->input : call->output;
    transfers[count++] = (Transfer){call->terms.root, is_send, (char *)&lengths[index], 8};
    transfers[count++] = (Transfer){call->terms.root, is_send, bytes, lengths[index]};
  }
  bool has_moved = move(&comm->wires, transfers, count);
  for (Call *call = launch->calls; has_moved && call < launch->calls + launch->count; call++)
    REQUIRE(lengths[call - launch->calls] == call->terms.count * size_of(call->terms.type),
            "a receive must have the count of its send");
  comm->wires.is_kernel = false;
  free(launch);
  comm->unfinished--;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *state) {
  REQUIRE(comm && !comm->is_gone, "the communicator must be live");
  bool is_due = comm->polls > 0 && !(comm->is_finalizing && comm->unfinished) && !--comm->polls;
  if (is_due) atomic_compare_exchange_strong(&comm->state, &(ncclResult_t){ncclInProgress}, ncclSuccess);
  if (is_due && comm->unissued) {
    Launch *launch = comm->unissued;
    comm->unissued = NULL, comm->unfinished++;
    reserve(launch->stream, false);
    enqueue(launch->stream, run_launch, launch);
  }
  return *state = comm->state, ncclSuccess;
}

ncclResult_t ncclGroupStart(void) { return group_depth++, ncclSuccess; }

ncclResult_t ncclGroupEnd(void) {
  REQUIRE(group_depth > 0, "a group must have been started on this thread");
  if (--group_depth > 0 || !group) return ncclSuccess;
  ncclComm_t comm = group->comm;
  groups++;
  if (comm->is_blocking) {
    comm->unfinished++;
    enqueue(group->stream, run_launch, group);
    return group = NULL, ncclSuccess;
  }
  reserve(group->stream, true);
  comm->unissued = group, comm->polls = 2, group = NULL;
  ncclResult_t was = ncclSuccess;
  return atomic_compare_exchange_strong(&comm->state, &was, ncclInProgress) ? ncclInProgress : was;
}

// `inputs` and `outputs` count the blocks that this rank reads and writes.
static ncclResult_t add(Terms terms, const void *input, int inputs, void *output, int outputs,
                        ncclComm_t comm, cudaStream_t stream) {
  require_ready(comm);
  REQUIRE(terms.op <= ncclAvg && terms.root < comm->wires.size, "the op and the rank must exist");
  REQUIRE(device_of(stream) == comm->device, "the stream must be on the communicator's device");
  size_t bytes = terms.count * size_of(terms.type), own = comm->wires.rank * bytes;
  char *from = inputs ? device_bytes(comm->device, (CUdeviceptr)input, inputs * bytes) : NULL;
  char *to = outputs ? device_bytes(comm->device, (CUdeviceptr)output, outputs * bytes) : NULL;
  bool are_apart = !from || !to || from + inputs * bytes <= to || to + outputs * bytes <= from;
  REQUIRE(are_apart || from + (inputs > 1) * own == to + (outputs > 1) * own,
          "buffers may overlap only as the in-place form has it");
  ncclGroupStart();
  if (!group) *(group = malloc(sizeof *group)) = (Launch){comm, stream};
  REQUIRE(group->comm == comm && group->stream == stream && group->count < MOST_CALLS,
          "this stand-in's groups have one communicator and one stream");
  group->calls[group->count++] = (Call){terms, from, to};
  return ncclGroupEnd();
}

ncclResult_t ncclBroadcast(const void *input, void *output, size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, cudaStream_t stream) {
  Terms terms = {BROADCAST, count, type, 0, root};
  return add(terms, input, comm->wires.rank == root, output, 1, comm, stream);
}

ncclResult_t ncclReduce(const void *input, void *output, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  Terms terms = {REDUCE, count, type, op, root};
  return add(terms, input, 1, output, comm->wires.rank == root, comm, stream);
}

ncclResult_t ncclAllReduce(const void *input, void *output, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return add((Terms){ALL_REDUCE, count, type, op}, input, 1, output, 1, comm, stream);
}

ncclResult_t ncclAllGather(const void *input, void *output, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return add((Terms){ALL_GATHER, count, type}, input, 1, output, comm->wires.size, comm, stream);
}

ncclResult_t ncclReduceScatter(const void *input, void *output, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  Terms terms = {REDUCE_SCATTER, count, type, op};
  return add(terms, input, comm->wires.size, output, 1, comm, stream);
}

ncclResult_t ncclSend(const void *input, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return add((Terms){SEND, count, type, 0, peer}, input, 1, NULL, 0, comm, stream);
}

ncclResult_t ncclRecv(void *output, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return add((Terms){RECV, count, type, 0, peer}, NULL, 0, output, 1, comm, stream);
}
