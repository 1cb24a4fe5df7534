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
	struct restore *restore; /* a reference */
	bool was_opened, is_due, undoes_guess;
	enum mapping mapping; /* if it is due */

	struct locator scanned;
	struct page_range window;
	bool probes_window;
};

/* While @file is open, its flat mappings get no prefetch: they are about to be composed. */
void prefetch_note_composing(struct worker *worker, const struct open_file *file);
/* These need @next->restore. */
void prefetch_note_open(struct worker *worker, const struct open_file *file, struct prefetch *next);
void prefetch_note_read(struct worker *worker, const struct open_file *file, bool is_first,
			struct prefetch *next);
void prefetch_note_clone(struct worker *worker, struct prefetch *next);
/* Calls off the prefetch that waits for a fault. If the VM @is_idle, its layers start none. */
void prefetch_cancel(struct prefetch *next, bool is_idle);

void prefetch_run(struct worker *worker, struct prefetch *next);
size_t prefetch_running(void);

/* Reads @pages of @file, which is at @locator. @restore may be NULL. */
int prefetch_warm(struct worker *worker, struct restore *restore, const struct locator *locator,
		  const struct content *file, enum mapping mapping, page_list *pages,
		  const struct read_mode *mode);
/* Has @pages fetched into the store in few requests, where they are a remote's. */
void prefetch_from_remote(const struct content *content, struct page_range pages,
			  const struct read_mode *mode);
