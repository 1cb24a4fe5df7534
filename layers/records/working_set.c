/* docs/working-sets.md gives the bytes of a record. */
#include "layers/records/working_set.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <zstd.h>

#include "layers/read/check.h"
#include "layers/read/checksum.h"
#include "layers/read/reader.h"
#include "layers/store/staging.h"
#include "support/bytes.h"
#include "support/io.h"

#define MAGIC "lfswset1"
#define MAGIC_BYTES ((size_t)8)
#define SHALLOW_LAYERS 8
#define COUNT_AT 8
#define CHECKSUM_AT 16
#define HEADER_BYTES ((size_t)24)
#define NUMBER_BYTES ((size_t)4)
#define BATCH_BYTES (WORKING_SET_BATCH_PAGES * PAGE_BYTES)
#define MAX_STORED_BATCH_BYTES ZSTD_COMPRESSBOUND(BATCH_BYTES)
/* The record comes with every lazy pull, so batches past this size go without a copy. */
#define MAX_RECORD_BYTES (60 * MIB)
#define COMPRESSION_LEVEL 1

size_t pages_search(const uint64_t *pages, size_t count, uint64_t page)
{
	size_t low = 0, high = count;

	while (low < high) {
		size_t middle = low + (high - low) / 2;

		if (pages[middle] < page)
			low = middle + 1;
		else
			high = middle;
	}
	return low;
}

static size_t tables_bytes(size_t count)
{
	return (count + div_round_up(count, WORKING_SET_BATCH_PAGES)) * NUMBER_BYTES;
}

struct owner_listing {
	id_list owners;
	size_t limit;
};

static int list_owner(void *context, const char *name, struct layerfs_error *err)
{
	struct owner_listing *listing = context;
	struct layerfs_id id;

	(void)err;
	if (listing->owners.count == listing->limit)
		return -E2BIG;
	return id_from_hex(&id, name) ? array_push(&listing->owners, id) : 0;
}

/* Every open asks, so a deep stack lists the records instead, unless they outnumber its layers. */
const struct layerfs_id *working_set_owner(const struct layerfs_store *store,
					   const struct manifest_entry *file)
{
	struct owner_listing listing = { .limit = file->layer_count };
	bool listed = file->layer_count > SHALLOW_LAYERS &&
		      store_each(store, AREA_WORKING_SETS, list_owner, &listing, NULL) == 0;
	const struct layerfs_id *owner = NULL;

	id_list_sort(&listing.owners);
	for (size_t i = file->layer_count; !owner && i-- > 0;)
		if (listed ? id_list_find(&listing.owners, &file->layers[i]) != NULL
			   : store_has(store, AREA_WORKING_SETS, &file->layers[i]))
			owner = &file->layers[i];
	free(listing.owners.items);
	return owner;
}

static bool decode_tables(struct working_set *set, const uint8_t *tables)
{
	const uint8_t *sizes = tables + set->count * NUMBER_BYTES;

	for (size_t i = 0; i < set->count; i++) {
		set->pages[i] = load_le(tables + i * NUMBER_BYTES, NUMBER_BYTES);
		if (i > 0 && set->pages[i] <= set->pages[i - 1])
			return false;
	}
	set->batch_offsets[0] = HEADER_BYTES + tables_bytes(set->count);
	for (size_t i = 0; i < working_set_batches(set); i++)
		set->batch_offsets[i + 1] =
			set->batch_offsets[i] + load_le(sizes + i * NUMBER_BYTES, NUMBER_BYTES);
	return true;
}

static int read_tables(struct working_set *set)
{
	CLEANUP(freep) uint8_t *tables = NULL;
	uint8_t header[HEADER_BYTES];
	uint64_t count;

	if (pread_exact(set->fd, header, sizeof(header), 0) < 0 ||
	    memcmp(header, MAGIC, MAGIC_BYTES) != 0)
		return -EBADMSG;
	count = load_le(header + COUNT_AT, 8);
	if (count == 0 || count > MAX_WORKING_SET_PAGES)
		return -EBADMSG;

	set->count = count;
	set->pages = calloc(count, sizeof(*set->pages));
	set->batch_offsets = calloc(working_set_batches(set) + 1, sizeof(*set->batch_offsets));
	tables = malloc(tables_bytes(count));
	if (!set->pages || !set->batch_offsets || !tables)
		/* NOLINTNEXTLINE(clang-analyzer-unix.Malloc) */
		return -ENOMEM;
	if (pread_exact(set->fd, tables, tables_bytes(count), HEADER_BYTES) < 0)
		return -EBADMSG;
	return decode_tables(set, tables) ? 0 : -EBADMSG;
}

