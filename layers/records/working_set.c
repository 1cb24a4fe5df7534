#include "layers/records/working_set.h"

#include <zstd.h>

#include "layers/read/checksum.h"
#include "support/bytes.h"
#include "support/io.h"

#define SHALLOW_LAYERS 8
#define NUMBER_BYTES WORKING_SET_NUMBER_BYTES
#define BATCH_BYTES (WORKING_SET_BATCH_PAGES * PAGE_BYTES)
#define MAX_STORED_BATCH_BYTES ZSTD_COMPRESSBOUND(BATCH_BYTES)

struct layerfs_id working_set_id_over(const struct layerfs_id *below,
				      const struct layerfs_id *layer)
{
	const struct layerfs_id both[] = { *below, *layer };
	struct layerfs_id id;

	sha256(both, sizeof(both), id.bytes);
	return id;
}

struct set_name working_set_name(const struct manifest_entry *file, uint32_t flags)
{
	struct set_name name = { AREA_LEARNT, file->layers[0], file->layer_count };

	if (!(flags & SET_LEARNT))
		return (struct set_name){ AREA_WORKING_SETS, file->layers[file->layer_count - 1],
					  file->layer_count };
	for (size_t i = 1; i < file->layer_count; i++)
		name.id = working_set_id_over(&name.id, &file->layers[i]);
	return name;
}

struct record_listing {
	id_list ids;
	size_t limit;
};

static int list_record(void *context, const char *name, struct layerfs_error *err)
{
	struct record_listing *listing = context;
	struct layerfs_id id;

	(void)err;
	if (listing->ids.count == listing->limit)
		return -E2BIG;
	return id_from_hex(&id, name) ? array_push(&listing->ids, id) : 0;
}

/* Every open asks, so a deep stack lists the records instead, unless they outnumber its layers. */
static void find_in(const struct layerfs_store *store, enum store_area area,
		    const struct manifest_entry *file, struct set_name *topmost)
{
	struct record_listing listing = { .limit = file->layer_count };
	const bool is_listed = file->layer_count > SHALLOW_LAYERS &&
			       store_each(store, area, list_record, &listing, NULL) == 0;
	struct layerfs_id id = { 0 };

	id_list_sort(&listing.ids);
	for (size_t i = 0; i < file->layer_count && !(is_listed && listing.ids.count == 0); i++) {
		id = i > 0 && area == AREA_LEARNT ? working_set_id_over(&id, &file->layers[i])
						  : file->layers[i];
		if (i >= topmost->layers && (is_listed ? id_list_find(&listing.ids, &id) != NULL
						       : store_has(store, area, &id)))
			*topmost = (struct set_name){ area, id, i + 1 };
	}
	free(listing.ids.items);
}

bool working_set_find(const struct layerfs_store *store, const struct manifest_entry *file,
		      struct set_name *name)
{
	*name = (struct set_name){ 0 };
	find_in(store, AREA_WORKING_SETS, file, name);
	find_in(store, AREA_LEARNT, file, name);
	return name->layers > 0;
}

size_t working_set_front_bytes(size_t count)
{
	return WORKING_SET_HEADER_BYTES +
	       (count + div_round_up(count, WORKING_SET_BATCH_PAGES)) * NUMBER_BYTES;
}

static int read_numbers(int fd, uint64_t offset, size_t count, page_list *numbers)
{
	CLEANUP(freep) uint8_t *bytes = calloc(count + 1, NUMBER_BYTES);

	if (!bytes || array_reserve(numbers, count) < 0)
		/* NOLINTNEXTLINE(clang-analyzer-unix.Malloc) */
		return -ENOMEM;
	if (pread_exact(fd, bytes, count * NUMBER_BYTES, offset) < 0)
		return -EBADMSG;
	for (size_t i = 0; i < count; i++)
		numbers->items[numbers->count++] = load_le(bytes + i * NUMBER_BYTES, NUMBER_BYTES);
	return 0;
}

static int read_lists(struct working_set *set)
{
	CLEANUP(array_freep) page_list sizes = { 0 };
	uint8_t header[WORKING_SET_HEADER_BYTES];
	uint64_t count, end;
	int ret;

	if (pread_exact(set->fd, header, sizeof(header), 0) < 0 ||
	    memcmp(header, WORKING_SET_MAGIC, strlen(WORKING_SET_MAGIC)) != 0)
		return -EBADMSG;
	count = load_le(header + WORKING_SET_COUNT_AT, NUMBER_BYTES);
	end = working_set_front_bytes(count);
	if (count == 0 || end > set->stored_bytes)
		return -EBADMSG;
	ret = read_numbers(set->fd, sizeof(header), count, &set->pages)
		      ?: read_numbers(set->fd, sizeof(header) + count * NUMBER_BYTES,
				      working_set_batches(set), &sizes);
	if (ret < 0)
		return ret;
	set->batch_offsets = calloc(sizes.count + 1, sizeof(*set->batch_offsets));
	if (!set->batch_offsets)
		return -ENOMEM;
	set->batch_offsets[0] = end;
	for (size_t i = 0; i < sizes.count; i++)
		set->batch_offsets[i + 1] = end += sizes.items[i];

	/* Where it lies says whose it is. */
	if (set->name.area != AREA_LEARNT)
		return 0;
	set->flags = SET_LEARNT | (header[WORKING_SET_FLAGS_AT] & SET_DOUBTED);
	return end >= set->stored_bytes
		       ? 0
		       : read_numbers(set->fd, end, (set->stored_bytes - end) / NUMBER_BYTES,
				      &set->dropped);
}

