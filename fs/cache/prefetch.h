/*
 * The prefetcher: brings a list of pages into the page cache beside their reader. The list is a
 * working set, the window ahead of a scan, or what `warm` asks for. It can only cost time.
 *
 * A set starts with the first fault, which shows whether the VM maps the file or its layers. If no
 * fault comes, it starts shortly after the open.
 */
#pragma once

#include "fs/cache/restores.h"

/* What a request leaves to be done after its reply. Set the first, and always run it. */
struct prefetch {
	struct thread *thread;
	struct restore *restore;
	bool was_opened, is_due;
	enum mapping mapping; /* if it is due */

	struct place scanned;
	struct page_range window;
};

void prefetch_note_open(struct worker *worker, struct open_file *file, bool is_writable,
			struct prefetch *next);
/* For a read that fills the cache. Returns the copy of a set that may have its pages, or NULL. */
struct page_supplier *prefetch_note_read(struct worker *worker, struct open_file *file,
					 struct prefetch *next);
void prefetch_run(struct worker *worker, struct prefetch *next);

/* Calls off the prefetch that waits for a fault of @file. */
void prefetch_cancel(const struct open_file *file);
size_t prefetch_running(void);

/* Reads @count ascending @pages of @file, which is at @place. Returns 0 or a negative errno. */
int prefetch_warm(struct worker *worker, const struct place *place, const struct content *file,
		  enum mapping mapping, const uint64_t *pages, size_t count,
		  const struct read_mode *mode);
/* Has @pages fetched into the store in few requests, where they are a remote's. */
void prefetch_from_remote(const struct content *content, struct page_range pages,
			  const struct read_mode *mode);
