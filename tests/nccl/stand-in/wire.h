// Moves bytes between the ranks of a communicator, over Unix sockets. As with NCCL, a peer that
// dies is waited for until the communicator is aborted, and one that aborts lets its neighbours'
// kernels finish on whatever their buffers held.

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#define MOST_RANKS 8

typedef struct {
  int rank, size;
  // What goes to this rank itself is written to the last one.
  int sockets[MOST_RANKS + 1];
  // A rank that aborts writes a byte to each of these.
  int alarms[MOST_RANKS + 1];
  atomic_bool is_aborted;
  // Whether a kernel is running, and whether one has gone on without a peer's bytes.
  bool is_kernel, is_stale;
} Wires;

typedef struct {
  int peer;
  bool is_send;
  char *bytes;
  size_t left;
} Transfer;

static void abort_wires(Wires *wires) {
  wires->is_aborted = true;
  for (int peer = 0; peer < wires->size; peer++) send(wires->alarms[peer], "", 1, MSG_NOSIGNAL);
}

// Transfers with one peer in one direction go in order. False if the communicator was aborted.
static bool move(Wires *wires, Transfer *transfers, int count) {
  while (!wires->is_aborted) {
    struct pollfd waits[2 * MOST_RANKS];
    bool is_busy[MOST_RANKS][2] = {0};
    int waiting = 0;
    for (Transfer *each = transfers; each < transfers + count; each++) {
      if (!each->left || is_busy[each->peer][each->is_send]) continue;
      bool is_looped = each->is_send && each->peer == wires->rank;
      int socket = wires->sockets[is_looped ? MOST_RANKS : each->peer];
      int flags = MSG_DONTWAIT | MSG_NOSIGNAL;
      bool has_aborted = recv(wires->alarms[each->peer], &(char){0}, 1, flags | MSG_PEEK) > 0;
      ssize_t moved = each->is_send ? send(socket, each->bytes, each->left, flags)
                                    : recv(socket, each->bytes, each->left, flags);
      if (moved > 0) each->bytes += moved, each->left -= moved;
      else if (wires->is_kernel && has_aborted) each->left = 0, wires->is_stale = true;
      if (!each->left) continue;
      is_busy[each->peer][each->is_send] = true;
      bool is_dead = moved == 0 || (moved < 0 && errno != EAGAIN);
      waits[waiting++] = (struct pollfd){is_dead ? -1 : socket, each->is_send ? POLLOUT : POLLIN};
    }
    if (!waiting) return true;
    poll(waits, waiting, 5);
  }
  return false;
}

// Every rank gives `bytes` at `own`, and gets everybody's in `all`.
static bool share(Wires *wires, const void *own, void *all, size_t bytes) {
  Transfer transfers[2 * MOST_RANKS];
  for (int peer = 0; peer < wires->size; peer++) {
    transfers[2 * peer] = (Transfer){peer, true, (char *)own, bytes};
    transfers[2 * peer + 1] = (Transfer){peer, false, (char *)all + peer * bytes, bytes};
  }
  return move(wires, transfers, 2 * wires->size);
}

static struct sockaddr_un address_of(uint64_t id, int lower, int higher) {
  struct sockaddr_un address = {AF_UNIX};
  sprintf(address.sun_path + 1, "nccl-stand-in-%lx-%d-%d", id, lower, higher);
  return address;
}

static bool connect_all(Wires *wires, int *sockets, uint64_t id) {
  int pair[2], type = SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK;
  socketpair(AF_UNIX, type, 0, pair);
  sockets[wires->rank] = pair[0], sockets[MOST_RANKS] = pair[1];
  for (int peer = 0; peer < wires->size; peer++) {
    if (peer == wires->rank) continue;
    int own = socket(AF_UNIX, type, 0), *slot = &sockets[peer];
    if (peer < wires->rank) {
      struct sockaddr_un at = address_of(id, peer, wires->rank);
      while (connect(*slot = own, (void *)&at, sizeof at) && !wires->is_aborted) usleep(500);
    } else {
      struct sockaddr_un at = address_of(id, wires->rank, peer);
      REQUIRE(!bind(own, (void *)&at, sizeof at) && !listen(own, 1), "ranks and ids must be unique");
      while ((*slot = accept4(own, NULL, NULL, SOCK_CLOEXEC)) < 0 && !wires->is_aborted) usleep(500);
      close(own);
    }
  }
  return !wires->is_aborted;
}
