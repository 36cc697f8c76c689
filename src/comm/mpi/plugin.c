/* MPI's blocking calls spin. These start the non-blocking ones, and sleep between tests. */
#include "comm/mpi/plugin.h"

#include "base/util.h"

#include <limits.h>
#include <mpi.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

struct lt_mpi_comm {
    MPI_Comm comm;
    bool finalizes; /* MPI was not running before */
    lt_mpi_comm *world;
    atomic_bool abandoned; /* only the world's flag is used */
};

enum { NO_THREADS = -1, TOO_LARGE = -2, NO_MEMORY = -3, USED_UP = -4, ABANDONED = -5 };
enum { MESSAGE_TAG, HEARTBEAT_TAG };

/* Yields through a short wait. After that it naps for a thirtieth of the time waited, which is the most by
 * which a nap prolongs a wait, up to 2 ms when idle. */
static void pause_since(double start) {
    double waited = lt_now() - start;
    if (waited < 200e-6)
        sched_yield();
    else
        nanosleep(&(struct timespec){.tv_nsec = (long)(1e9 * LT_MIN(waited / 30, 2e-3))}, NULL);
}

/* Waits for a request. `code` is the result of starting it. */
static int finish(const lt_mpi_comm *comm, int code, MPI_Request *request) {
    int done = 0;
    for (double start = lt_now(); !code && !(code = MPI_Test(request, &done, MPI_STATUS_IGNORE)) && !done;) {
        if (comm->world->abandoned)
            return ABANDONED;
        pause_since(start);
    }
    return code;
}

/* With `world` NULL, the new communicator becomes the world. */
static int split_from(MPI_Comm whole, lt_mpi_comm *world, int colour, lt_mpi_comm **part, int *rank,
                      int *size) {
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
    (*part)->world = world ? world : *part;
    return MPI_SUCCESS;
}

static int split(lt_mpi_comm *comm, int colour, lt_mpi_comm **part, int *rank, int *size) {
    MPI_Request request; /* splitting cannot be abandoned, so it waits here for the last rank */
    int code = finish(comm, MPI_Ibarrier(comm->comm, &request), &request);
    return code ? code : split_from(comm->comm, comm->world, colour, part, rank, size);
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
        code = threads < MPI_THREAD_MULTIPLE ? NO_THREADS
                                             : split_from(MPI_COMM_WORLD, NULL, 0, world, rank, size);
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
    return finish(comm,
                  MPI_Iallreduce(MPI_IN_PLACE, data, (int)count, MPI_FLOAT, MPI_SUM, comm->comm, &request),
                  &request);
}

static int exchange(__typeof__(MPI_Ialltoall) *start, const lt_mpi_comm *comm, const void *from, void *to,
                    size_t bytes) {
    MPI_Request request;
    if (bytes > INT_MAX)
        return TOO_LARGE;
    return finish(comm, start(from, (int)bytes, MPI_BYTE, to, (int)bytes, MPI_BYTE, comm->comm, &request),
                  &request);
}

static int all_gather(lt_mpi_comm *comm, const void *own, void *all, size_t bytes) {
    int rank = 0;
    MPI_Comm_rank(comm->comm, &rank);
    bool in_place = own == (char *)all + (size_t)rank * bytes;
    return exchange(MPI_Iallgather, comm, in_place ? MPI_IN_PLACE : own, all, bytes);
}

static int all_to_all(lt_mpi_comm *comm, const void *sent, void *received, size_t bytes) {
    return exchange(MPI_Ialltoall, comm, sent, received, bytes);
}

static int broadcast(lt_mpi_comm *comm, int root, void *data, size_t bytes) {
    MPI_Request request;
    if (bytes > INT_MAX)
        return TOO_LARGE;
    return finish(comm, MPI_Ibcast(data, (int)bytes, MPI_BYTE, root, comm->comm, &request), &request);
}

