/* What may have changed in a mapped range, flat or composed, of any process. */
#pragma once

#include "vmm-glue/compose/plan.h"

/* Pages of the file. Zeroed, it is empty. */
struct changes {
	page_set written;  /* to be read: private, or mapped from something else */
	page_set zeroed;   /* not among those, and known to be zeros: a balloon's */
	page_set foreign;  /* of both, those whose mapping is not the snapshot's */
	page_set unmapped; /* in none of the others */
	size_t mappings;   /* in the range */
};

struct mapped_pages {
	pid_t pid;
	uint64_t address;     /* of @page */
	uint64_t page, count; /* within @plan */
	const struct plan *plan;
	const struct snapshot_file *file; /* may be NULL if @plan is all zeros */
};

/*
 * Adds to @changes. A mapping is the snapshot's if it is private and has the flat file or the
 * plan's source at the right offset, or is anonymous where the plan has zeros.
 */
int changes_find(const struct mapped_pages *target, struct changes *changes,
		 struct layerfs_error *err);
void changes_free(struct changes *changes);

typedef ARRAY(struct source_run) run_list;

/* The written and the zeroed pages, in order, for runs_source_init(). Returns 0 or -ENOMEM. */
int changes_to_runs(const struct changes *changes, run_list *runs);
