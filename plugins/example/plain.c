// A whole transport in C, against the header alone: it uses the socket that it is given.
//
//   cc -shared -fPIC -I plugins/include plugins/example/plain.c -o librallier_plugin_plain.so
//   rallier doctor --plugin ./librallier_plugin_plain.so

#include <errno.h>
#include <rallier_plugin.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

typedef struct {
  int socket;
  // The bytes from `start` to `end` have arrived, and have not been consumed.
  size_t start, end;
  uint8_t arrived[1 << 16];
} Link;

// The count of a system call as the ABI has it: 0 for "not now", or a status.
static ptrdiff_t outcome(ssize_t count, RallierError *error) {
  if (count > 0) return count;
  if (count == 0 || errno == EPIPE || errno == ECONNRESET) return RALLIER_CLOSED;
  if (errno == EAGAIN || errno == EINTR) return 0;
  error->code = errno;
  return RALLIER_FAILED;
}

static int32_t open_link(void *context, int32_t socket, const RallierLinkOptions *options,
                         void **opened, RallierError *error) {
  (void)context, (void)options;
  Link *link = calloc(1, sizeof *link);
  if (!link) {
    close(socket);
    error->code = ENOMEM;
    return RALLIER_FAILED;
  }
  link->socket = socket;
  *opened = link;
  return RALLIER_OK;
}

static int32_t descriptor(void *link) { return ((Link *)link)->socket; }

static void close_link(void *link) {
  close(descriptor(link));
  free(link);
}

static ptrdiff_t try_send(void *link, const uint8_t *head, size_t head_length, const uint8_t *body,
                          size_t body_length, RallierError *error) {
  struct iovec parts[] = {{(void *)head, head_length}, {(void *)body, body_length}};
  struct msghdr message = {.msg_iov = parts, .msg_iovlen = 2};
  if (head_length + body_length == 0) return 0;
  return outcome(sendmsg(descriptor(link), &message, MSG_DONTWAIT | MSG_NOSIGNAL), error);
}

static ptrdiff_t peek(void *given, size_t wanted, const uint8_t **bytes, RallierError *error) {
  (void)wanted;
  Link *link = given;
  if (link->start == link->end) {
    ssize_t received = recv(link->socket, link->arrived, sizeof link->arrived, MSG_DONTWAIT);
    if (received <= 0) return outcome(received, error);
    link->start = 0;
    link->end = received;
  }
  *bytes = link->arrived + link->start;
  return link->end - link->start;
}

static void consume(void *link, size_t count) { ((Link *)link)->start += count; }

static uint32_t arm(void *given, uint32_t directions) {
  Link *link = given;
  return (directions & RALLIER_RECV) && link->start < link->end ? 0 : directions;
}

static RallierTransport transport = {
    .size = sizeof transport,
    .version = RALLIER_ABI_VERSION,
    .reach = RALLIER_REACH_HOST,
    .open = open_link,
    .close = close_link,
    .descriptor = descriptor,
    .try_send = try_send,
    .peek = peek,
    .consume = consume,
    .arm = arm,
};

static RallierPlugin plugin = {
    .size = sizeof plugin,
    .version = RALLIER_ABI_VERSION,
    .name = "plain",
    .transport = &transport,
};

const RallierPlugin *rallier_plugin_entry(const RallierHost *host, RallierError *error) {
  (void)error;
  host->log(RALLIER_LOG_INFO, "the plain transport is loaded");
  return &plugin;
}
