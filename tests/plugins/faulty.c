// The example transport with one fault, which FAULT names when it is loaded.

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

const RallierPlugin *rallier_plugin_entry(const RallierHost *host, RallierError *error) {
  static const RallierCollectives empty = {.size = sizeof empty, .version = RALLIER_ABI_VERSION};
  const char *fault = getenv("FAULT");
  if (!strcmp(fault, "version")) plugin.version = 99;
  if (!strcmp(fault, "short")) transport.size = 40;
  if (!strcmp(fault, "null")) transport.peek = NULL;
  if (!strcmp(fault, "collectives")) plugin.collectives = &empty;
  if (!strcmp(fault, "count")) transport.try_send = overcount;
  if (!strcmp(fault, "text")) transport.peek = complain;
  if (!strcmp(fault, "flip")) transport.peek = flip;
  if (!strcmp(fault, "sleep")) transport.arm = oversleep;
  return sound_entry(host, error);
}
