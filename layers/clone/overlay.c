#include "layers/clone/overlay.h"

#include <fcntl.h>
#include <inttypes.h>
#include <sys/file.h>
#include <sys/mman.h>

#include "layers/store/lease.h"
#include "support/bytes.h"
#include "support/io.h"

/* A map's file has a block with the writer's ID, then each block of bits twice. */
#define BLOCK_BYTES PAGE_BYTES
#define BLOCK_PAGES (BLOCK_BYTES * 8)

enum copy {
	SYNCED,
	LIVE
};

enum block_flags {
	BLOCK_EXISTS = 1 << 0, /* both copies have their space */
	BLOCK_UNSYNCED = 1 << 1,
};

struct generation {
	uint64_t number;
	int pages_fd, map_fd;
	uint8_t *bits;	 /* one for each page */
	uint8_t *blocks; /* enum block_flags */
	bool is_stamped;
};

struct overlay {
	const struct clone *clone;
	uint64_t disk, top;
	uint64_t pages, blocks;
	ARRAY(struct generation) generations; /* that have files, bottom first */
	bool names_are_synced;
	int sync_failure; /* the kernel reports lost pages only once */
};

static uint64_t block_offset(uint64_t block, enum copy copy)
{
	return (1 + 2 * block + copy) * BLOCK_BYTES;
}

static int open_part(const struct overlay *overlay, uint64_t generation, const char *part,
		     int flags)
{
	char name[64];

	snprintf(name, sizeof(name), "%" PRIu64 ".%016" PRIx64 ".%s", generation, overlay->disk,
		 part);
	return clone_open_file(overlay->clone, name, flags);
}

static int failure(const struct overlay *overlay, const char *verb, int code,
		   struct layerfs_error *err)
{
	const struct clone *clone = overlay->clone;

	if (code == -ENODATA || code == -EMEDIUMTYPE)
		return error_set(err, -EBADMSG,
				 "clone '%s' is damaged: a file of its writes is cut or gone",
				 clone->name);
	return error_cause(err, code, "cannot %s clone '%s' in store %s", verb, clone->name,
			   clone->store->path);
}

static bool has(const struct generation *generation, uint64_t page)
{
	return generation->bits[page / 8] >> page % 8 & 1;
}

/* Only what is written takes memory. */
static size_t memory_bytes(const struct overlay *overlay)
{
	return overlay->blocks * (BLOCK_BYTES + 1) + 1;
}

static struct generation *add_generation(struct overlay *overlay, uint64_t number)
{
	struct generation added = { .number = number, .pages_fd = -1, .map_fd = -1 };

