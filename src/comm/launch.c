#include "comm/launch.h"

#include "base/util.h"
#include "comm/world.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* Defaults for Open MPI on one machine: shared memory alone, which needs no right to trace other processes,
 * and no ssh. */
static const char *const MPI_SETTINGS[][2] = {
    {"OMPI_MCA_pml", "ob1"},
    {"OMPI_MCA_btl", "self,vader"},
    {"OMPI_MCA_osc", "sm"},
    {"OMPI_MCA_btl_vader_single_copy_mechanism", "none"},
    {"OMPI_MCA_mpi_yield_when_idle", "1"},
    {"OMPI_MCA_plm_rsh_agent", "false"},
    {"OMPI_MCA_orte_execute_quiet", "1"},
    {"PRTE_MCA_plm_ssh_agent", "false"},
    {"PRTE_MCA_prte_execute_quiet", "1"},
    {"OMPI_ALLOW_RUN_AS_ROOT", "1"},
    {"OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"},
};

latens_status lt_launch_ranks(int ranks, const char *const *command, latens_error *error) {
    LT_TRY(lt_world_check_support(error));
    size_t words = 0;
    for (; command[words]; words++)
        if (strcmp(command[words], ":") == 0)
            return LT_FAIL(error, LATENS_INVALID, "an argument of ':' cannot be passed through mpirun");
    char count[16], host[32];
    snprintf(count, sizeof count, "%d", ranks);
    snprintf(host, sizeof host, "localhost:%d", ranks);
    const char *front[] = {"mpirun", "--host", host, "--bind-to", "none", "-n", count};
    const char **all = calloc(LT_COUNT(front) + words + 1, sizeof *all);
    if (!all)
        return LT_FAIL_MEMORY(error);
    memcpy(all, front, sizeof front);
    memcpy(all + LT_COUNT(front), command, words * sizeof *all);
    for (size_t i = 0; i < LT_COUNT(MPI_SETTINGS); i++)
        setenv(MPI_SETTINGS[i][0], MPI_SETTINGS[i][1], false);
    execvp(all[0], (char *const *)all);
    int cause = errno;
    free(all);
    return LT_FAIL(error, LATENS_NOT_FOUND, "several ranks need mpirun; install openmpi-bin (%s)",
                   strerror(cause));
}
