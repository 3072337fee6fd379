// Rallier's plugin ABI. Generated from plugins/src/abi. MIT OR Apache-2.0.
//
// A plugin is a shared library that exports `rallier_plugin_entry`. These rules hold everywhere:
//
// - A table starts with its size and its version. Within a version it only grows, at its end, and
//   zero in a new field means the old behaviour. Read no field that lies beyond a table's size.
// - An entry must not be null, unless it says that it is optional.
// - Tables, and what they point to, stay valid and unchanged. A plugin is never unloaded.
// - Whoever allocates frees. A pointer that the host passes is lent until the call returns.
// - A negative result is a status. Bits of flags that a plugin does not know are ignored.
// - Nothing unwinds or jumps out of a call, and no call raises a signal: send with `MSG_NOSIGNAL`.

#ifndef RALLIER_PLUGIN_H
#define RALLIER_PLUGIN_H

#include <stddef.h>
#include <stdint.h>

// The version of the ABI that is described here.
#define RALLIER_ABI_VERSION 1

// The longest name of a plugin, in bytes.
#define RALLIER_MAX_NAME 32

// The room for an error's text, in bytes.
#define RALLIER_ERROR_TEXT 1020

// Success.
#define RALLIER_OK 0

// Something failed on this side. A negative status that the host does not know means the same.
#define RALLIER_FAILED -1

// The peer has ended the link, or died.
#define RALLIER_CLOSED -2

// The peer broke the plugin's own protocol.
#define RALLIER_CORRUPT -3

// This machine lacks a library or a device that the plugin needs.
#define RALLIER_UNSUPPORTED -4

// Something works worse than the user expects. Shown by default.
#define RALLIER_LOG_WARN 1

// A choice that was made, such as a device.
#define RALLIER_LOG_INFO 2

// Anything else.
#define RALLIER_LOG_DEBUG 3

// The bytes of the id by which the ranks of a new communicator find each other.
#define RALLIER_UNIQUE_ID 128

// The device that is the host itself. CUDA device `n` is `RALLIER_DEVICE_CUDA + n`.
#define RALLIER_DEVICE_CPU 0

// The first CUDA device.
#define RALLIER_DEVICE_CUDA 4294967296

// A hint that the communicator's work should go ahead of others'.
#define RALLIER_COMMUNICATOR_HIGH_PRIORITY 1

// The output holds the input too.
#define RALLIER_CALL_IN_PLACE 1

// This is the call's first `poll`.
#define RALLIER_CALL_FIRST 2

// It reaches the ranks of this machine, and is given Unix stream sockets.
#define RALLIER_REACH_HOST 1

// It reaches any rank, and is given TCP sockets.
#define RALLIER_REACH_NETWORK 2

// Of a link, room to send. Of a descriptor, being writable.
#define RALLIER_SEND 1

// Of a link, bytes to receive. Of a descriptor, being readable.
#define RALLIER_RECV 2

// Set at exactly one of a link's two ends.
#define RALLIER_LINK_DIALLED 1

// A hint that this link's traffic should go ahead of others'.
#define RALLIER_LINK_HIGH_PRIORITY 2

// `peek` lends bytes where the peer wrote them, at no cost of a copy.
#define RALLIER_TRANSPORT_LENDS_IN_PLACE 1

// A flag: collectives within a host may go through the library's own shared memory instead.
#define RALLIER_TRANSPORT_ALLOWS_SEGMENT 2

// Why a call failed. The host lends one to each call that can fail, with `code` 0 and `text`
// empty. The plugin fills it in only when it returns a negative status.
typedef struct {
  // An `errno` value, or 0.
  int32_t code;
  // What happened and what to do about it: UTF-8, ended by a zero byte.
  char text[RALLIER_ERROR_TEXT];
} RallierError;

// How to make one end of a link.
typedef struct {
  // `sizeof(RallierLinkOptions)`.
  uint32_t size;
  // `RALLIER_ABI_VERSION`.
  uint32_t version;
  // `RALLIER_LINK_` bits.
  uint64_t flags;
} RallierLinkOptions;

