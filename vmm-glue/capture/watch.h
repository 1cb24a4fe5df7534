/*
 * Takes out of a pause the pages that an earlier capture has stored. While the guest runs, they are
 * write-protected and compared with the parent's hashes. Those that are equal, and still protected
 * in the pause, need no copy. The kernel lifts a page's protection by itself at the first write.
 *
 * It takes Linux 6.7, and the rights of a share. Without them a capture copies all written pages.
 */
#pragma once

#include "vmm-glue/capture/guest_ram.h"

/* Zeroed, it watches nothing. */
struct watch {
	region_list regions; /* as they were */
	pid_t holder;	     /* of the userfaultfd */
	int to_holder, turn;
	page_set equal;
};

/* Does nothing where it cannot be sure to see every write. */
void watch_begin(struct watch *watch, const struct guest_ram *ram, const struct stack *parent);
/* Adds the pages that the guest has as the parent does. Returns 0 or -ENOMEM. */
int watch_find_stored(const struct watch *watch, const struct guest_ram *ram, page_set *pages);
void watch_end(struct watch *watch);
