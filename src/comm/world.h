/* The processes of an MPI job, and messages between their hosts. MPI is loaded when a process joins. A
 * waiting rank sleeps, so there may be more ranks than cores. */
#ifndef LT_COMM_WORLD_H
#define LT_COMM_WORLD_H

#include "base/containers.h"
#include "comm/watchdog.h"

/* Where a rank runs. */
typedef struct lt_site {
    int local_rank, local_ranks; /* among those on its machine */
    int sharing_cores;           /* the local ranks that may use the same cores */
    int sharing_rank;            /* among those */
} lt_site;

struct lt_world {
    int rank, size;
    lt_site site;
    const struct lt_mpi_plugin *mpi;
    struct lt_mpi_comm *comm;
    lt_watchdog *watchdog;
};

/* What a launcher such as mpirun or srun has told this process: 0 of 1 if there is none. */
void lt_launcher_says(int *rank, int *size);

/* Whether this build and this machine have what lt_world_join needs. */
latens_status lt_world_check_support(latens_error *error);

/* MPI lets a process join only once. `timeout` is the watchdog's. lt_world_leave waits for all ranks, unless
 * the job fails. */
latens_status lt_world_join(lt_world *world, double timeout, latens_error *error);
void lt_world_leave(lt_world *world);

/* `all` is [size][bytes]. */
latens_status lt_world_all_gather(lt_world *world, const void *own, void *all, size_t bytes,
                                  latens_error *error);

/* One thread may send while another receives. Messages between two ranks keep their order. */
latens_status lt_world_send(lt_world *world, int peer, const void *data, size_t bytes, latens_error *error);

/* lt_world_receive replaces what `message` holds. */
typedef LT_VEC(char) lt_message;
latens_status lt_world_receive(lt_world *world, int peer, lt_message *message, latens_error *error);

/* Turns one of the plug-in's results into a status. If the watchdog has a failure, that is the cause. */
latens_status lt_world_status(const lt_world *world, int code, latens_error *error);

/* The error for a result other than 0, in MPI's words. */
latens_status lt_mpi_error(const lt_world *world, int code, latens_error *error);

#endif