static int reduce(lt_mpi_comm *comm, int root, const float *data, float *sums, size_t count) {
    MPI_Request request;
    if (count > INT_MAX)
        return TOO_LARGE;
    return finish(comm, MPI_Ireduce(data, sums, (int)count, MPI_FLOAT, MPI_SUM, root, comm->comm, &request),
                  &request);
}

static int send_to(lt_mpi_comm *comm, int peer, const void *data, size_t bytes) {
    MPI_Request request;
    if (bytes > INT_MAX)
        return TOO_LARGE;
    return finish(comm, MPI_Isend(data, (int)bytes, MPI_BYTE, peer, MESSAGE_TAG, comm->comm, &request),
                  &request);
}

static int probe(lt_mpi_comm *comm, int peer, size_t *bytes) {
    MPI_Status status;
    int code, found = 0, count = 0;
    for (double start = lt_now();
         !(code = MPI_Iprobe(peer, MESSAGE_TAG, comm->comm, &found, &status)) && !found;) {
        if (comm->world->abandoned)
            return ABANDONED;
        pause_since(start);
    }
    if (!code)
        code = MPI_Get_count(&status, MPI_BYTE, &count);
    *bytes = (size_t)count;
    return code;
}

static int receive_from(lt_mpi_comm *comm, int peer, void *data, size_t bytes) {
    MPI_Request request;
    if (bytes > INT_MAX)
        return TOO_LARGE;
    return finish(comm,
                  MPI_Irecv(data, (int)bytes, MPI_BYTE, peer < 0 ? MPI_ANY_SOURCE : peer, MESSAGE_TAG,
                            comm->comm, &request),
                  &request);
}

static int send_heartbeat(lt_mpi_comm *world, int peer) {
    MPI_Request request;
    int code = MPI_Isend(NULL, 0, MPI_BYTE, peer, HEARTBEAT_TAG, world->comm, &request);
    return code ? code : MPI_Request_free(&request);
}

static int take_heartbeat(lt_mpi_comm *world, int *peer) {
    MPI_Status status;
    int code = 0, found = 0;
    for (int probes = 0; probes < 2 && !code && !found; probes++) /* the first may only make progress */
        code = MPI_Iprobe(MPI_ANY_SOURCE, HEARTBEAT_TAG, world->comm, &found, &status);
    *peer = found ? status.MPI_SOURCE : -1;
    return found ? MPI_Recv(NULL, 0, MPI_BYTE, *peer, HEARTBEAT_TAG, world->comm, MPI_STATUS_IGNORE) : code;
}

static void abandon(lt_mpi_comm *world) {
    world->abandoned = true;
}

static void describe(int code, char *text, size_t capacity) {
    static const char *const own[] = {
        [-NO_THREADS] = "it does not offer MPI_THREAD_MULTIPLE",
        [-TOO_LARGE] = "a message is over 2 GiB; lower --max-num-batched-tokens",
        [-NO_MEMORY] = "out of memory",
        [-USED_UP] = "it has been finalised, and a process can start it only once",
        [-ABANDONED] = "the job has failed"};
    char message[MPI_MAX_ERROR_STRING] = "";
    int length;
    if (code > 0)
        MPI_Error_string(code, message, &length);
    snprintf(text, capacity, "%s", code < 0 ? own[-code] : message);
}

extern const lt_mpi_plugin LT_MPI_PLUGIN_SYMBOL;
const lt_mpi_plugin LT_MPI_PLUGIN_SYMBOL = {.join = join,
                                            .leave = leave,
                                            .split = split,
                                            .release = release,
                                            .all_reduce = all_reduce,
                                            .all_gather = all_gather,
                                            .all_to_all = all_to_all,
                                            .broadcast = broadcast,
                                            .reduce = reduce,
                                            .send = send_to,
                                            .probe = probe,
                                            .receive = receive_from,
                                            .send_heartbeat = send_heartbeat,
                                            .take_heartbeat = take_heartbeat,
                                            .abandon = abandon,
                                            .describe = describe};
