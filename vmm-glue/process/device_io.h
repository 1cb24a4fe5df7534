/* I/O that the kernel or a device does for a process, which goes on when its threads are stopped.
 */
#pragma once

#include "vmm-glue/process/freeze.h"

/* -EBUSY if vhost, VFIO or io_uring may be writing for @process, and its guest is not paused. */
int device_io_check(const struct frozen *process, struct layerfs_error *err);
/* Whether VFIO or io_uring may be writing, which takes no page fault. True if it cannot tell. */
bool device_io_pins_pages(const struct frozen *process);
/* Whether io_uring keeps pages of @pid pinned between requests. */
bool device_io_has_buffers(pid_t pid);