	if (array_reserve(&overlay->generations, 1) < 0)
		return NULL;
	added.bits = mmap(NULL, memory_bytes(overlay), PROT_READ | PROT_WRITE,
			  MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
	if (added.bits == MAP_FAILED)
		return NULL;
	added.blocks = added.bits + overlay->blocks * BLOCK_BYTES;
	overlay->generations.items[overlay->generations.count] = added;
	return &overlay->generations.items[overlay->generations.count++];
}

static int writer_lives(const struct overlay *overlay, int map_fd)
{
	CLEANUP(closep) int locks = lease_holder_open(overlay->clone->store, NULL);
	struct layerfs_id writer = { 0 };
	ssize_t ret = locks < 0 ? locks : pread_full(map_fd, &writer, sizeof(writer), 0);

	return ret < 0 ? (int)ret : lease_is_held(locks, &writer);
}

static int load_block(struct generation *generation, uint64_t block, bool is_live)
{
	uint8_t copies[2][BLOCK_BYTES], *bits = generation->bits + block * BLOCK_BYTES;
	int ret = pread_exact(generation->map_fd, copies, sizeof(copies), block_offset(block, 0));

	if (ret < 0)
		return ret;
	for (size_t i = 0; i < BLOCK_BYTES; i++)
		bits[i] = copies[SYNCED][i] | (is_live ? copies[LIVE][i] : 0);
	generation->blocks[block] =
		BLOCK_EXISTS | (memcmp(bits, copies[SYNCED], BLOCK_BYTES) ? BLOCK_UNSYNCED : 0);
	return 0;
}

/* Returns whether it has any page, or a negative errno. */
static int load_map(const struct overlay *overlay, struct generation *generation)
{
	const uint64_t size = block_offset(overlay->blocks, 0);
	const int is_live = writer_lives(overlay, generation->map_fd);
	bool has_any = false;
	struct stat st;

	if (is_live < 0 || fstat(generation->map_fd, &st) < 0)
		return is_live < 0 ? is_live : negative_errno();
	if ((uint64_t)st.st_size != size)
		return st.st_size == 0 ? 0 : -ENODATA;
	for (uint64_t block = 0, start, end; block < overlay->blocks; block++) {
		int ret = next_data(generation->map_fd, block_offset(block, 0), size, &start, &end);

		if (ret < 0 || start == size)
			return ret ?: has_any;
		block = (start / BLOCK_BYTES - 1) / 2;
		ret = load_block(generation, block, is_live);
		if (ret < 0)
			return ret;
		has_any |= !bytes_are_zero(generation->bits + block * BLOCK_BYTES, BLOCK_BYTES);
	}
	return has_any;
}

static int load_generation(struct overlay *overlay, uint64_t number)
{
	CLEANUP(closep) int map_fd = open_part(overlay, number, "map", O_RDONLY);
	struct generation *generation;
	struct stat st;
	int ret;

	if (map_fd < 0)
		return map_fd == -ENOENT ? 0 : map_fd;
	generation = add_generation(overlay, number);
	if (!generation)
		return -ENOMEM;
	generation->map_fd = TAKE_FD(map_fd);
	ret = load_map(overlay, generation);
	if (ret <= 0)
		return ret;
	generation->pages_fd = open_part(overlay, number, "pages", O_RDONLY);
	if (generation->pages_fd < 0)
		return generation->pages_fd == -ENOENT ? -ENODATA : generation->pages_fd;
	if (fstat(generation->pages_fd, &st) < 0)
		return negative_errno();
	return (uint64_t)st.st_size < overlay->pages * PAGE_BYTES ? -ENODATA : 0;
}

int overlay_open(const struct clone *clone, const struct clone_head *head,
		 const struct manifest_entry *disk, struct overlay **out, struct layerfs_error *err)
{
	CLEANUP(overlay_freep) struct overlay *overlay = calloc(1, sizeof(*overlay));

	if (!overlay)
		return error_no_memory(err);
	overlay->clone = clone;
	overlay->disk = clone_path_number(&clone->id, disk->path);
	overlay->top = head->top;
	overlay->pages = pages_in(disk->length);
	overlay->blocks = div_round_up(overlay->pages, BLOCK_PAGES);
	for (uint64_t number = head->bottom; number <= head->top; number++) {
		int ret = load_generation(overlay, number);

		if (ret < 0)
			/* NOLINTNEXTLINE(clang-analyzer-unix.Malloc) */
			return failure(overlay, "read", ret, err);
	}
	*out = TAKE_PTR(overlay);
	return 0;
}

void overlay_free(struct overlay *overlay)
{
	if (!overlay)
		return;
	for (size_t i = 0; i < overlay->generations.count; i++) {
		struct generation *generation = &overlay->generations.items[i];

		closep(&generation->pages_fd);
		closep(&generation->map_fd);
		munmap(generation->bits, memory_bytes(overlay));
	}
	free(overlay->generations.items);
	free(overlay);
}

/* The highest that has @page, or NULL. */
static const struct generation *giver_of(const struct overlay *overlay, uint64_t page)
{
	for (size_t i = overlay->generations.count; i-- > 0;)
		if (has(&overlay->generations.items[i], page))
			return &overlay->generations.items[i];
	return NULL;
}

bool overlay_has(const struct overlay *overlay, uint64_t page)
{
	return giver_of(overlay, page);
}

bool overlay_top_has(const struct overlay *overlay, uint64_t page)
{
	const struct generation *giver = giver_of(overlay, page);

	return giver && giver->number == overlay->top;
}

/* The first page from @page on that @generation has, or else @end. */
static uint64_t next_page(const struct generation *generation, uint64_t page, uint64_t end)
{
	while (page < end) {
		if (!generation->blocks[page / BLOCK_PAGES])
			page += BLOCK_PAGES - page % BLOCK_PAGES;
		else if (page % 64 == 0 && !load_le(generation->bits + page / 8, 8))
			page += 64;
		else if (has(generation, page))
			return page;
		else
			page++;
	}
	return end;
}

/* Where the pages from @page on stop coming from one place, or else @end. */
static uint64_t run_end(const struct overlay *overlay, uint64_t page, uint64_t end)
{
	const struct generation *giver = giver_of(overlay, page);

	while (++page < end && giver_of(overlay, page) == giver)
		continue;
	return page;
}

int overlay_next_run(const struct overlay *overlay, uint64_t page, struct overlay_run *run,
		     struct layerfs_error *err)
{
	uint64_t first = overlay->pages, end;
	off_t data;