// The cost of a link in nanoseconds, by which the host chooses algorithms. A message of `m` bytes
// takes `per_message + m * per_byte + delay`. All zeros stand for the cost of a plain socket.
typedef struct {
  // How long each message occupies its sender.
  float per_message;
  // How long each byte occupies its sender.
  float per_byte;
  // How much later the receiver can go on.
  float delay;
} RallierLinkCost;

// A maker of links. A link is an ordered, reliable, bounded byte stream in each direction.
//
// Only `probe` and `open` may block. Calls on one link never overlap, but may come from
// different threads; calls on different links, and `open`, may overlap. A buffer of length 0 may
// have any address. After a negative status the host may still call any entry.
typedef struct {
  // `sizeof(RallierTransport)`.
  uint32_t size;
  // `RALLIER_ABI_VERSION`.
  uint32_t version;
  // `RALLIER_REACH_HOST` or `RALLIER_REACH_NETWORK`.
  uint32_t reach;
  // `RALLIER_TRANSPORT_` bits. A host ignores bits that it does not know.
  uint32_t flags;
  // The plugin's own, passed to `probe` and `open`.
  void *context;
  // Optional. Returns `RALLIER_OK` if this machine can use the transport.
  int32_t (*probe)(void *context, RallierError *error);
  // Makes one end of a link, while the peer makes the other, and stores it in `link`.
  //
  // `socket` is connected to the peer, authenticated, blocking, and has timeouts. It is the
  // plugin's to close, also on failure.
  int32_t (*open)(void *context,
                  int32_t socket,
                  const RallierLinkOptions *options,
                  void **link,
                  RallierError *error);
  // Frees a link. The peer receives what has arrived, and then `RALLIER_CLOSED`.
  void (*close)(void *link);
  // The descriptor on which the host sleeps. It stays open until `close`, no other link has
  // it, and `epoll` accepts it. The host only watches it.
  int32_t (*descriptor)(void *link);
  // Accepts a prefix of `head` followed by `body`, and returns its length: 0 if the link is
  // full. What it accepts must arrive with no further call on this end, unless there is a
  // `try_flush`.
  ptrdiff_t (*try_send)(void *link,
                        const uint8_t *head,
                        size_t head_length,
                        const uint8_t *body,
                        size_t body_length,
                        RallierError *error);
  // Points `bytes` at the next bytes that have arrived, and returns how many there are: 0 if
  // none yet. They stay valid until the next call on the link, and need no alignment. `wanted`
  // is a hint. All that arrived is lent before `RALLIER_CLOSED` is returned.
  ptrdiff_t (*peek)(void *link, size_t wanted, const uint8_t **bytes, RallierError *error);
  // Discards the first `count` of the bytes that `peek` lent, and wakes a peer that waits for
  // room.
  void (*consume)(void *link, size_t count);
  // Prepares for the host to sleep until one of `directions` is possible, or the link ends.
  // Returns the directions of the descriptor that will signal that, or 0 if the host should
  // try again now. Waking the host too early is harmless.
  uint32_t (*arm)(void *link, uint32_t directions);
  // Optional. Does `peek`, a copy of at most `length` bytes and `consume`, and returns the
  // count. Provide it if that saves a copy.
  ptrdiff_t (*try_recv)(void *link, uint8_t *into, size_t length, RallierError *error);
  // Optional; null means always. Nonzero if one of `directions` may be possible. The host spins
  // on it, so provide it if it needs no system call.
  uint32_t (*looks_ready)(void *link, uint32_t directions);
  // Optional; null means always. Nonzero if `close` would now lose nothing that was sent. The
  // host waits for that before it closes the link, while the peer lives.
  uint32_t (*is_settled)(void *link);
  // Optional. How much of what was sent is still on its way, in any unit. The host waits for
  // `is_settled` for as long as this changes, and for the gang's timeout after that.
  uint64_t (*in_flight)(void *link);
  // Optional; providing it lets the link hold what it has accepted. Pushes that out, and returns
  // 1 once all of it will arrive with no further call. After 0 the host waits for
  // `RALLIER_SEND`, and calls it again.
  ptrdiff_t (*try_flush)(void *link, RallierError *error);
  // The cost of a link between two ranks of one host.
  RallierLinkCost local_cost;
  // The cost of a link between two hosts.
  RallierLinkCost remote_cost;
} RallierTransport;

