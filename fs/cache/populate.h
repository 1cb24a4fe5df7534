/*
 * Fills the page cache by reading the mount, as any client would, so that it cannot deadlock with
 * faults. A child process reads: a worker that waited for its own answer could not be killed.
 */
#pragma once

#include "fs/cache/restores.h"

struct file_pages {
	char *path; /* below the root; NULL if there was no memory for it */
	page_list pages;
};

struct population {
	enum reader_kind reader;
	struct restore *restore; /* that the pages are for, and whose faults go first; or NULL */
	bool awaits_each;	 /* read a page that readahead has failed, and fail if that does */
	bool evicts;		 /* in place of all that, drop what nobody maps of the files */
	size_t position;	 /* of the first page, in the restore's set */
	ARRAY(struct file_pages) files;
};

/* Returns when the pages have been read. */
int populate(struct worker *worker, const struct population *population);
void population_free(struct population *population);

/* If @opener is such a child, says in @file what it reads for. */
void populate_identify(pid_t opener, struct open_file *file);
