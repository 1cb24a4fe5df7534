#include "layers/records/working_set_write.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/statvfs.h>
#include <zstd.h>

#include "layers/read/check.h"
#include "layers/read/reader.h"
#include "layers/store/lease.h"
#include "layers/store/staging.h"
#include "support/bitmap.h"
#include "support/bytes.h"
#include "support/io.h"

#define NUMBER_BYTES WORKING_SET_NUMBER_BYTES
#define BATCH_BYTES (WORKING_SET_BATCH_PAGES * PAGE_BYTES)
#define MAX_STORED_BATCH_BYTES ZSTD_COMPRESSBOUND(BATCH_BYTES)
#define COMPRESSION_LEVEL 1
/* Batches past this size go without a copy. */
#define MAX_RECORD_BYTES (60 * MIB)
#define MAX_SENT_PAGES (MAX_RECORD_BYTES / NUMBER_BYTES)
/* All learnt sets together take no more than either. */
#define MAX_LEARNT_BYTES GIB
#define MAX_LEARNT_SHARE_OF_DISK 50
/* A learnt copy travels with a layer that is so many times as large, or a push would swell. */
#define LAYER_TO_SENT_COPY 4
/* A child gets a record of its own for so large a share of new pages. */
#define SHARE_WORTH_A_RECORD 16
#define PAGES_WORTH_NO_RECORD 16

/* Writes batches from *@end to @limit, and their sizes to @sizes. Skips an unreadable one. */
static int write_copy(int fd, uint64_t *end, uint64_t limit, const struct new_set *set,
		      uint8_t *sizes)
{
	CLEANUP(freep) uint8_t *raw = malloc(BATCH_BYTES + MAX_STORED_BATCH_BYTES);
	CLEANUP(reader_freep) struct reader *reader = NULL;
	const page_list *pages = set->pages;
	int ret = raw ? reader_new(BLOB_NO_WAIT, &reader, NULL) : -ENOMEM;

	if (ret == 0)
		reader_set_supplier(reader, set->supplier);
	for (size_t first = 0; ret == 0 && first < pages->count && *end < limit;
	     first += WORKING_SET_BATCH_PAGES, sizes += NUMBER_BYTES) {
		size_t count = MIN(pages->count - first, WORKING_SET_BATCH_PAGES), size;

		if (reader_gather(reader, set->stack, raw, pages->items + first, count, NULL) < 0)
			continue;
		size = ZSTD_compress(raw + BATCH_BYTES, MAX_STORED_BATCH_BYTES, raw,
				     count * PAGE_BYTES, COMPRESSION_LEVEL);
		if (ZSTD_isError(size))
			return -ENOMEM;
		ret = pwrite_all(fd, raw + BATCH_BYTES, size, *end);
		store_le(sizes, NUMBER_BYTES, size);
		*end += size;
	}
	/* NOLINTNEXTLINE(clang-analyzer-unix.Malloc) */
	return ret;
}

static uint8_t *put_numbers(uint8_t *to, const page_list *numbers)
{
	for (size_t i = 0; numbers && i < numbers->count; i++, to += NUMBER_BYTES)
		store_le(to, NUMBER_BYTES, numbers->items[i]);
	return to;
}

static int write_record(int fd, const struct new_set *set, uint64_t limit)
{
	const size_t len = working_set_front_bytes(set->pages->count);
	const size_t back_len = set->dropped ? set->dropped->count * NUMBER_BYTES : 0;
	CLEANUP(freep) uint8_t *front = calloc(1, len + back_len);
	uint64_t end = len;
	uint8_t *sizes;
	int ret = 0;

	if (!front)
		return -ENOMEM;
	// NOLINTNEXTLINE(bugprone-not-null-terminated-result)
	memcpy(front, WORKING_SET_MAGIC, strlen(WORKING_SET_MAGIC));
	store_le(front + WORKING_SET_COUNT_AT, NUMBER_BYTES, set->pages->count);
	store_le(front + WORKING_SET_FLAGS_AT, NUMBER_BYTES, set->flags);
	sizes = put_numbers(front + WORKING_SET_HEADER_BYTES, set->pages);
	put_numbers(front + len, set->dropped);
	if (set->stack)
		ret = write_copy(fd, &end, limit, set, sizes);
	if (ret == 0)
		ret = pwrite_all(fd, front, len, 0) ?: pwrite_all(fd, front + len, back_len, end);
	if (ret == 0)
		ret = working_set_checksum(fd, front + WORKING_SET_CHECKSUM_AT);
	/* NOLINTNEXTLINE(clang-analyzer-unix.Malloc) */
	return ret ?: pwrite_all(fd, front, WORKING_SET_HEADER_BYTES, 0);
}

