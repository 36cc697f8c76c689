/* Servers on loopback for tests of stores. They are child processes that die with the test. */
#ifndef LT_TESTS_LOOPBACK_H
#define LT_TESTS_LOOPBACK_H

#include "base/containers.h"

#include <sys/types.h>

/* A socket bound to a free port, not listening yet. */
int loopback_bind(int *port);
int loopback_connect(int port);

/* fork(), with a child that is killed when its parent ends. */
pid_t child_start(void);

/* Sends SIGKILL, waits, and zeroes `*child`. Does nothing if that is 0. */
void child_kill(pid_t *child);

/* Waits for the child, whose status must be 0. */
void assert_exits_well(pid_t child);

/* A real redis-server, once it accepts connections. `options` ends with NULL. */
pid_t redis_start(const char *folder, int port, const char *const *options);

/* Sends one command, whose last word may be binary, and gives the whole reply as it came. */
void redis_ask(int port, const char *name, const char *key, const void *value, size_t bytes,
               lt_buffer *reply);

/* Answers the first bytes of every connection with `reply`, `pause` microseconds after each byte if that is
 * not 0, and then hangs up. */
pid_t impostor_start(int listener, const char *reply, int pause);

#endif
