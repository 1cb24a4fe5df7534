/* The mount's side of layers/control.h. */
#pragma once

#include "fs/daemon/threads.h"
#include "fs/tree/worker.h"

/* Answers a FUSE_IOCTL. Each command may be repeated by the next worker. */
void control_answer(struct worker *worker, struct thread *thread);
