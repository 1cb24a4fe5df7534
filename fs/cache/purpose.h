/*
 * Which snapshot's file an open is for. That is plain for a flat mapping. A composed one opens
 * MAPS/FILE and then, on the same thread, the files of layers. These are guesses, for hints alone.
 */
#pragma once

#include "fs/tree/handles.h"
#include "layers/read/piece.h"

struct opener {
	pid_t thread;
	int flags;     /* of open(2) */
	bool has_shim; /* once opener_inspect() has looked */
};

/* A snapshot's file. To work this out takes as long as its stack is deep. */
struct subject {
	struct place place;
	bool has_working_set;
	struct layerfs_id working_set_owner;
};

/* Start zeroed. */
struct purpose {
	struct subject subject;
	struct content *file; /* the subject's */

	/* What was opened: a view of this layer, or with NULL that file itself. */
	const struct layer *layer;
	enum layer_view view;
};

void purpose_note_map(struct contents *contents, const struct opener *opener,
		      const struct origin *file);

/* These are false if there is none. Release @purpose in any case. */
bool purpose_find(struct contents *contents, const struct open_file *opened,
		  const struct opener *opener, struct purpose *purpose);
bool purpose_of_flat(struct contents *contents, const struct origin *file, struct purpose *purpose);
void purpose_release(struct purpose *purpose);

/* Where the opened file holds @page of the snapshot's file. False if it does not. */
bool purpose_locate(const struct purpose *purpose, uint64_t page, uint64_t *in_opened);

/*
 * Looks into the process that opens a flat file, if that has a working set. Hold nothing that
 * others wait for: this takes the lock of its mappings, which it can keep for as long as it likes.
 */
void opener_inspect(struct contents *contents, const struct open_file *opened,
		    struct opener *opener);
/* Whether this opener of a flat file will go on to map the files of its layers instead. */
bool opener_will_compose(const struct opener *opener);
