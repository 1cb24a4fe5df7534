/* Giving back the space of pages that can be fetched again. A layer's index and tables stay. */
#include <fcntl.h>

#include "layers/lazy/availability.h"
#include "layers/lazy/copy/chunk_writer.h"
#include "layers/lazy/fetch.h"
#include "layers/lazy/lazy.h"
#include "layers/lazy/origin.h"
#include "layers/store/lease.h"
#include "support/io.h"
#include "support/options.h"

#define PROBE_TIMEOUT_MS 10000

struct candidate {
	struct layerfs_id id;
	struct timespec used;
	uint64_t bytes;
};

typedef ARRAY(struct candidate) candidate_list;

/* The layer's whole file, unless that has been imported, which is then none of our business. */
static int open_filled(struct layerfs_store *store, const struct layerfs_id *id, struct stat *st)
{
	CLEANUP(closep) int fd = store_open_object(store, AREA_LAYERS, id_hex(id).text, st, NULL);

	return fd >= 0 && origin_was_fetched(store, id, st) ? TAKE_FD(fd) : -ENOENT;
}

static uint64_t bytes_here(struct layerfs_store *store, const struct layerfs_id *id)
{
	struct stat st;
	CLEANUP(closep) int whole = open_filled(store, id, &st);

	return (whole < 0 ? 0 : (uint64_t)st.st_blocks * S_BLKSIZE) +
	       partial_stored_bytes(store, id);
}

static int compare_use(const void *a, const void *b)
{
	const struct timespec *left = &((const struct candidate *)a)->used;
	const struct timespec *right = &((const struct candidate *)b)->used;

	if (left->tv_sec != right->tv_sec)
		return left->tv_sec < right->tv_sec ? -1 : 1;
	return (left->tv_nsec > right->tv_nsec) - (left->tv_nsec < right->tv_nsec);
}

static int list_candidates(struct layerfs_store *store, candidate_list *candidates,
			   struct layerfs_error *err)
{
	CLEANUP(array_freep) id_list ids = { 0 };
	int ret = store_list(store, AREA_PARTIAL, &ids, err);

	for (size_t i = 0; ret == 0 && i < ids.count; i++) {
		const struct layerfs_id *id = &ids.items[i];
		struct stat origin;

		if (fstatat(store->area_fds[AREA_PARTIAL], id_hex(id).text, &origin,
			    AT_SYMLINK_NOFOLLOW) == 0 &&
		    array_push(candidates, (struct candidate){ *id, origin.st_mtim,
							       bytes_here(store, id) }) < 0)
			ret = error_no_memory(err);
	}
	if (candidates->count)
		qsort(candidates->items, candidates->count, sizeof(struct candidate), compare_use);
	return ret;
}

static int read_whole_header(int fd, uint8_t *bytes, struct layer_header *header)
{
	return fd < 0 ? fd
		      : pread_exact(fd, bytes, LAYER_HEADER_BYTES, 0)
				?: layer_header_decode(bytes, header, NULL);
}

/* As far as it can: what the copy lacks is fetched when it is needed. */
static void keep_metadata(struct layerfs_store *store, const struct layerfs_id *id, int fd)
{
	CLEANUP(partial_close) struct partial partial = PARTIAL_CLOSED;
	CLEANUP(chunk_writer_destroy) struct chunk_writer writer = { .partial = &partial };
	uint8_t bytes[LAYER_HEADER_BYTES];
	struct layer_header header = { 0 };

	if (read_whole_header(fd, bytes, &header) < 0 ||
	    partial_open_encoding(store, id, bytes, &partial, NULL) < 0)
		return;
	chunk_writer_add_file(&writer, fd, header.leaves);
	chunk_writer_add_file(&writer, fd, header.index);
	chunk_writer_add_file(&writer, fd, layer_tables(&header));
	/* Else a power cut could leave marks without their bytes, which verify calls damage. */
	fdatasync(partial.fd);
}