int working_set_checksum(int fd, uint8_t checksum[8])
{
	CLEANUP(XXH3_freeStatep) XXH3_state_t *state = XXH3_createState();
	uint8_t buf[64 * KIB];
	ssize_t got = state ? pread_full(fd, buf, WORKING_SET_CHECKSUM_AT, 0) : -ENOMEM;

	if (state)
		XXH3_64bits_reset(state);
	for (uint64_t next = WORKING_SET_HEADER_BYTES; got > 0; next += (size_t)got) {
		XXH3_64bits_update(state, buf, (size_t)got);
		got = pread_full(fd, buf, sizeof(buf), next);
	}
	if (got == 0)
		store_le(checksum, 8, XXH3_64bits_digest(state));
	return (int)got;
}

bool working_set_is_intact(int fd)
{
	uint8_t stored[8], actual[8];

	return pread_exact(fd, stored, sizeof(stored), WORKING_SET_CHECKSUM_AT) == 0 &&
	       working_set_checksum(fd, actual) == 0 && memcmp(stored, actual, sizeof(stored)) == 0;
}

int working_set_open(const struct layerfs_store *store, const struct manifest_entry *file,
		     struct working_set **out, struct layerfs_error *err)
{
	CLEANUP(working_set_closep) struct working_set *set = NULL;
	struct set_name name;
	struct stat st = { 0 };
	int ret;

	if (!working_set_find(store, file, &name))
		return error_set(err, -ENOENT, "'%s' has no working set", file->path);
	set = calloc(1, sizeof(*set));
	if (!set)
		return error_no_memory(err);
	set->name = name;
	set->fd = store_open_object(store, name.area, id_hex(&name.id).text, &st, err);
	set->stored_bytes = (uint64_t)st.st_size;
	if (set->fd < 0)
		/* NOLINTNEXTLINE(clang-analyzer-unix.Malloc) */
		return set->fd;
	ret = read_lists(set);
	if (ret == -ENOMEM)
		return error_no_memory(err);
	if (ret < 0)
		return error_set(err, ret, "the working set of layer %s is damaged: %s",
				 id_hex(&file->layers[name.layers - 1]).text,
				 name.area == AREA_LEARNT ? "the next restore learns it again"
							  : "record it again");
	*out = TAKE_PTR(set);
	return 0;
}

void working_set_close(struct working_set *set)
{
	if (!set)
		return;
	closep(&set->fd);
	free(set->pages.items);
	free(set->dropped.items);
	free(set->batch_offsets);
	free(set);
}

int pages_within(const page_list *all, uint64_t length, page_list *pages)
{
	if (array_reserve(pages, all->count) < 0)
		return -ENOMEM;
	for (size_t i = 0; i < all->count; i++)
		if (all->items[i] < pages_in(length))
			pages->items[pages->count++] = all->items[i];
	return 0;
}

struct batch_buffer *batch_buffer_new(void)
{
	struct batch_buffer *buffer = malloc(sizeof(*buffer) + MAX_STORED_BATCH_BYTES);

	if (buffer && !(buffer->zstd = ZSTD_createDCtx()))
		free(TAKE_PTR(buffer));
	return buffer;
}

void batch_buffer_free(struct batch_buffer *buffer)
{
	if (buffer)
		ZSTD_freeDCtx(buffer->zstd);
	free(buffer);
}

size_t working_set_unpack(const struct working_set *set, size_t batch, struct batch_buffer *buffer)
{
	uint64_t offset = set->batch_offsets[batch], size = set->batch_offsets[batch + 1] - offset;
	size_t len;

	if (size == 0 || size > MAX_STORED_BATCH_BYTES ||
	    pread_exact(set->fd, buffer->stored, size, offset) < 0)
		return 0;
	len = ZSTD_decompressDCtx(buffer->zstd, buffer->pages, BATCH_BYTES, buffer->stored, size);
	return ZSTD_isError(len) ? 0 : len / PAGE_BYTES;
}
