/* Giving RAM back: all of it, the cold part, or a balloon's. */
#pragma once

#include "vmm-glue/memory/state.h"

/* Right after a capture: gives back all the RAM. Needs the lock. */
int memory_release(struct layerfs_memory *memory, struct layerfs_error *err);
