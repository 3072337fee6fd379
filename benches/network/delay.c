// delay MICROSECONDS MBIT TUN...: a switch that holds every packet for that long, for kernels without
// netem, and whose ports send at that rate. The Nth device has the address 10.0.0.N. It prints a
// line once it has made them all.
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <linux/if.h>
#include <linux/if_tun.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/queue.h>
#include <time.h>
#include <unistd.h>

enum { MOST_DEVICES = 64, MTU = 65536, SECOND = 1000000000 };

struct packet {
    STAILQ_ENTRY(packet) next;
    long long due;
    long length;
    unsigned char bytes[];
};

static struct pollfd devices[MOST_DEVICES];
static STAILQ_HEAD(, packet) queues[MOST_DEVICES];
static long long last_due[MOST_DEVICES];

static long long now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * (long long)SECOND + time.tv_nsec;
}

// Hands a device the packets that are due. Returns the nanoseconds until the next is.
static long long deliver(int to) {
    for (struct packet *first; (first = STAILQ_FIRST(&queues[to])); free(first)) {
        long long wait = first->due - now();
        if (wait > 0) return wait;
        if (write(devices[to].fd, first->bytes, first->length) < 0) warn("a packet is lost");
        STAILQ_REMOVE_HEAD(&queues[to], next);
    }
    return SECOND;
}

static void hold(int to, const unsigned char *bytes, long length, long long delay, long mbit) {
    struct packet *packet = malloc(sizeof *packet + length);
    if (!packet) err(1, "malloc");
    // The sender's limit lets a lone packet through at once, so its time on the wire is charged here.
    long long arrival = now() + delay, turn = arrival > last_due[to] ? arrival : last_due[to];
    packet->due = last_due[to] = turn + length * 8000 / mbit;
    packet->length = length;
    memcpy(packet->bytes, bytes, length);
    STAILQ_INSERT_TAIL(&queues[to], packet, next);
}

int main(int argc, char **argv) {
    int count = argc - 3;
    if (count < 1 || count > MOST_DEVICES || atol(argv[2]) < 1) errx(2, "usage: delay MICROSECONDS MBIT TUN...");
    for (int i = 0; i < count; i++) {
        struct ifreq request = {.ifr_flags = IFF_TUN | IFF_NO_PI};
        snprintf(request.ifr_name, IFNAMSIZ, "%s", argv[i + 3]);
        devices[i] = (struct pollfd){open("/dev/net/tun", O_RDWR | O_NONBLOCK), POLLIN, 0};
        if (ioctl(devices[i].fd, TUNSETIFF, &request)) err(1, "%s", request.ifr_name);
        STAILQ_INIT(&queues[i]);
    }
    prctl(PR_SET_TIMERSLACK, 1);
    puts("ready");
    fflush(stdout);
    static unsigned char bytes[MTU];
    for (;;) {
        long long wait = SECOND - 1;
        for (int i = 0; i < count; i++) {
            long long own = deliver(i);
            if (own < wait) wait = own;
        }
        ppoll(devices, count, &(struct timespec){0, wait}, NULL);
        for (int i = 0; i < count; i++)
            for (long length; devices[i].revents && (length = read(devices[i].fd, bytes, MTU)) > 0;) {
                int is_ipv4 = bytes[0] >> 4 == 4, to = bytes[19] - 1;
                if (is_ipv4 && to >= 0 && to < count) hold(to, bytes, length, 1000 * atoll(argv[1]), atol(argv[2]));
            }
    }
}
