/* From a partial copy, or from nothing, to a layer's whole and checked file in the store. */
#pragma once

#include "layers/lazy/fetch.h"

/* Begins a copy with what opening the layer takes. Also shows that one of its sources has it. */
int fetch_start_of_layer(struct fetch fetch, struct layerfs_error *err);

/*
 * Fetches what is missing, in up to @streams requests at a time, checks every byte and publishes
 * the layer, over a damaged file too. After wrong bytes it turns to the next source. What it has
 * fetched outlasts any other failure. Hold the layer's lease.
 */
int fetch_whole_layer(struct fetch *fetch, size_t streams, struct layerfs_error *err);
