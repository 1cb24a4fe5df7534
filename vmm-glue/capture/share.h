/* Finds each snapshot's file that a process maps, and has it composed. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

#include <layerfs/common.h>

/* @paused says that its VMM holds the guest. -EPERM or -EACCES for lack of a right. */
int share_process(pid_t pid, bool paused, struct layerfs_error *err);
