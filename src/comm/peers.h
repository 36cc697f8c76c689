/* Setting up a group's peer memory. What cannot be tested before a release is tested here, on the real links.
 */
#ifndef LT_COMM_PEERS_H
#define LT_COMM_PEERS_H

#include "comm/group.h"

typedef struct lt_peer_settings {
    const lt_peer_kernels *kernels;
    double timeout;   /* of every wait, in seconds; 0 for none */
    bool shares_gpus; /* ranks take turns on a GPU, so rounds are slow and their times mean nothing */
    const latens_observer *observer;
} lt_peer_settings;

/* All ranks call this together. It maps their memory into each other, compares the kernels with the group's
 * library, and times both to set the limits. Where a step of that goes wrong, the log says so and all ranks
 * do without. It fails only if the library or the device does. */
latens_status lt_peers_open(lt_group *group, const lt_peer_settings *settings, latens_error *error);

/* All ranks call this together too. */
void lt_peers_close(lt_group *group);

#endif
