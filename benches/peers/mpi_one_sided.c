// Times MPI's one-sided calls on an MPI_Win_allocate window between two ranks, by the method in compare.py.
// usage: mpi_one_sided signal|put|get|memcpy BYTES
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { BATCHES = 7, DATA_AT = 128 };
static const double BATCH_SECONDS = 0.04;
static int rank, bytes, is_over_tcp;
static char *own, *base;
static uint64_t trips;
static MPI_Win window;

// MPI orders two puts only through a flush. Over TCP that is a round trip, which it is spared: one socket keeps order.
static void put_signal(void) {
    MPI_Put(own, bytes, MPI_BYTE, !rank, DATA_AT, bytes, MPI_BYTE, window);
    if (!is_over_tcp) MPI_Win_flush(!rank, window);
    MPI_Put(&trips, 1, MPI_UINT64_T, !rank, 0, 1, MPI_UINT64_T, window);
    MPI_Win_flush_local(!rank, window);
}

// Without shared memory, nothing arrives unless the library is called.
static void await_signal(void) {
    for (int found; *(volatile uint64_t *)base < trips;)
        if (is_over_tcp) MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, &found, MPI_STATUS_IGNORE);
    MPI_Win_sync(window);
}

static void run(char op) {
    trips++;
    if (op == 's') {
        if (rank == 1) await_signal();
        put_signal();
        if (rank == 0) await_signal();
    } else if (rank == 0 && op == 'm') {
        memcpy(base + DATA_AT, own, bytes);
        __asm__ volatile("" ::: "memory");
    } else if (rank == 0) {
        if (op == 'p') MPI_Put(own, bytes, MPI_BYTE, 1, DATA_AT, bytes, MPI_BYTE, window);
        if (op == 'g') MPI_Get(own, bytes, MPI_BYTE, 1, DATA_AT, bytes, MPI_BYTE, window);
        MPI_Win_flush_local(1, window);
    }
}

// Seconds per call on the slowest rank.
static double batch(char op, int calls) {
    MPI_Barrier(MPI_COMM_WORLD);
    double start = MPI_Wtime();
    for (int i = 0; i < calls; i++) run(op);
    MPI_Win_flush(!rank, window);
    double seconds = (MPI_Wtime() - start) / calls;
    MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return seconds;
}

static int ascending(const void *a, const void *b) {
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (argc != 3) {
        fprintf(stderr, "usage: mpi_one_sided signal|put|get|memcpy BYTES\n");
        MPI_Abort(MPI_COMM_WORLD, 2);
    }
    char op = argv[1][0];
    is_over_tcp = getenv("OVER_TCP") != NULL;
    bytes = atoi(argv[2]);
    own = memset(malloc(bytes), 1, bytes);
    MPI_Win_allocate(DATA_AT + bytes, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &base, &window);
    memset(base, 0, DATA_AT + bytes);
    MPI_Win_lock_all(MPI_MODE_NOCHECK, window);
    batch(op, 2); // Warms up.
    int calls = BATCH_SECONDS / batch(op, 10);
    double seconds[BATCHES];
    for (int b = 0; b < BATCHES; b++) seconds[b] = batch(op, calls < 2 ? 2 : calls);
    qsort(seconds, BATCHES, sizeof *seconds, ascending);
    if (rank == 0) printf("{\"bytes\":%d,\"time_us\":%.4f}\n", bytes, seconds[BATCHES / 2] * 1e6);
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
    MPI_Finalize();
}
