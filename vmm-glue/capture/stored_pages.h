/* Tells by their hashes which of a guest's pages a snapshot has already. */
#pragma once

#include "vmm-glue/capture/guest_ram.h"

/*
 * Adds those of @pages, all in @region, that process @pid has as @parent does. It uses all cores,
 * and leaves out what it cannot tell.
 */
void stored_pages_find(pid_t pid, const struct region *region, const struct stack *parent,
		       const page_set *pages, page_set *equal);
