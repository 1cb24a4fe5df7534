/* Moving a layer's bytes from its sources into a partial copy, once, however many ask.
 * Only chunks that pass their check are kept. */
#pragma once

#include "layers/lazy/copy/chunk_check.h"
#include "layers/lazy/retry.h"

/*
 * Asks the first source for something small, so that a connection and a token are ready for the
 * next read. One try, of whose failure nobody hears. Not if that source was used of late, nor once
 * pages were fetched: a host that has all that its guests need stays silent.
 */
void fetch_connect(struct fetch *fetch);

/* These three wait out an outage as far as fetch->backoff goes. */

/* Opens the copy of the encoding that the first source to answer has. -EBADMSG as below. */
int fetch_open(struct fetch *fetch, struct partial *partial, struct layerfs_error *err);
/*
 * Fills @buf, fetching what is not here (or everything, if fetch->anew) and keeping it if there is
 * room. Wrong bytes are not kept, but do reach @buf: its reader may want a sound page of a bad
 * frame. -EBADMSG also if the sources have another encoding by now, or the store has the whole
 * layer.
 */
int fetch_read(struct fetch *fetch, const struct partial *partial, void *buf, struct section range,
	       struct layerfs_error *err);
/* Sees to it that all of @range is here. After wrong bytes it keeps the others, then fails. */
int fetch_keep(struct fetch *fetch, const struct partial *partial, struct section range,
	       struct layerfs_error *err);

/* Fetches the tables, also if they are here. */
int fetch_tables_anew(struct fetch *fetch, const struct partial *partial,
		      struct layerfs_error *err);

/* One round for each thing that the copy lacks for checking @range. */
int fetch_prerequisites(struct fetch *fetch, const struct partial *partial, struct section range,
			struct layerfs_error *err);
/* One round, for up to MAX_REQUEST_RANGES in one request. Skips what another is fetching. */
int fetch_once(struct fetch *fetch, const struct partial *partial, const struct section *ranges,
	       size_t count, struct layerfs_error *err);
