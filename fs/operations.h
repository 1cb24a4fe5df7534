/* The table of FUSE operations. Each is safe to repeat if its worker died before the reply. */
#pragma once

#include "fs/tree/worker.h"

/* Sets worker->session up. */
int operations_start(struct worker *worker, struct layerfs_error *err);
void operations_answer(struct worker *worker, struct thread *thread);
