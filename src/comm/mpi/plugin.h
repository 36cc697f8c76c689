/* The MPI plug-in: the only code that links against MPI, so that the program starts on machines without. */
#ifndef LT_COMM_MPI_PLUGIN_H
#define LT_COMM_MPI_PLUGIN_H

#include <stddef.h>

#define LT_MPI_PLUGIN_FILE "liblatens_mpi.so"

/* The symbol's number changes whenever lt_mpi_plugin does. */
#define LT_MPI_PLUGIN_SYMBOL latens_mpi_plugin_3

typedef struct lt_mpi_comm lt_mpi_comm;

/* Calls return when they are complete, with 0 or a code for `describe`. */
typedef struct lt_mpi_plugin {
    int (*join)(lt_mpi_comm **world, int *rank, int *size);
    void (*leave)(lt_mpi_comm *world);
    /* The ranks that give the same colour, in order. */
    int (*split)(lt_mpi_comm *comm, int colour, lt_mpi_comm **part, int *rank, int *size);
    void (*release)(lt_mpi_comm *part);

    int (*all_reduce)(lt_mpi_comm *comm, float *data, size_t count);
    int (*all_gather)(lt_mpi_comm *comm, const void *own, void *all, size_t bytes);
    int (*all_to_all)(lt_mpi_comm *comm, const void *sent, void *received, size_t bytes);
    int (*broadcast)(lt_mpi_comm *comm, int root, void *data, size_t bytes);
    int (*reduce)(lt_mpi_comm *comm, int root, const float *data, float *sums, size_t count);
    int (*send)(lt_mpi_comm *comm, int peer, const void *data, size_t bytes);
    int (*probe)(lt_mpi_comm *comm, int peer, size_t *bytes);
    int (*receive)(lt_mpi_comm *comm, int peer, void *data, size_t bytes); /* from any peer if below 0 */

    /* Heartbeats have a tag of their own, so no other call receives them. Neither function waits. *peer is -1
     * when no heartbeat has arrived. */
    int (*send_heartbeat)(lt_mpi_comm *world, int peer);
    int (*take_heartbeat)(lt_mpi_comm *world, int *peer);
    /* Makes every wait on the world, and on communicators split from it, fail now and later. For any thread.
     */
    void (*abandon)(lt_mpi_comm *world);

    void (*describe)(int code, char *text, size_t capacity);
} lt_mpi_plugin;

#endif