/* Of all the record but the checksum's own bytes. */
static int compute_checksum(int fd, uint8_t checksum[8])
{
	CLEANUP(XXH3_freeStatep) XXH3_state_t *state = XXH3_createState();
	uint8_t buf[64 * KIB];
	ssize_t got = state ? pread_full(fd, buf, CHECKSUM_AT, 0) : -ENOMEM;

	if (state)
		XXH3_64bits_reset(state);
	for (uint64_t next = HEADER_BYTES; got > 0; next += (size_t)got) {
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

	return pread_exact(fd, stored, sizeof(stored), CHECKSUM_AT) == 0 &&
	       compute_checksum(fd, actual) == 0 && memcmp(stored, actual, sizeof(stored)) == 0;
}

int working_set_open(const struct layerfs_store *store, const struct manifest_entry *file,
		     struct working_set **set, struct layerfs_error *err)
{
	const struct layerfs_id *owner = working_set_owner(store, file);

	if (!owner)
		return error_set(err, -ENOENT, "'%s' has no working set", file->path);
	return working_set_open_of(store, owner, file->length, set, err);
}

int working_set_open_of(const struct layerfs_store *store, const struct layerfs_id *owner,
			uint64_t length, struct working_set **out, struct layerfs_error *err)
{
	CLEANUP(working_set_closep) struct working_set *set = calloc(1, sizeof(*set));
	struct stat st;
	int ret;

	if (!set)
		return error_no_memory(err);
	set->fd = store_open_object(store, AREA_WORKING_SETS, id_hex(owner).text, &st, err);
	if (set->fd < 0)
		/* NOLINTNEXTLINE(clang-analyzer-unix.Malloc) */
		return set->fd;
	ret = read_tables(set);
	if (ret == -ENOMEM)
		return error_no_memory(err);
	if (ret < 0)
		return error_set(err, ret,
				 "the working set of layer %s is damaged: record it again",
				 id_hex(owner).text);

	set->count = pages_search(set->pages, set->count, pages_in(length));
	set->stored_bytes = (uint64_t)st.st_size;
	*out = TAKE_PTR(set);
	return 0;
}

void working_set_close(struct working_set *set)
{
	if (!set)
		return;
	closep(&set->fd);
	free(set->pages);
	free(set->batch_offsets);
	free(set);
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

int working_set_load_hashes(const struct stack *stack, const uint64_t *pages, size_t count,
			    const struct read_mode *mode)
{
	uint8_t hash[1][SHA256_BYTES];
	int ret = 0;

	for (size_t i = 0; ret == 0 && i < count; i++)
		ret = stack_page_hashes(stack, pages[i], 1, hash, mode, NULL);
	return ret;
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

/* Writes batches from @offset on, and their sizes to @sizes. An unreadable one is left out. */
static int write_copy(int fd, uint64_t offset, const struct stack *stack, const uint64_t *pages,
		      size_t count, uint8_t *sizes)
{
	CLEANUP(freep) uint8_t *raw = malloc(BATCH_BYTES + MAX_STORED_BATCH_BYTES);
	CLEANUP(reader_freep) struct reader *reader = NULL;
	int ret = raw ? reader_new(BLOB_NO_WAIT, &reader, NULL) : -ENOMEM;

	for (size_t first = 0; ret == 0 && first < count && offset < MAX_RECORD_BYTES;
	     first += WORKING_SET_BATCH_PAGES, sizes += NUMBER_BYTES) {
		size_t in_batch = MIN(count - first, WORKING_SET_BATCH_PAGES), size;

		if (pages[first + in_batch - 1] >= pages_in(stack->length) ||
		    reader_gather(reader, stack, raw, pages + first, in_batch, NULL) < 0)
			continue;
		size = ZSTD_compress(raw + BATCH_BYTES, MAX_STORED_BATCH_BYTES, raw,
				     in_batch * PAGE_BYTES, COMPRESSION_LEVEL);
		if (ZSTD_isError(size))
			return -ENOMEM;
		ret = pwrite_all(fd, raw + BATCH_BYTES, size, offset);
		store_le(sizes, NUMBER_BYTES, size);
		offset += size;
	}
	/* NOLINTNEXTLINE(clang-analyzer-unix.Malloc) */
	return ret;
}

/* With a copy, unless @stack is NULL. */
static int write_record(int fd, const struct stack *stack, const uint64_t *pages, size_t count)
{
	size_t len = HEADER_BYTES + tables_bytes(count);
	CLEANUP(freep) uint8_t *front = calloc(1, len);
	int ret = 0;

	if (!front)
		return -ENOMEM;
	memcpy(front, MAGIC, MAGIC_BYTES); // NOLINT(bugprone-not-null-terminated-result)
	store_le(front + COUNT_AT, 8, count);
	for (size_t i = 0; i < count; i++)
		store_le(front + HEADER_BYTES + i * NUMBER_BYTES, NUMBER_BYTES, pages[i]);
	if (stack)
		ret = write_copy(fd, len, stack, pages, count,
				 front + HEADER_BYTES + count * NUMBER_BYTES);
	if (ret == 0)
		ret = pwrite_all(fd, front, len, 0);
	if (ret == 0)
		ret = compute_checksum(fd, front + CHECKSUM_AT);
	/* NOLINTNEXTLINE(clang-analyzer-unix.Malloc) */
	return ret < 0 ? ret : pwrite_all(fd, front, HEADER_BYTES, 0);
}

static bool is_page_of(const struct stack *stack, uint64_t page, const uint8_t *bytes)
{
	uint8_t expected[1][SHA256_BYTES];

	return bytes_are_zero(bytes, PAGE_BYTES) ||
	       (page < pages_in(stack->length) &&
		stack_page_hashes(stack, page, 1, expected, BLOB_WAIT, NULL) == 0 &&
		pages_check(&bytes, expected, 1) == 0);
}

/* Whether the copies in @set show nothing but zeros and pages of @stack. */
static bool copies_only(const struct working_set *set, const struct stack *stack)
{
	struct batch_buffer *buffer = batch_buffer_new();
	bool is_own = buffer;

	for (size_t i = 0; is_own && i < set->count; i += WORKING_SET_BATCH_PAGES) {
		size_t count = working_set_unpack(set, i / WORKING_SET_BATCH_PAGES, buffer);

		is_own = i + count <= set->count;
		for (size_t j = 0; is_own && j < count; j++)
			is_own = is_page_of(stack, set->pages[i + j], buffer->pages[j]);
	}
	batch_buffer_free(buffer);
	return is_own;
}

int working_set_open_sendable(struct layerfs_store *store, const struct manifest_entry *file)
{
	const struct layerfs_id *owner = working_set_owner(store, file);
	CLEANUP(working_set_closep) struct working_set *set = NULL;
	CLEANUP(stack_freep) struct stack *stack = NULL;
	struct manifest_entry recorded = *file;
	CLEANUP(closep) int fd = -1;
	int ret = owner ? working_set_open_of(store, owner, MAX_FILE_BYTES, &set, NULL) : -ENOENT;

	if (ret < 0)
		return ret;
	recorded.layer_count = (size_t)(owner - file->layers) + 1;
	if (stack_open(store, &recorded, &stack, BLOB_WAIT, NULL) == 0 && copies_only(set, stack))
		return TAKE_FD(set->fd);
	fd = memfd_create("working set", MFD_CLOEXEC);
	ret = fd < 0 ? negative_errno() : write_record(fd, stack, set->pages, set->count);
	return ret < 0 ? ret : TAKE_FD(fd);
}

static int publish(struct layerfs_store *store, const struct layerfs_id *owner,
		   const struct stack *stack, const uint64_t *pages, size_t count,
		   struct layerfs_error *err)
{
	CLEANUP(staging_freep) struct staging *staging = NULL;
	CLEANUP(staged_file_close) struct staged_file file = { .fd = -1 };
	int ret = staging_begin(store, &staging, err);

	if (ret == 0)
		ret = staging_create(staging, &file, err);
	if (ret < 0)
		return ret;
	ret = write_record(file.fd, stack, pages, MIN(count, MAX_WORKING_SET_PAGES));
	if (ret < 0)
		return staging_failure(staging, ret, err);
	ret = staging_keep(staging, &file, AREA_WORKING_SETS, id_hex(owner).text, err);
	return ret < 0 ? ret : staging_publish(staging, err);
}

int working_set_save(struct layerfs_store *store, const struct stack *stack, const uint64_t *pages,
		     size_t count, struct layerfs_error *err)
{
	if (stack->layer_count == 0)
		return 0;
	return publish(store, &stack->layers[stack->layer_count - 1]->id, stack, pages, count, err);
}

int working_set_hand_down(struct layerfs_store *store, const struct manifest_entry *file,
			  const struct layerfs_id *heir, struct layerfs_error *err)
{
	CLEANUP(working_set_closep) struct working_set *set = NULL;
	int ret = working_set_open(store, file, &set, err);

	if (ret < 0 || set->count == 0)
		return ret;
	/* NOLINTNEXTLINE(clang-analyzer-unix.Malloc) */
	return publish(store, heir, NULL, set->pages, set->count, err);
}