static uint64_t room_for_learnt(const struct layerfs_store *store)
{
	struct statvfs disk;

	if (fstatvfs(store->fd, &disk) < 0 || disk.f_blocks == 0)
		return MAX_LEARNT_BYTES;
	return MIN(MAX_LEARNT_BYTES, disk.f_blocks * disk.f_frsize / MAX_LEARNT_SHARE_OF_DISK);
}

int working_set_save(struct layerfs_store *store, const struct new_set *set,
		     struct layerfs_error *err)
{
	const struct set_name name = working_set_name(set->file, set->flags);
	CLEANUP(staging_freep) struct staging *staging = NULL;
	CLEANUP(staged_file_close) struct staged_file file = { .fd = -1 };
	CLEANUP(lease_end_turnp) int turn = -1;
	int ret = staging_begin(store, &staging, err) ?: staging_create(staging, &file, err);

	if (ret < 0)
		return ret;
	ret = write_record(file.fd, set,
			   set->flags & SET_LEARNT
				   ? MIN(MAX_RECORD_BYTES, room_for_learnt(store) / 2)
				   : MAX_RECORD_BYTES);
	if (ret < 0)
		return staging_failure(staging, ret, err);
	ret = staging_keep(staging, &file, name.area, id_hex(&name.id).text, err);
	posix_fadvise(file.fd, 0, 0, POSIX_FADV_DONTNEED);
	turn = ret ?: lease_exclude_gc(store, err);
	if (turn < 0)
		return turn;
	return store_has(store, AREA_SNAPSHOTS, set->snapshot) ? staging_publish(staging, err) : 0;
}

struct learnt_file {
	struct layerfs_id id;
	uint64_t bytes, used_at;
};

static int newest_first(const void *left, const void *right)
{
	const struct learnt_file *a = left, *b = right;

	return (a->used_at < b->used_at) - (a->used_at > b->used_at);
}

static uint64_t nanoseconds(struct timespec time)
{
	return (uint64_t)time.tv_sec * 1000000000 + (uint64_t)time.tv_nsec;
}

void working_sets_trim(const struct layerfs_store *store)
{
	const int area = store->area_fds[AREA_LEARNT];
	const uint64_t room = room_for_learnt(store);
	CLEANUP(array_freep) id_list ids = { 0 };
	CLEANUP(freep) struct learnt_file *files = NULL;
	uint64_t used = 0;
	struct stat st;

	if (store_list(store, AREA_LEARNT, &ids, NULL) < 0 || ids.count == 0 ||
	    !(files = calloc(ids.count, sizeof(*files))))
		return;
	for (size_t i = 0; i < ids.count; i++)
		if (fstatat(area, id_hex(&ids.items[i]).text, &st, AT_SYMLINK_NOFOLLOW) == 0)
			files[i] = (struct learnt_file){ ids.items[i], (uint64_t)st.st_blocks * 512,
							 MAX(nanoseconds(st.st_atim),
							     nanoseconds(st.st_mtim)) };
	qsort(files, ids.count, sizeof(*files), newest_first);
	for (size_t i = 0; i < ids.count; i++)
		if ((used += files[i].bytes) > room)
			unlinkat(area, id_hex(&files[i].id).text, 0);
}

