/* Requests for the disk of a clone, which bypass the page cache and libfuse. */
#pragma once

#include "fs/tree/worker.h"

/* Answers the request of @thread, if it opens, closes or uses an open disk. */
bool disk_request_answer(struct worker *worker, struct thread *thread);