// How to make one rank's communicator.
typedef struct {
  // `sizeof(RallierCommunicatorOptions)`.
  uint32_t size;
  // `RALLIER_ABI_VERSION`.
  uint32_t version;
  // This rank in the new communicator.
  size_t rank;
  // Its number of ranks.
  size_t ranks;
  // One of those that `devices` gave.
  uint64_t device;
  // `RALLIER_COMMUNICATOR_` bits.
  uint64_t flags;
} RallierCommunicatorOptions;

// A call whose arguments the host has checked. Blocks lie in rank order.
typedef struct {
  // `sizeof(RallierCall)`.
  uint32_t size;
  // `RALLIER_ABI_VERSION`.
  uint32_t version;
  // From 0: barrier, broadcast, reduce, all_reduce, gather, scatter, all_gather,
  // reduce_scatter, all_to_all.
  uint32_t operation;
  // From 0: i8, i16, i32, i64, u8, u16, u32, u64, f16, bf16, f32, f64.
  uint32_t data_type;
  // From 0: sum, mean, product, min, max, and, or, xor. It is 0 where nothing is reduced.
  uint32_t reduction;
  // `RALLIER_CALL_` bits.
  uint32_t flags;
  // The root, or 0.
  size_t root;
  // The address of the output: on the host for `poll`, on the device for `enqueue`.
  uint64_t output;
  // Its bytes.
  size_t output_bytes;
  // The address of the input.
  uint64_t input;
  // Its bytes.
  size_t input_bytes;
  // The elements of each rank's block of the output, or null if the blocks are equal.
  const size_t *output_counts;
  // The same for the input.
  const size_t *input_counts;
  // For `enqueue`, the stream that orders the call.
  size_t stream;
} RallierCall;