/* Adds those of @more that are not yet among @pages. */
static int add_new(page_list *pages, const page_list *more, uint64_t length)
{
	CLEANUP(freep) uint64_t *has = bitmap_new(pages_in(length));

	if (!has || array_reserve(pages, more->count) < 0)
		return -ENOMEM; /* NOLINT(clang-analyzer-unix.Malloc) */
	for (size_t i = 0; i < pages->count; i++)
		bitmap_set(has, pages->items[i]);
	for (size_t i = 0; i < more->count; i++)
		if (more->items[i] < pages_in(length) && !bitmap_set(has, more->items[i]))
			pages->items[pages->count++] = more->items[i];
	return 0;
}

/* The list alone: the parent's copy may hold overwritten pages, which must go with their layer. */
void working_set_inherit(struct layerfs_store *store, const struct layerfs_id *snapshot,
			 const struct manifest_entry *file, const struct manifest_entry *parent,
			 const page_list *touched)
{
	CLEANUP(working_set_closep) struct working_set *old = NULL;
	CLEANUP(array_freep) page_list pages = { 0 };
	struct new_set set = { snapshot, file, .pages = &pages, .flags = SET_LEARNT | SET_DOUBTED };
	struct set_name found;
	size_t inherited;

	working_set_find(store, file, &found);
	if (found.layers == file->layer_count)
		return;
	if (parent && working_set_open(store, parent, &old, NULL) == 0 &&
	    pages_within(&old->pages, file->length, &pages) < 0)
		return;
	inherited = pages.count;
	if (touched && add_new(&pages, touched, file->length) < 0)
		return;
	/* Guess upon guess, along a chain of checkpoints, would grow without end. */
	if (touched && old && old->flags & SET_DOUBTED && pages.count > 2 * touched->count &&
	    touched->count > inherited / SHARE_WORTH_A_RECORD) {
		pages.count = inherited = 0;
		add_new(&pages, touched, file->length);
	}
	if (pages.count - inherited <=
	    MAX(inherited / SHARE_WORTH_A_RECORD, PAGES_WORTH_NO_RECORD)) {
		if (!old || inherited == 0 || id_equal(&found.id, &old->name.id))
			return;
		pages.count = inherited;
		set.flags = old->flags;
	}
	working_set_save(store, &set, NULL);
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

	for (size_t i = 0; is_own && i < set->pages.count; i += WORKING_SET_BATCH_PAGES) {
		size_t count = working_set_unpack(set, i / WORKING_SET_BATCH_PAGES, buffer);

		is_own = i + count <= set->pages.count;
		for (size_t j = 0; is_own && j < count; j++)
			is_own = is_page_of(stack, set->pages.items[i + j], buffer->pages[j]);
	}
	batch_buffer_free(buffer);
	return is_own;
}

int working_set_open_sendable(struct layerfs_store *store, const struct manifest_entry *file)
{
	CLEANUP(working_set_closep) struct working_set *stored = NULL;
	CLEANUP(stack_freep) struct stack *stack = NULL;
	struct manifest_entry owner = *file;
	CLEANUP(closep) int fd = -1;
	int ret = working_set_open(store, file, &stored, NULL);
	struct new_set sent;

	if (ret < 0)
		return ret;
	owner.layer_count = stored->name.layers;
	stack_open(store, &owner, &stack, BLOB_WAIT, NULL);
	sent = (struct new_set){ .stack = stack, .pages = &stored->pages, .flags = stored->flags };
	if (stack && stored->flags & SET_LEARNT &&
	    (owner.layer_count < file->layer_count ||
	     stored->pages.count * LAYER_TO_SENT_COPY >
		     stack->layers[stack->layer_count - 1]->index.data_pages))
		sent.stack = NULL;
	if (sent.stack && stored->stored_bytes <= MAX_SENT_WORKING_SET_BYTES &&
	    (working_set_has_copy(stored) || !(stored->flags & SET_LEARNT)) &&
	    copies_only(stored, stack))
		return TAKE_FD(stored->fd);

	stored->pages.count = MIN(stored->pages.count, MAX_SENT_PAGES);
	fd = memfd_create("working set", MFD_CLOEXEC);
	ret = fd < 0 ? negative_errno() : write_record(fd, &sent, MAX_RECORD_BYTES);
	return ret < 0 ? ret : TAKE_FD(fd);
}
