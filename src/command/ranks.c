/* Starting ranks. A command that needs several, and that no launcher has started, runs itself under mpirun
 * and stays to pass signals on:
 *
 *     latens serve -tp 2  ->  mpirun  ->  latens serve -tp 2    rank 0: schedules and serves
 *                                     ->  latens serve -tp 2    rank 1: follows
 *
 * mpirun answers SIGINT and SIGTERM by killing its ranks. So SIGUSR1 to rank 0 stands for Ctrl-C, and a
 * SIGTERM that reaches a rank means that the job is over. Not every mpirun passes SIGUSR1 on (Ubuntu 24.04's
 * was seen to drop it), so rank 0 makes its process known with a SIGURG, and is signalled directly. */
#include "command/command.h"

#include "engine/plan.h"

#include <errno.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

static const char SUPERVISOR_VARIABLE[] = "LATENS_SUPERVISOR_PID";

static latens_status run_under_mpirun(cli_call *call, latens_error *error) {
    char self[PATH_MAX] = "";
    if (readlink("/proc/self/exe", self, sizeof self - 1) < 0)
        return LT_FAIL(error, LATENS_IO, "cannot find this program's file: %s", strerror(errno));
    int words = 1 + (strchr(call->name, ' ') != NULL); /* the command's name comes before its arguments */
    const char **command = lt_arena_alloc(&call->arena, (size_t)(words + call->argc) + 2, sizeof *command);
    if (!command)
        return LT_FAIL_MEMORY(error);
    command[0] = self;
    memcpy(command + 1, call->argv - words, (size_t)(words + call->argc) * sizeof *command);
    return latens_launch_ranks(latens_options_ranks(call->options), command, error);
}

/* Replaces this process with mpirun. SIGINT stays blocked, since the terminal sends Ctrl-C to mpirun too. */
static _Noreturn void become_mpirun(cli_call *call, sigset_t mask, pid_t parent) {
    char supervisor[16];
    snprintf(supervisor, sizeof supervisor, "%d", (int)parent);
    setenv(SUPERVISOR_VARIABLE, supervisor, true);
    sigaddset(&mask, SIGINT);
    sigprocmask(SIG_SETMASK, &mask, NULL);
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    latens_error error;
    if (getppid() == parent && run_under_mpirun(call, &error) != LATENS_OK)
        cli_print_error(&error);
    exit(EXIT_FAILURE);
}

static latens_status supervise(cli_call *call, bool drains, int *exit_status, latens_error *error) {
    sigset_t watched, before;
    sigemptyset(&watched);
    sigaddset(&watched, SIGINT);
    sigaddset(&watched, SIGTERM);
    sigaddset(&watched, SIGCHLD);
    sigaddset(&watched, SIGURG);
    signal(SIGCHLD, SIG_DFL);
    sigprocmask(SIG_BLOCK, &watched, &before);
    pid_t parent = getpid(), first_rank = 0, child = fork();
    if (child == 0)
        become_mpirun(call, before, parent);
    if (child < 0)
        return LT_FAIL(error, LATENS_IO, "cannot start mpirun: %s", strerror(errno));
    int status = 0;
    while (waitpid(child, &status, WNOHANG) == 0) {
        siginfo_t sender;
        int number = sigwaitinfo(&watched, &sender);
        if (number == SIGURG && !first_rank)
            first_rank = sender.si_pid;
        else if (first_rank && (number == SIGINT || (number == SIGTERM && drains)))
            kill(first_rank, SIGUSR1);
        else if (number == SIGINT || number == SIGTERM)
            kill(child, SIGTERM);
    }
    *exit_status = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
    if (*exit_status > 128 && *exit_status < 128 + SIGRTMIN)
        return LT_FAIL(error, LATENS_IO, "a rank died of signal %d (%s), so all have stopped",
                       *exit_status - 128, strsignal(*exit_status - 128));
    return LATENS_OK;
}

static latens_status launch(cli_call *call, const char *model, bool drains, int *exit_status,
                            latens_error *error) {
    LT_TRY(lt_check_before_launch(model, call->options, error));
    return supervise(call, drains, exit_status, error);
}

static void interrupt(int number) {
    (void)number;
    kill(getpid(), SIGINT);
}

/* mpirun follows its SIGTERM with SIGKILL after a second, or as soon as any rank exits. So the others stay
 * while rank 0 tells its clients why their requests fail. */
static void linger(int number) {
    sleep(1);
    signal(number, SIG_DFL);
    raise(number);
}

bool cli_is_first_process(void) {
    return latens_launched_rank() <= 0 && !getenv(SUPERVISOR_VARIABLE);
}

static void greet_supervisor(void) {
    const char *text = getenv(SUPERVISOR_VARIABLE);
    pid_t supervisor = text ? (pid_t)strtol(text, NULL, 10) : 0;
    if (supervisor > 0)
        kill(supervisor, SIGURG);
}

latens_status cli_start_ranks(cli_call *call, const char *model, bool drains, latens_error *error) {
    int rank = latens_launched_rank(), exit_status = EXIT_SUCCESS;
    if (latens_options_ranks(call->options) == 1 && rank >= 0)
        return LT_FAIL(
            error, LATENS_INVALID,
            "a launcher started several ranks; set --data-parallel-size, --tensor-parallel-size and "
            "--pipeline-parallel-size so that their product is that number");
    if (latens_options_ranks(call->options) == 1)
        return LATENS_OK;
    if (rank >= 0)
        signal(SIGUSR1, rank == 0 ? interrupt : SIG_IGN);
    if (rank > 0 && drains)
        signal(SIGTERM, linger);
    if (rank == 0) {
        greet_supervisor();
        return LATENS_OK;
    }
    LT_TRY(rank > 0 ? latens_engine_follow(model, call->options, error)
                    : launch(call, model, drains, &exit_status, error));
    exit(exit_status);
}

latens_status cli_start_equal_ranks(cli_call *call, latens_error *error) {
    int exit_status = EXIT_SUCCESS;
    if (latens_launched_rank() >= 0)
        return LATENS_OK;
    LT_TRY(supervise(call, false, &exit_status, error));
    exit(exit_status);
}
