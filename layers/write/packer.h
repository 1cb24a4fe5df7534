/*
 * Makes a layer's file from its data pages and its index: stores equal pages once, packs them into
 * frames, and writes the tables. The file depends on the pages and the compression alone.
 *
 * Pages come in the jobs of a pipeline. For each job, call packer_add() for its pages, then
 * packer_seal(), both in order; packer_compress() beside other jobs; packer_append() in order.
 *
 * Past 16,777,216 distinct pages in a layer, further repeats are stored again.
 */
#pragma once

#include "layers/read/format.h"
#include "layers/write/spool.h"

struct packer;

int packer_new(struct staging *staging, struct layerfs_compression compression,
	       struct packer **packer, struct layerfs_error *err);
void packer_free(struct packer *packer);
DEFINE_CLEANUP(struct packer *, packer_free)

/* At most BATCH_PAGES a job. @page must stay until the job is compressed. */
int packer_add(struct packer *packer, unsigned job, const uint8_t *page,
	       const uint8_t hash[SHA256_BYTES], struct layerfs_error *err);
void packer_seal(struct packer *packer, unsigned job);
int packer_compress(struct packer *packer, unsigned job, unsigned thread,
		    struct layerfs_error *err);
int packer_append(struct packer *packer, unsigned job, struct layerfs_error *err);

/*
 * Completes the file. @index gives all of the index's header but the count of data pages, and
 * @extents the encoded extents.
 */
int packer_finish(struct packer *packer, struct index_header index, const struct spool *extents,
		  struct layerfs_id *id, struct layerfs_error *err);
/* The finished file, open as long as @packer. */
int packer_fd(const struct packer *packer);
/* Has the staging folder publish the finished file under its ID. */
int packer_keep(struct packer *packer, struct layerfs_error *err);