	for (size_t i = 0; i < overlay->generations.count; i++)
		first = next_page(&overlay->generations.items[i], page, first);
	*run = (struct overlay_run){ .page = first };
	if (first == overlay->pages)
		return 0;

	data = lseek(giver_of(overlay, first)->pages_fd, (off_t)(first * PAGE_BYTES), SEEK_DATA);
	if (data < 0 && errno != ENXIO)
		return failure(overlay, "read", negative_errno(), err);
	end = data < 0 ? overlay->pages : (uint64_t)data / PAGE_BYTES;
	run->is_hole = end > first;
	/* A hole among data reads as zeros, and to seek it may pass over the whole file. */
	if (!run->is_hole)
		end = first + MIB / PAGE_BYTES;
	run->count = run_end(overlay, first, MIN(end, overlay->pages)) - first;
	return 0;
}

int overlay_read(const struct overlay *overlay, void *buf, size_t len, uint64_t offset,
		 struct layerfs_error *err)
{
	const uint64_t end = offset + len;

	for (uint64_t at = offset, next; at < end; at = next) {
		const struct generation *giver = giver_of(overlay, at / PAGE_BYTES);
		int ret;

		next = run_end(overlay, at / PAGE_BYTES, pages_in(end)) * PAGE_BYTES;
		ret = giver ? pread_exact(giver->pages_fd, (uint8_t *)buf + (at - offset),
					  MIN(next, end) - at, at)
			    : 0;
		if (ret < 0)
			return failure(overlay, "read", ret, err);
	}
	return 0;
}

static int reopen_part(const struct overlay *overlay, uint64_t generation, const char *part,
		       uint64_t size, int *fd)
{
	CLEANUP(closep) int opened = open_part(overlay, generation, part, O_RDWR | O_CREAT);

	if (opened < 0 || ftruncate(opened, (off_t)size) < 0)
		return opened < 0 ? opened : negative_errno();
	closep(fd);
	*fd = TAKE_FD(opened);
	return 0;
}

static int write_block(const struct generation *generation, uint64_t block, enum copy copy)
{
	return pwrite_all(generation->map_fd, generation->bits + block * BLOCK_BYTES, BLOCK_BYTES,
			  block_offset(block, copy));
}

/* Makes the top's live map @writer's, without what a dead one has left in it. */
static int stamp_top(struct overlay *overlay, struct generation *top,
		     const struct layerfs_id *writer)
{
	int ret = reopen_part(overlay, top->number, "pages", overlay->pages * PAGE_BYTES,
			      &top->pages_fd);

	if (ret == 0)
		ret = reopen_part(overlay, top->number, "map", block_offset(overlay->blocks, 0),
				  &top->map_fd);
	for (uint64_t block = 0; ret == 0 && block < overlay->blocks; block++)
		if (top->blocks[block])
			ret = write_block(top, block, LIVE);
	if (ret == 0)
		ret = pwrite_all(top->map_fd, writer, sizeof(*writer), 0);
	top->is_stamped = ret == 0;
	overlay->names_are_synced = false;
	return ret;
}

/* Sets the bits from @page to @end, which lie in one block: first in the file, which may fail. */
static int mark_in_block(struct generation *top, uint64_t page, uint64_t end)
{
	const uint64_t block = page / BLOCK_PAGES, first = page / 8;
	const size_t len = div_round_up(end, 8) - first;
	uint8_t bits[BLOCK_BYTES];
	int ret = 0;

	memcpy(bits, top->bits + first, len);
	for (; page < end; page++)
		bits[page / 8 - first] |= (uint8_t)(1U << page % 8);
	if (memcmp(bits, top->bits + first, len) == 0)
		return 0;
	/* So that a sync needs no more space. */
	if (!top->blocks[block])
		ret = write_block(top, block, SYNCED);
	if (ret == 0)
		ret = pwrite_all(top->map_fd, bits, len,
				 block_offset(block, LIVE) + first % BLOCK_BYTES);
	if (ret < 0)
		return ret;
	memcpy(top->bits + first, bits, len);
	top->blocks[block] = BLOCK_EXISTS | BLOCK_UNSYNCED;
	return 0;
}

static int punch(int fd, uint64_t len, uint64_t offset)
{
	if (fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)offset, (off_t)len) <
	    0)
		return negative_errno();
	return 0;
}

