// Two spinning processes with no library in the way: a yardstick, not a proven bound.
// usage: bare shm|mapped|tcp BYTES[,BYTES...]
// "shm" is an f32 all-reduce of private buffers through a shared staging ring;
// "mapped" is one of buffers that both processes map, so nothing is staged;
// "tcp" exchanges an all-reduce's bytes over one loopback socket and adds nothing.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { BATCHES = 7, PIECE = 16384, SLOTS = 4, SOCKET_PIECE = 262144 };
struct lane {
    _Alignas(128) atomic_long step;
    _Alignas(128) float slot[SLOTS][PIECE];
};
static struct lane *lanes;
static float *mine, *theirs;
static char *scratch;
static int me, sock;
static long step;

// Returns once the other process has called it as often.
static void meet(void) {
    atomic_store_explicit(&lanes[me].step, ++step, memory_order_release);
    while (atomic_load_explicit(&lanes[!me].step, memory_order_acquire) < step) __builtin_ia32_pause();
}

static void staged(long count) {
    for (long at = 0; at < count; at += PIECE) {
        long n = count - at < PIECE ? count - at : PIECE;
        int s = step % SLOTS;
        memcpy(lanes[me].slot[s], mine + at, n * 4);
        meet();
        float *restrict to = mine + at, *restrict from = lanes[!me].slot[s];
        for (long i = 0; i < n; i++) to[i] += from[i];
    }
}

// Each process sums one half of the two buffers, and writes it to both.
static void mapped(long count) {
    long begin = me ? count / 2 : 0, end = me ? count : count / 2;
    float *restrict a = mine, *restrict b = theirs;
    meet();
    for (long i = begin; i < end; i++) a[i] = b[i] = a[i] + b[i];
    meet();
}

static void over_tcp(long count) {
    long bytes = count * 4, sent = 0, got = 0, n;
    while (sent < bytes || got < bytes) {
        long out = bytes - sent < SOCKET_PIECE ? bytes - sent : SOCKET_PIECE;
        long in = bytes - got < SOCKET_PIECE ? bytes - got : SOCKET_PIECE;
        if (out && (n = send(sock, (char *)mine + sent, out, MSG_DONTWAIT)) > 0) sent += n;
        if (in && (n = recv(sock, scratch, in, MSG_DONTWAIT)) > 0) got += n;
    }
}

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec * 1e-9;
}

static int ascending(const void *a, const void *b) {
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

static void measure(void (*run)(long), long bytes) {
    int calls = 3 + (64L << 20) / (bytes + 32768);
    double seconds[BATCHES];
    for (int b = 0; b < BATCHES; b++) {
        meet();
        double start = now();
        for (int i = 0; i < calls; i++) run(bytes / 4);
        seconds[b] = (now() - start) / calls;
    }
    qsort(seconds, BATCHES, sizeof *seconds, ascending);
    if (me == 0) printf("{\"bytes\":%ld,\"time_us\":%.3f}\n", bytes, seconds[BATCHES / 2] * 1e6);
}

int main(int argc, char **argv) {
    enum { MOST = 256 << 20 };
    if (argc != 3) return fprintf(stderr, "usage: bare shm|mapped|tcp BYTES[,BYTES...]\n"), 2;
    lanes = mmap(0, 2 * sizeof *lanes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    char *both = mmap(0, 2L * MOST, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    socklen_t length = sizeof address;
    int listener = socket(AF_INET, SOCK_STREAM, 0), on = 1;
    if (bind(listener, (void *)&address, length) || listen(listener, 1) ||
        getsockname(listener, (void *)&address, &length))
        return perror("listen"), 1;
    me = fork() == 0;
    alarm(120); // Or the survivor of a crash would spin for ever.
    sock = me ? socket(AF_INET, SOCK_STREAM, 0) : accept(listener, 0, 0);
    if (me && connect(sock, (void *)&address, length)) return perror("connect"), 1;
    setsockopt(sock, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    mine = malloc(MOST), scratch = malloc(SOCKET_PIECE);
    if (!strcmp(argv[1], "mapped")) mine = (float *)(both + me * MOST), theirs = (float *)(both + !me * MOST);
    for (char *size = strtok(argv[2], ","); size; size = strtok(NULL, ",")) {
        long bytes = atol(size);
        if (bytes < 4 || bytes > MOST) return fprintf(stderr, "sizes run from 4 to %d bytes\n", MOST), 2;
        for (long i = 0; i < bytes / 4; i++) mine[i] = me + i % 7 + 1;
        measure(theirs ? mapped : strcmp(argv[1], "tcp") ? staged : over_tcp, bytes);
    }
    if (me == 0) wait(0);
}
