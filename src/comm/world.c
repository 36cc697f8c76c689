#include "comm/world.h"

#include "comm/mpi/plugin.h"

#include <dlfcn.h>
#include <limits.h>
#include <sched.h>
#include <stdlib.h>
#include <unistd.h>
#include <xxhash.h>

void lt_launcher_says(int *rank, int *size) {
    /* Open MPI's mpirun; MPICH's mpiexec and srun --mpi=pmi2; srun --mpi=pmix. */
    static const char *const names[][2] = {{"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
                                           {"PMI_RANK", "PMI_SIZE"},
                                           {"PMIX_RANK", "SLURM_STEP_NUM_TASKS"}};
    *rank = 0;
    *size = 1;
    for (size_t i = 0; i < LT_COUNT(names) && *size == 1; i++) {
        const char *own = getenv(names[i][0]), *all = getenv(names[i][1]);
        if (own && all) {
            *rank = (int)strtol(own, NULL, 10);
            *size = (int)strtol(all, NULL, 10);
        }
    }
}

/* The plug-in is found through the run path. It stays loaded, and global, since MPI loads components of its
 * own. */
static latens_status load_plugin(const lt_mpi_plugin **plugin, latens_error *error) {
    void *library = dlopen(LT_MPI_PLUGIN_FILE, RTLD_NOW | RTLD_GLOBAL | RTLD_NODELETE);
    *plugin = library ? dlsym(library, LT_STRING(LT_MPI_PLUGIN_SYMBOL)) : NULL;
    if (!*plugin)
        return LT_FAIL(
            error, LATENS_UNSUPPORTED,
            "several ranks need Open MPI; install openmpi-bin and libopenmpi-dev, and build again (%s)",
            dlerror());
    return LATENS_OK;
}

latens_status lt_world_check_support(latens_error *error) {
    const lt_mpi_plugin *plugin;
    return load_plugin(&plugin, error);
}

latens_status lt_world_status(const lt_world *world, int code, latens_error *error) {
    if (!code)
        return LATENS_OK;
    LT_TRY(lt_watchdog_check(world->watchdog, error));
    return lt_mpi_error(world, code, error);
}

latens_status lt_mpi_error(const lt_world *world, int code, latens_error *error) {
    char reason[256];
    world->mpi->describe(code, reason, sizeof reason);
    return LT_FAIL(error, LATENS_IO, "MPI failed: %s", reason);
}

static latens_status find_site(lt_world *world, latens_error *error) {
    char host[HOST_NAME_MAX + 1] = "";
    cpu_set_t cores;
    CPU_ZERO(&cores);
    gethostname(host, sizeof host - 1);
    sched_getaffinity(0, sizeof cores, &cores);
    struct {
        uint64_t host, cores;
    } own = {XXH3_64bits(host, sizeof host), XXH3_64bits(&cores, sizeof cores)},
      *all = calloc((size_t)world->size, sizeof own);
    latens_status status =
        all ? lt_world_all_gather(world, &own, all, sizeof own, error) : LT_FAIL_MEMORY(error);
    for (int rank = 0; status == LATENS_OK && rank < world->size; rank++) {
        bool local = all[rank].host == own.host;
        world->site.local_ranks += local;
        world->site.local_rank += local && rank < world->rank;
        bool shares = local && all[rank].cores == own.cores;
        world->site.sharing_cores += shares;
        world->site.sharing_rank += shares && rank < world->rank;
    }
    free(all);
    return status;
}

latens_status lt_world_join(lt_world *world, double timeout, latens_error *error) {
    *world = (lt_world){0};
    LT_TRY(load_plugin(&world->mpi, error));
    LT_TRY(lt_world_status(world, world->mpi->join(&world->comm, &world->rank, &world->size), error));
    LT_TRY(lt_watchdog_start(world, timeout, &world->watchdog, error));
    return find_site(world, error);
}

/* MPI's own wait for the others cannot be abandoned, so the ranks meet first, while they are still watched.
 */
void lt_world_leave(lt_world *world) {
    float nothing = 0;
    if (!world->comm || world->mpi->all_reduce(world->comm, &nothing, 1) != 0) {
        lt_watchdog_stop(world->watchdog);
        return;
    }
    lt_watchdog_destroy(world->watchdog);
    world->mpi->leave(world->comm);
    *world = (lt_world){0};
}

latens_status lt_world_all_gather(lt_world *world, const void *own, void *all, size_t bytes,
                                  latens_error *error) {
    return lt_world_status(world, world->mpi->all_gather(world->comm, own, all, bytes), error);
}

latens_status lt_world_send(lt_world *world, int peer, const void *data, size_t bytes, latens_error *error) {
    return lt_world_status(world, world->mpi->send(world->comm, peer, data, bytes), error);
}

latens_status lt_world_receive(lt_world *world, int peer, lt_message *message, latens_error *error) {
    size_t bytes;
    LT_TRY(lt_world_status(world, world->mpi->probe(world->comm, peer, &bytes), error));
    if (!LT_VEC_RESERVE(message, bytes))
        return LT_FAIL_MEMORY(error);
    message->count = bytes;
    return lt_world_status(world, world->mpi->receive(world->comm, peer, message->items, bytes), error);
}