/* Frees what a failed capture has left frozen, unless another is reading it by now. */
static void punch_below(const struct overlay *overlay, uint64_t len, uint64_t offset)
{
	CLEANUP(closep) int folder = -1;

	for (size_t i = 0; i < overlay->generations.count; i++) {
		const uint64_t number = overlay->generations.items[i].number;
		CLEANUP(closep) int fd = -1;

		if (number == overlay->top)
			return;
		if (folder < 0)
			folder = openat(overlay->clone->dir_fd, ".", O_RDONLY | O_CLOEXEC);
		if (flock(folder, LOCK_SH | LOCK_NB) < 0)
			return;
		fd = open_part(overlay, number, "pages", O_RDWR);
		punch(fd, len, offset);
	}
}

int overlay_write(struct overlay *overlay, const struct layerfs_id *writer, const void *buf,
		  uint64_t len, uint64_t offset, struct layerfs_error *err)
{
	const size_t count = overlay->generations.count;
	struct generation *top = count ? &overlay->generations.items[count - 1] : NULL;
	const uint64_t end = pages_in(offset + len);
	int ret;

	if (!buf)
		punch_below(overlay, len, offset);
	if (!top || top->number != overlay->top)
		top = add_generation(overlay, overlay->top);
	ret = !top ? -ENOMEM : top->is_stamped ? 0 : stamp_top(overlay, top, writer);
	if (ret == 0)
		ret = buf ? pwrite_all(top->pages_fd, buf, len, offset)
			  : punch(top->pages_fd, len, offset);

	for (uint64_t page = offset / PAGE_BYTES, next; ret == 0 && page < end; page = next) {
		next = MIN(end, page + BLOCK_PAGES - page % BLOCK_PAGES);
		ret = mark_in_block(top, page, next);
	}
	return ret < 0 ? failure(overlay, "write", ret, err) : 0;
}

static bool is_unsynced(const struct overlay *overlay, const struct generation *generation)
{
	return memchr(generation->blocks, BLOCK_EXISTS | BLOCK_UNSYNCED, overlay->blocks);
}

bool overlay_needs_sync(const struct overlay *overlay)
{
	for (size_t i = 0; i < overlay->generations.count; i++)
		if (is_unsynced(overlay, &overlay->generations.items[i]))
			return true;
	return false;
}

/* It only adds bits: the mount that has the disk next may have synced more by now. */
static int sync_block(const struct generation *generation, int map_fd, uint64_t block)
{
	uint8_t bits[BLOCK_BYTES];
	int ret = pread_exact(map_fd, bits, sizeof(bits), block_offset(block, SYNCED));

	for (size_t i = 0; ret == 0 && i < BLOCK_BYTES; i++)
		bits[i] |= generation->bits[block * BLOCK_BYTES + i];
	return ret ?: pwrite_all(map_fd, bits, sizeof(bits), block_offset(block, SYNCED));
}

