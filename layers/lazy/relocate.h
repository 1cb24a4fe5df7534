/*
 * A fresh look at a source that has failed: a registry may have the layer under another digest.
 *
 * It looks under up to 100 tags.
 */
#pragma once

#include "layers/lazy/sources.h"

/*
 * Has the remote forget what it has cached, and searches its snapshots for another file of @layer.
 * True if that has changed @source. It gets at most a look a second, however many ask.
 */
bool relocate(struct network *network, const struct layerfs_id *layer, struct source *source,
	      struct backoff *backoff);

/* Changes @sources to where the layer has been found since. Sends nothing. */
void relocate_recall(struct network *network, const struct layerfs_id *layer,
		     struct sources *sources);