static void evict_copies(struct layerfs_store *store, const struct layerfs_id *id)
{
	CLEANUP(partial_close) struct partial newest = PARTIAL_CLOSED;

	if (partial_open(store, id, &newest, NULL) < 0)
		return;
	for (unsigned slot = 0; slot < PARTIAL_SLOTS; slot++)
		if (strcmp(partial_name(id, slot).text, newest.name.text) != 0)
			unlinkat(store->area_fds[AREA_PARTIAL], partial_name(id, slot).text, 0);
	partial_drop(&newest, newest.header.frames);
}

/* Not from under a pull or a fill, which hold its lease and count on what they have fetched. */
static void evict_now(struct layerfs_store *store, const struct layerfs_id *id)
{
	CLEANUP(lease_end_turnp) int collector = lease_begin_gc(store, NULL);
	CLEANUP(closep) int whole = -1;
	struct stat st;

	if (collector < 0 || !lease_try_seize(collector, id) || !partial_exists(store, id))
		return;
	whole = open_filled(store, id, &st);
	if (whole >= 0) {
		keep_metadata(store, id, whole);
		unlinkat(store->area_fds[AREA_LAYERS], id_hex(id).text, 0);
	}
	evict_copies(store, id);
}

/* About how much evicting a layer would free. */
static uint64_t bytes_of_pages(struct layerfs_store *store, const struct layerfs_id *id)
{
	CLEANUP(partial_close) struct partial partial = PARTIAL_CLOSED;
	CLEANUP(array_freep) section_list missing = { 0 };
	uint8_t bytes[LAYER_HEADER_BYTES];
	struct layer_header header = { 0 };
	struct stat st;
	CLEANUP(closep) int whole = open_filled(store, id, &st);
	uint64_t here, in_all = partial_stored_bytes(store, id);

	if (read_whole_header(whole, bytes, &header) == 0)
		return header.frames.size;
	if (partial_open(store, id, &partial, NULL) < 0 || fstat(partial.fd, &st) < 0 ||
	    partial_list_missing(&partial, partial.header.frames, &missing) < 0)
		return 0;
	here = partial.header.frames.size;
	for (size_t i = 0; i < missing.count; i++)
		here -= MIN(missing.items[i].size, here);
	/* The copies of other encodings go entirely. */
	return here + in_all - MIN((uint64_t)st.st_blocks * S_BLKSIZE, in_all);
}

/* Returns the bytes that it freed. */
static uint64_t evict(struct network *network, const struct candidate *candidate, bool dry_run)
{
	struct layerfs_store *store = network->store;
	const struct layerfs_id *id = &candidate->id;
	uint64_t expected = bytes_of_pages(store, id), left;
	struct layerfs_error err;

	if (expected == 0)
		return 0;
	if (availability_probe(network, id, 0, &err) < 0) {
		store_warn(store, "layer %s stays, since it cannot be fetched now: %s",
			   id_hex(id).text, err.message);
		return 0;
	}
	if (dry_run)
		return MIN(expected, candidate->bytes);
	evict_now(store, id);
	left = bytes_here(store, id);
	return candidate->bytes - MIN(left, candidate->bytes);
}

int layerfs_evict(struct layerfs_store *store, uint64_t keep_bytes,
		  const struct layerfs_gc_options *options, struct layerfs_evict_report *eviction,
		  struct layerfs_error *err)
{
	CLEANUP(array_freep) candidate_list candidates = { 0 };
	CLEANUP(network_destroy) struct network network;
	int ret = OPTIONS_CHECK(options, LAYERFS_GC_DRY_RUN, err);

	network_init(&network, store, PROBE_TIMEOUT_MS);
	network.is_quiet = true;
	*eviction = (struct layerfs_evict_report){ 0 };
	if (ret == 0)
		ret = list_candidates(store, &candidates, err);
	for (size_t i = 0; i < candidates.count; i++)
		eviction->bytes_left += candidates.items[i].bytes;
	for (size_t i = 0; ret == 0 && i < candidates.count && eviction->bytes_left > keep_bytes;
	     i++) {
		uint64_t freed =
			evict(&network, &candidates.items[i], options->flags & LAYERFS_GC_DRY_RUN);

		eviction->layers += freed > 0;
		eviction->bytes += freed;
		eviction->bytes_left -= freed;
		ret = progress_advance(store->progress, 0, err);
	}
	return ret;
}