static int sync_file(struct overlay *overlay, int fd)
{
	/* A temporary clone does not outlast a power failure anyway. */
	if (fd < 0 || overlay->clone->head.is_temporary || fdatasync(fd) == 0)
		return 0;
	overlay->sync_failure = negative_errno();
	return overlay->sync_failure;
}

static int sync_generation(struct overlay *overlay, struct generation *generation)
{
	CLEANUP(closep) int map_fd = -1;
	int ret = sync_file(overlay, generation->pages_fd);

	/* A worker may have died between writing the synced copy and syncing it. */
	if (ret < 0 || !is_unsynced(overlay, generation))
		return ret < 0 || overlay->names_are_synced
			       ? ret
			       : sync_file(overlay, generation->map_fd);
	map_fd = open_part(overlay, generation->number, "map", O_RDWR);
	if (map_fd < 0)
		return map_fd == -ENOENT ? 0 : map_fd; /* a capture has made it a layer */
	if (TEMP_FAILURE_RETRY(flock(map_fd, LOCK_EX)) < 0)
		return negative_errno();
	for (uint64_t block = 0; ret == 0 && block < overlay->blocks; block++)
		if (generation->blocks[block] & BLOCK_UNSYNCED)
			ret = sync_block(generation, map_fd, block);
	if (ret == 0)
		ret = sync_file(overlay, map_fd);
	for (uint64_t block = 0; ret == 0 && block < overlay->blocks; block++)
		if (generation->blocks[block] & BLOCK_UNSYNCED)
			generation->blocks[block] = BLOCK_EXISTS;
	return ret;
}

int overlay_sync(struct overlay *overlay, struct layerfs_error *err)
{
	int ret = overlay->names_are_synced ? 0 : clone_sync(overlay->clone, err);

	if (ret < 0)
		return ret;
	ret = overlay->sync_failure;
	for (size_t i = 0; ret == 0 && i < overlay->generations.count; i++)
		ret = sync_generation(overlay, &overlay->generations.items[i]);
	overlay->names_are_synced = ret == 0;
	return ret < 0 ? failure(overlay, "sync", ret, err) : 0;
}

/* Returns 1 and the next file of a generation. */
static int next_part(DIR *dir, struct dirent **entry, uint64_t *generation)
{
	while (dir && next_entry(dir, entry) > 0)
		if (decimal_parse((*entry)->d_name, strcspn((*entry)->d_name, "."), generation))
			return 1;
	return 0;
}

void overlay_prune(const struct clone *clone)
{
	CLEANUP(closedirp) DIR *dir = open_directory(clone->dir_fd, ".");
	struct dirent *entry;
	uint64_t generation;

	while (next_part(dir, &entry, &generation))
		if (generation < clone->head.bottom)
			unlinkat(clone->dir_fd, entry->d_name, 0);
}

struct overlay_usage overlay_usage(const struct clone *clone)
{
	CLEANUP(closedirp) DIR *dir = open_directory(clone->dir_fd, ".");
	struct overlay_usage usage = { 0 };
	struct timespec *latest = &usage.changed_at;
	struct dirent *entry;
	uint64_t generation;
	struct stat st;

	if (fstat(clone->head_fd, &st) == 0)
		*latest = st.st_mtim;
	while (next_part(dir, &entry, &generation)) {
		if (fstatat(clone->dir_fd, entry->d_name, &st, AT_SYMLINK_NOFOLLOW) < 0)
			continue;
		usage.bytes += (uint64_t)st.st_blocks * 512;
		if (!strstr(entry->d_name, ".pages"))
			continue;
		if (st.st_mtim.tv_sec != latest->tv_sec ? st.st_mtim.tv_sec > latest->tv_sec
							: st.st_mtim.tv_nsec > latest->tv_nsec)
			*latest = st.st_mtim;
	}
	return usage;
}
