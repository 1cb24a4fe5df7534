/*
 * Fills the page cache by reading the mount, as any client would, so that it cannot deadlock with
 * faults. A child process reads: a worker that waited for its own answer could not be killed.
 */
#pragma once

#include <semaphore.h>

#include "fs/tree/worker.h"
#include "layers/records/working_set.h"

struct file_pages {
	char *path; /* below the root; NULL if there was no memory for it */
	page_list pages;
};

struct population {
	enum reader_kind reader;
	struct node_key prefetched_for;
	ARRAY(struct file_pages) files;
	sem_t *queued; /* may be NULL; posted once the first few megabytes are on their way */
};

/* Returns when the pages have been read. Only a READER_WARMING hears of each one that fails. */
int populate(struct worker *worker, const struct population *population);
void population_free(struct population *population);

/* If @opener is such a child, says in @file what it reads for. */
void populate_identify(pid_t opener, struct open_file *file);
