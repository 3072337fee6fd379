// The example transport with one fault, which FAULT names when it is loaded. With no FAULT, it
// rightly holds what it is given until it is flushed.

#define rallier_plugin_entry sound_entry
#include "../../plugins/example/plain.c"
#undef rallier_plugin_entry
#include <string.h>

static ptrdiff_t overcount(void *link, const uint8_t *head, size_t head_length, const uint8_t *body,
                           size_t body_length, RallierError *error) {
  try_send(link, head, head_length, body, body_length, error);
  return head_length + body_length + 1;
}

static ptrdiff_t complain(void *link, size_t wanted, const uint8_t **bytes, RallierError *error) {
  strcpy(error->text, "the cable is on fire");
  return RALLIER_FAILED;
}

static ptrdiff_t flip(void *link, size_t wanted, const uint8_t **bytes, RallierError *error) {
  ptrdiff_t count = peek(link, wanted, bytes, error);
  if (count > 5000) ((uint8_t *)*bytes)[5000] ^= 1;
  return count;
}

static uint32_t oversleep(void *link, uint32_t directions) { return RALLIER_RECV; }

static uint32_t never_settle(void *link) { return 0; }

// A link, followed by the bytes that it holds.
typedef struct {
  Link link;
  size_t length;
  uint8_t held[3000];
} Holding;

static int32_t open_holding(void *context, int32_t socket, const RallierLinkOptions *options,
                            void **opened, RallierError *error) {
  Holding *holding = *opened = calloc(1, sizeof *holding);
  holding->link.socket = socket;
  return RALLIER_OK;
}

static ptrdiff_t flush(void *link, RallierError *error) {
  Holding *holding = link;
  ptrdiff_t sent = try_send(link, NULL, 0, holding->held, holding->length, error);
  if (sent < 0) return sent;
  memmove(holding->held, holding->held + sent, holding->length -= sent);
  return holding->length == 0;
}

static ptrdiff_t hold(void *link, const uint8_t *head, size_t head_length, const uint8_t *body,
                      size_t body_length, RallierError *error) {
  Holding *holding = link;
  if (holding->length + head_length + body_length > sizeof holding->held) {
    ptrdiff_t flushed = flush(link, error);
    return flushed < 1 ? flushed : try_send(link, head, head_length, body, body_length, error);
  }
  memcpy(holding->held + holding->length, head, head_length);
  memcpy(holding->held + holding->length + head_length, body, body_length);
  holding->length += head_length + body_length;
  return head_length + body_length;
}

// It is wrong only when the socket is full.
static ptrdiff_t pretend_to_flush(void *link, RallierError *error) {
  return flush(link, error) < 0 ? RALLIER_CLOSED : 1;
}

const RallierPlugin *rallier_plugin_entry(const RallierHost *host, RallierError *error) {
  static const RallierCollectives empty = {.size = sizeof empty, .version = RALLIER_ABI_VERSION};
  const char *fault = getenv("FAULT") ? getenv("FAULT") : "";
  if (!strcmp(fault, "version")) plugin.version = 99;
  if (!strcmp(fault, "short")) transport.size = 40;
  if (!strcmp(fault, "null")) transport.peek = NULL;
  if (!strcmp(fault, "collectives")) plugin.collectives = &empty;
  if (!strcmp(fault, "count")) transport.try_send = overcount;
  if (!strcmp(fault, "text")) transport.peek = complain;
  if (!strcmp(fault, "flip")) transport.peek = flip;
  if (!strcmp(fault, "sleep")) transport.arm = oversleep;
  if (!strcmp(fault, "unsettled")) transport.is_settled = never_settle;
  if (!strcmp(fault, "cost")) transport.local_cost.per_byte = -1;
  if (!*fault || !strcmp(fault, "hold") || !strcmp(fault, "pretend")) {
    transport.open = open_holding;
    transport.try_send = hold;
    transport.try_flush = !*fault ? flush : !strcmp(fault, "pretend") ? pretend_to_flush : NULL;
  }
  // The table as the first release had it, with nonsense behind it.
  if (!strcmp(fault, "old")) {
    transport.size = offsetof(RallierTransport, in_flight);
    memset(&transport.in_flight, 0xff, sizeof transport - transport.size);
  }
  return sound_entry(host, error);
}
