/* How a process has mapped a range: what new mappings must keep, and what they must not replace. */
#pragma once

#include "vmm-glue/compose/compose.h"

#define ADVICE_KINDS 8
#define KIND_RANDOM 1

/* Pages of the file. Zeroed, it is empty. */
struct survey {
	ARRAY(struct page_range) mappings;
	size_t mappings_outside;
	page_set flat;	/* mapped from the file that was asked about */
	page_set fixed; /* shared, locked, sealed, or watched by userfaultfd */
	page_set advised[ADVICE_KINDS];

	ARRAY(uint64_t) anchors;  /* the addresses of those within the range */
	uint64_t free_for_anchor; /* an address */

	bool runs_kvm, has_numa_policy;
	/* Devices may write to its private pages by their physical address. */
	bool pins_pages, has_aio;
};

/* The kernel reads the page tables for it, which is too slow for a stop. @flat may be NULL. */
int survey_take(pid_t pid, uint64_t origin, struct page_range range,
		const struct snapshot_file *flat, struct survey *survey, struct layerfs_error *err);
void survey_free(struct survey *survey);

/* Gives @composition the flags and the advice that @page had. */
void survey_apply(const struct survey *survey, uint64_t page, struct composition *composition);
