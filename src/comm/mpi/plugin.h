/* The MPI plug-in: the only code that links against MPI, so that the program starts on machines without. */
#ifndef LT_COMM_MPI_PLUGIN_H
#define LT_COMM_MPI_PLUGIN_H

#include <stddef.h>

#define LT_MPI_PLUGIN_FILE "liblatens_mpi.so"

/* It changes with the table. */
#define LT_MPI_PLUGIN_SYMBOL latens_mpi_plugin_1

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
    int (*send)(lt_mpi_comm *comm, int peer, const void *data, size_t bytes);
    int (*probe)(lt_mpi_comm *comm, int peer, size_t *bytes);
    int (*receive)(lt_mpi_comm *comm, int peer, void *data, size_t bytes);

    void (*describe)(int code, char *text, size_t capacity);
} lt_mpi_plugin;

#endif