// A maker of communicators, which run whole collectives by the plugin's own algorithms.
//
// The host sees to it that all ranks make the same calls, and watches for dead peers. No entry
// waits for a peer: `open`, `enqueue`, `split` and `close` only begin their work, and the host
// begins nothing else until `is_ready` says so. Calls on one communicator never overlap, but may
// come from different threads. After a negative status it is only destroyed.
typedef struct {
  // `sizeof(RallierCollectives)`.
  uint32_t size;
  // `RALLIER_ABI_VERSION`.
  uint32_t version;
  // The plugin's own, passed to the next four.
  void *context;
  // Stores up to `room` devices that this process can use, in the order of local ranks, and
  // returns how many it stored.
  ptrdiff_t (*devices)(void *context, uint64_t *devices, size_t room, RallierError *error);
  // Nonzero if it can run such a call. The numbers are those of `RallierCall`, and may be ones
  // that the plugin does not know.
  uint32_t (*supports)(void *context, uint32_t operation, uint32_t data_type, uint32_t reduction);
  // Stores a fresh id of `RALLIER_UNIQUE_ID` bytes. Rank 0 asks for it.
  int32_t (*unique_id)(void *context, uint8_t *id, RallierError *error);
  // Begins to make one rank's communicator, and stores it.
  int32_t (*open)(void *context,
                  const uint8_t *id,
                  const RallierCommunicatorOptions *options,
                  void **communicator,
                  RallierError *error);
  // Aborts what is unfinished, and frees it. It may block, but must end if the peers are dead.
  void (*destroy)(void *communicator);
  // Advances what was begun last. Returns 1 if that is done, and 0 if not yet.
  ptrdiff_t (*is_ready)(void *communicator, RallierError *error);
  // Advances a call on the host's memory. Returns 1 once its output is complete, and 0 before.
  // The buffers are lent anew to each poll.
  ptrdiff_t (*poll)(void *communicator, const RallierCall *call, RallierError *error);
  // Begins to put a call on the device's memory on its stream.
  ptrdiff_t (*enqueue)(void *communicator, const RallierCall *call, RallierError *error);
  // How many enqueued calls the device has yet to finish. This may be asked at any time.
  // A call that this rank may have aborted must never count as finished.
  ptrdiff_t (*unfinished)(void *communicator, RallierError *error);
  // Begins to make one communicator for each `colour`, and stores this rank's in `child`. Every
  // rank calls it; with null `options`, it gets none. The child is ready only after its parent.
  ptrdiff_t (*split)(void *communicator,
                     uint32_t colour,
                     const RallierCommunicatorOptions *options,
                     void **child,
                     RallierError *error);
  // Begins an orderly end, with no call unfinished.
  ptrdiff_t (*close)(void *communicator, RallierError *error);
  // Nonzero if a reduction that it supports keeps every rule of the host's, on this many ranks:
  // a NaN wins a min or a max, and a mean never overflows. Null means that all do.
  uint32_t (*keeps_rules)(void *context, uint32_t data_type, uint32_t reduction, size_t ranks);
  // Returns 1 if `stream` is recording its work as a graph, and 0 if not. It may be null.
  ptrdiff_t (*is_capturing)(void *communicator, size_t stream, RallierError *error);
  // Advances a copy from the device to `host`, or the other way if `to_device` is nonzero. It
  // runs after the work on `stream` and the enqueued calls. Returns how many bytes from the
  // start have been copied; after 0, the next call is for the same copy. `host` is lent anew
  // each time. If this is null, the host refuses reductions of device memory that it would
  // otherwise run itself.
  ptrdiff_t (*copy)(void *communicator,
                    uint8_t *host,
                    uint64_t device,
                    size_t bytes,
                    uint32_t to_device,
                    size_t stream,
                    RallierError *error);
  // Begins to put the first of `count` calls on their stream together, and returns how many: one
  // at least. They have one stream and do not overlap, and `unfinished` counts them as one call.
  // If this is null, the host enqueues them one by one.
  ptrdiff_t (*enqueue_group)(void *communicator,
                             const RallierCall *const *calls,
                             size_t count,
                             RallierError *error);
} RallierCollectives;

// What a plugin offers the host: at least one of the two tables.
typedef struct {
  // `sizeof(RallierPlugin)`.
  uint32_t size;
  // `RALLIER_ABI_VERSION`.
  uint32_t version;
  // Its name in `RALLIER_BACKEND`: 1 to `RALLIER_MAX_NAME` of `a-z`, `0-9` and `_`. Two ranks
  // are joined by a backend whose name they share.
  const char *name;
  // Byte streams, over which the host runs its own algorithms. Optional.
  const RallierTransport *transport;
  // Whole collectives, by the plugin's own algorithms. Optional.
  const RallierCollectives *collectives;
} RallierPlugin;

// What the host offers a plugin. It stays valid until the process ends.
typedef struct {
  // `sizeof(RallierHost)`.
  uint32_t size;
  // The newest version that the host speaks.
  uint32_t version;
  // Writes one line to the host's log, at a `RALLIER_LOG_` level. Any thread may call it.
  void (*log)(uint32_t level, const char *text);
} RallierHost;

// The type of `rallier_plugin_entry`, the one symbol that a plugin exports.
//
// It returns the plugin's table of the newest version that is not above the host's; if it has
// none, its oldest. It may be called more than once, from any thread, and should touch no
// device. On failure it fills in `error` and returns null. Its signature and `RallierError` are
// the same in every version.
typedef const RallierPlugin *(*RallierEntry)(const RallierHost *host, RallierError *error);

#ifdef __cplusplus
extern "C"
#endif
__attribute__((visibility("default")))
const RallierPlugin *rallier_plugin_entry(const RallierHost *host, RallierError *error);

#endif
