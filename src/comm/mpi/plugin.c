/* MPI's blocking calls spin. These start the non-blocking ones, and sleep between tests. */
#include "comm/mpi/plugin.h"

#include "base/util.h"

#include <limits.h>
#include <mpi.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>

struct lt_mpi_comm {
    MPI_Comm comm;
    bool finalizes; /* MPI was not running before */
};

enum { NO_THREADS = -1, TOO_LARGE = -2, NO_MEMORY = -3, USED_UP = -4 };

/* Yields through a short wait. After that it naps for a thirtieth of the time waited, which is the most by
 * which a nap prolongs a wait, up to 2 ms when idle. */
static void pause_since(double start) {
    double waited = lt_now() - start;
    if (waited < 200e-6)
        sched_yield();
    else
        nanosleep(&(struct timespec){.tv_nsec = (long)(1e9 * LT_MIN(waited / 30, 2e-3))}, NULL);
}

/* `code` is what starting the request gave. */
static int finish(int code, MPI_Request *request) {
    int done = 0;
    for (double start = lt_now(); !code && !(code = MPI_Test(request, &done, MPI_STATUS_IGNORE)) && !done;)
        pause_since(start);
    return code;
}

static int split_from(MPI_Comm whole, int colour, lt_mpi_comm **part, int *rank, int *size) {
    MPI_Comm comm;
    int code = MPI_Comm_split(whole, colour, 0, &comm);
    if (code)
        return code;
    MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
    MPI_Comm_rank(comm, rank);
    MPI_Comm_size(comm, size);
    *part = calloc(1, sizeof **part);
    if (!*part)
        return NO_MEMORY;
    (*part)->comm = comm;
    return MPI_SUCCESS;
}

static int split(lt_mpi_comm *comm, int colour, lt_mpi_comm **part, int *rank, int *size) {
    return split_from(comm->comm, colour, part, rank, size);
}

static void release(lt_mpi_comm *part) {
    MPI_Comm_free(&part->comm);
    free(part);
}

static int join(lt_mpi_comm **world, int *rank, int *size) {
    int running, ended, threads;
    MPI_Initialized(&running);
    MPI_Finalized(&ended);
    if (ended)
        return USED_UP;
    int code =
        running ? MPI_Query_thread(&threads) : MPI_Init_thread(NULL, NULL, MPI_THREAD_MULTIPLE, &threads);
    if (!code)
        code = threads < MPI_THREAD_MULTIPLE ? NO_THREADS : split_from(MPI_COMM_WORLD, 0, world, rank, size);
    if (!code)
        (*world)->finalizes = !running;
    return code;
}

static void leave(lt_mpi_comm *world) {
    bool finalizes = world->finalizes;
    release(world);
    if (finalizes)
        MPI_Finalize();
}

static int all_reduce(lt_mpi_comm *comm, float *data, size_t count) {
    MPI_Request request;
    if (count > INT_MAX)
        return TOO_LARGE;
    return finish(MPI_Iallreduce(MPI_IN_PLACE, data, (int)count, MPI_FLOAT, MPI_SUM, comm->comm, &request),
                  &request);
}

static int exchange(__typeof__(MPI_Ialltoall) *start, MPI_Comm comm, const void *from, void *to,
                    size_t bytes) {
    MPI_Request request;
    if (bytes > INT_MAX)
        return TOO_LARGE;
    return finish(start(from, (int)bytes, MPI_BYTE, to, (int)bytes, MPI_BYTE, comm, &request), &request);
}

static int all_gather(lt_mpi_comm *comm, const void *own, void *all, size_t bytes) {
    return exchange(MPI_Iallgather, comm->comm, own, all, bytes);
}

static int all_to_all(lt_mpi_comm *comm, const void *sent, void *received, size_t bytes) {
    return exchange(MPI_Ialltoall, comm->comm, sent, received, bytes);
}

static int send_to(lt_mpi_comm *comm, int peer, const void *data, size_t bytes) {
    MPI_Request request;
    if (bytes > INT_MAX)
        return TOO_LARGE;
    return finish(MPI_Isend(data, (int)bytes, MPI_BYTE, peer, 0, comm->comm, &request), &request);
}

static int probe(lt_mpi_comm *comm, int peer, size_t *bytes) {
    MPI_Status status;
    int code, found = 0, count = 0;
    for (double start = lt_now(); !(code = MPI_Iprobe(peer, 0, comm->comm, &found, &status)) && !found;)
        pause_since(start);
    if (!code)
        code = MPI_Get_count(&status, MPI_BYTE, &count);
    *bytes = (size_t)count;
    return code;
}

static int receive_from(lt_mpi_comm *comm, int peer, void *data, size_t bytes) {
    MPI_Request request;
    if (bytes > INT_MAX)
        return TOO_LARGE;
    return finish(MPI_Irecv(data, (int)bytes, MPI_BYTE, peer, 0, comm->comm, &request), &request);
}

static void describe(int code, char *text, size_t capacity) {
    static const char *const own[] = {
        [-NO_THREADS] = "it does not offer MPI_THREAD_MULTIPLE",
        [-TOO_LARGE] = "a message is over 2 GiB; lower --max-num-batched-tokens",
        [-NO_MEMORY] = "out of memory",
        [-USED_UP] = "it has been finalised, and a process can start it only once"};
    char message[MPI_MAX_ERROR_STRING] = "";
    int length;
    if (code > 0)
        MPI_Error_string(code, message, &length);
    snprintf(text, capacity, "%s", code < 0 ? own[-code] : message);
}

extern const lt_mpi_plugin LT_MPI_PLUGIN_SYMBOL;
const lt_mpi_plugin LT_MPI_PLUGIN_SYMBOL = {join,       leave,   split, release,      all_reduce, all_gather,
                                            all_to_all, send_to, probe, receive_from, describe};
