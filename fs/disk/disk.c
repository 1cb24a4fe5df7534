#include "fs/disk/disk.h"

#include "fs/disk/below.h"
#include "layers/clone/overlay.h"
#include "layers/read/snapshot.h"
#include "layers/store/lease.h"

/* A VM's holder of its temporary clone goes at about the time of its last close. */
#define TICKS_TO_DELETE 5

/* A disk as one head has it. */
struct view {
	struct clone_head head;
	struct layerfs_snapshot *snapshot;
	struct locator locator; /* of the file below */
	struct overlay *overlay;
	struct content *below; /* NULL until it is needed */
};

struct disk {
	struct node_key key;
	struct worker *worker;
	struct clone *clone;
	struct layerfs_id writer; /* see overlay_write() */
	size_t users;
	LIST_ENTRY(disk) link;

	pthread_rwlock_t lock; /* nobody holds it while a read waits for a remote */
	pthread_mutex_t syncing;
	struct view view; /* zeroed until it is loaded */
	uint64_t loads;
	uint64_t length;
	struct below below;
};

struct orphan {
	struct layerfs_id clone;
	unsigned ticks;
};

static struct {
	pthread_mutex_t lock;
	LIST_HEAD(, disk) open;
	size_t closing;
	pthread_cond_t closed;
	ARRAY(struct orphan) orphans;
} disks = { .lock = PTHREAD_MUTEX_INITIALIZER, .closed = PTHREAD_COND_INITIALIZER };

DEFINE_CLEANUP(pthread_rwlock_t *, pthread_rwlock_unlock)

static void view_drop(struct view *view)
{
	content_put(view->below);
	overlay_free(view->overlay);
	layerfs_snapshot_close(view->snapshot);
	*view = (struct view){ 0 };
}

static bool view_shows(const struct view *view, const struct clone_head *head)
{
	return view->overlay && view->head.top == head->top && view->head.bottom == head->bottom;
}

static int view_load(const struct disk *disk, struct view *view, struct layerfs_error *err)
{
	const struct manifest_entry *file;
	const struct manifest *manifest;
	int ret = snapshot_open_id(disk->clone->store, &view->head.snapshot, &view->snapshot, err);

	if (ret < 0)
		return ret;
	manifest = snapshot_manifest(view->snapshot);
	file = clone_find_entry(&disk->key.id, manifest, disk->key.detail);
	if (!file || !entry_is_disk(file))
		return error_set(err, -EBADMSG, "clone %s has lost a disk", disk->clone->name);
	view->locator = locator_of_file(manifest, (uint32_t)(file - manifest->entries));
	return overlay_open(disk->clone, &view->head, file, &view->overlay, err);
}

/* Hold the lock for writing. */
static int refresh(struct disk *disk, struct layerfs_error *err)
{
	CLEANUP(view_drop) struct view fresh = { 0 };
	struct clone_head head;
	int ret, loaded = 0;

	/* What was loaded counts only if no capture has deleted files meanwhile. */
	while ((ret = clone_read_head(disk->clone, &head, err)) == 0 &&
	       !view_shows(&disk->view, &head)) {
		if (loaded < 0 && head.bottom == fresh.head.bottom)
			return loaded;
		view_drop(&fresh);
		fresh.head = head;
		loaded = view_load(disk, &fresh, err);
		if (loaded == 0) {
			view_drop(&disk->view);
			disk->view = TAKE_VALUE(fresh, (struct view){ 0 });
			disk->loads++;
		}
	}
	return ret;
}

static void will_block(struct thread *thread)
{
	if (thread)
		thread_will_block(thread);
}

static void take_lock(struct disk *disk, struct thread *thread, bool to_write)
{
	if ((to_write ? pthread_rwlock_trywrlock : pthread_rwlock_tryrdlock)(&disk->lock) == 0)
		return;
	will_block(thread);
	(to_write ? pthread_rwlock_wrlock : pthread_rwlock_rdlock)(&disk->lock);
}

enum use {
	TO_READ,
	TO_WRITE,
	TO_SYNC
};

/* Locks the disk with its view up to date. *@held is for CLEANUP(), also after a failure. */
static int enter(struct disk *disk, struct thread *thread, enum use use, pthread_rwlock_t **held,
		 struct layerfs_error *err)
{
	struct view *view = &disk->view;
	struct clone_head head;
	int ret = clone_read_head(disk->clone, &head, err);

	if (ret < 0)
		return ret;
	take_lock(disk, thread, use == TO_WRITE);
	*held = &disk->lock;
	if (view_shows(view, &head) && (view->below || use == TO_SYNC))
		return 0;

	pthread_rwlock_unlock(&disk->lock);
	will_block(thread);
	pthread_rwlock_wrlock(&disk->lock);
	ret = refresh(disk, err);
	if (ret < 0 || view->below || use == TO_SYNC)
		return ret;
	return content_get(&disk->worker->contents, &view->locator, &view->below, &thread->mode,
			   err);
}

/* Hold the lock of all. */
static struct disk *find(const struct node_key *key)
{
	struct disk *disk = LIST_FIRST(&disks.open);

	while (disk && key_compare(&disk->key, key) != 0)
		disk = LIST_NEXT(disk, link);
	return disk;
}

bool disk_is_open(const struct node_key *key)
{
	LOCK_SCOPE(&disks.lock);

	return find(key);
}

int disk_get(struct worker *worker, const struct node_key *key, struct disk **out,
	     struct layerfs_error *err)
{
	const struct layerfs_id writer = state_identity(worker->state);
	CLEANUP(clone_closep) struct clone *clone = NULL;
	int ret = lease_take(worker->state->lease_fd, &writer, err)
			  ?: clone_open_id(worker->store, &key->id, &clone, err);
	struct disk *disk;

	if (ret != 0)
		return ret;

	LOCK_SCOPE(&disks.lock);
	disk = find(key);
	if (!disk) {
		disk = malloc(sizeof(*disk));
		if (!disk)
			return error_no_memory(err);
		*disk = (struct disk){ .key = *key,
				       .worker = worker,
				       .clone = TAKE_PTR(clone),
				       .writer = writer,
				       .lock = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP,
				       .syncing = PTHREAD_MUTEX_INITIALIZER };
		LIST_INSERT_HEAD(&disks.open, disk, link);
	}
	disk->users++;
	*out = disk;
	return 0;
}

static int sync_view(struct disk *disk, struct thread *thread, bool only_if_at_risk,
		     struct layerfs_error *err)
{
	LOCK_SCOPE(&disk->syncing);
	CLEANUP(pthread_rwlock_unlockp) pthread_rwlock_t *held = NULL;
	int ret = enter(disk, thread, TO_SYNC, &held, err);

	if (ret < 0 || (only_if_at_risk && !overlay_needs_sync(disk->view.overlay)))
		return ret;
	return overlay_sync(disk->view.overlay, err);
}

int disk_sync(struct disk *disk, struct thread *thread, struct layerfs_error *err)
{
	thread_will_block(thread);
	return sync_view(disk, thread, false, err);
}

static void sync_for_unmount(struct disk *disk, struct thread *thread)
{
	struct layerfs_error err;
	int ret = sync_view(disk, thread, true, &err);

	if (ret < 0 && store_has(disk->clone->store, AREA_CLONES, &disk->key.id))
		worker_fail(disk->worker, ret, &err);
}

static bool put_last(struct disk *disk)
{
	LOCK_SCOPE(&disks.lock);

	if (--disk->users > 0)
		return false;
	LIST_REMOVE(disk, link);
	disks.closing++;
	return true;
}

/* The lease goes before the sync, which may be long: the clone is free for rm or the next VM. */
void disk_close(struct disk *disk, struct open_file *file, struct thread *thread)
{
	const bool is_last = put_last(disk);
	bool is_orphan;

	if (file)
		handles_close(&disk->worker->handles, file);
	if (!is_last)
		return;
	will_block(thread);
	sync_for_unmount(disk, thread);
	below_close(&disk->below);
	view_drop(&disk->view);
	is_orphan = disk->clone->head.is_temporary &&
		    clone_delete(disk->clone->store, &disk->key.id, NULL, NULL) == -EBUSY;
	clone_close(disk->clone);

	LOCK_SCOPE(&disks.lock);
	if (is_orphan)
		(void)array_push(&disks.orphans, (struct orphan){ disk->key.id, TICKS_TO_DELETE });
	free(disk);
	disks.closing--;
	pthread_cond_broadcast(&disks.closed);
}

int disk_load(struct disk *disk, struct thread *thread, struct prefetch *next,
	      struct layerfs_error *err)
{
	CLEANUP(pthread_rwlock_unlockp) pthread_rwlock_t *held = NULL;
	int ret = enter(disk, thread, TO_WRITE, &held, err);

	if (ret < 0 || disk->below.worker)
		return ret;
	below_open(&disk->below, disk->worker, &disk->view.locator, disk->view.below, next);
	disk->length = disk->view.below->measures.size;
	return 0;
}

uint64_t disk_length(const struct disk *disk)
{
	return disk->length;
}

/* Also says for each page whether it is left for *@below. */
static int read_written(struct disk *disk, struct thread *thread, void *buf, size_t len,
			uint64_t offset, bool is_left[MAX_READ_PAGES], struct content **below,
			struct layerfs_error *err)
{
	CLEANUP(pthread_rwlock_unlockp) pthread_rwlock_t *held = NULL;
	const uint64_t first = offset / PAGE_BYTES;
	int ret = enter(disk, thread, TO_READ, &held, err);

	if (ret < 0)
		return ret;
	for (uint64_t page = first; page < pages_in(offset + len); page++)
		is_left[page - first] = !overlay_has(disk->view.overlay, page);
	*below = content_ref(disk->view.below);
	return overlay_read(disk->view.overlay, buf, len, offset, err);
}

ssize_t disk_read(struct disk *disk, struct thread *thread, void *buf, size_t len, uint64_t offset,
		  struct layerfs_error *err)
{
	CLEANUP(content_putp) struct content *below = NULL;
	const uint64_t first = offset / PAGE_BYTES;
	bool is_left[MAX_READ_PAGES] = { 0 };
	const uint64_t end = MIN(disk->length, offset + len);
	int ret;

	if (offset >= end)
		return 0;
	ret = read_written(disk, thread, buf, end - offset, offset, is_left, &below, err);
	for (uint64_t page = first, next; ret == 0 && page < pages_in(end); page = next) {
		const uint64_t from = MAX(offset, page * PAGE_BYTES);

		for (next = page + 1; next < pages_in(end); next++)
			if (is_left[next - first] != is_left[page - first])
				break;
		if (is_left[page - first])
			ret = below_read(&disk->below, thread, below,
					 (uint8_t *)buf + (from - offset),
					 MIN(end, next * PAGE_BYTES) - from, from, err);
	}
	return ret < 0 ? ret : (ssize_t)(end - offset);
}

/* The rest of a page that is written in part. */
struct old_page {
	uint64_t of_load; /* it holds for that view, until the top generation has the page */
	uint8_t bytes[PAGE_BYTES];
};

enum {
	NEEDS_OLD_PAGE = 1,
	WAS_FROZEN
};

static int try_write(struct disk *disk, struct thread *thread, const void *buf, uint64_t len,
		     uint64_t offset, struct old_page *old, struct layerfs_error *err)
{
	CLEANUP(pthread_rwlock_unlockp) pthread_rwlock_t *held = NULL;
	int ret = enter(disk, thread, TO_WRITE, &held, err);
	struct overlay *overlay = disk->view.overlay;
	struct clone_head head;

	if (ret < 0)
		return ret;
	if (buf && len < PAGE_BYTES && !overlay_top_has(overlay, offset / PAGE_BYTES)) {
		if (TAKE_VALUE(old->of_load, disk->loads) != disk->loads)
			return NEEDS_OLD_PAGE;
		memcpy(old->bytes + offset % PAGE_BYTES, buf, len);
		buf = old->bytes;
		len = PAGE_BYTES;
		offset -= offset % PAGE_BYTES;
	}
	ret = overlay_write(overlay, &disk->writer, buf, len, offset, err)
		      ?: clone_read_head(disk->clone, &head, err);
	return ret == 0 && head.top != disk->view.head.top ? WAS_FROZEN : ret;
}

/* Whole pages, or a part of one. */
static int write_piece(struct disk *disk, struct thread *thread, const void *buf, uint64_t len,
		       uint64_t offset, struct layerfs_error *err)
{
	struct old_page old;
	int ret;

	old.of_load = 0;
	while ((ret = try_write(disk, thread, buf, len, offset, &old, err)) > 0) {
		ssize_t got;

		if (ret != NEEDS_OLD_PAGE)
			continue;
		got = disk_read(disk, thread, old.bytes, PAGE_BYTES, offset - offset % PAGE_BYTES,
				err);
		if (got < 0)
			return (int)got;
		memset(old.bytes + got, 0, PAGE_BYTES - (size_t)got);
	}
	return ret;
}

int disk_write(struct disk *disk, struct thread *thread, const void *buf, uint64_t len,
	       uint64_t offset, struct layerfs_error *err)
{
	static const uint8_t zeros[PAGE_BYTES];
	int ret = 0;

	for (uint64_t done = 0, piece; ret == 0 && done < len; done += piece) {
		const uint64_t at = offset + done, left = len - done;
		const bool is_part = at % PAGE_BYTES || left < PAGE_BYTES;
		const uint8_t *bytes = buf ? (const uint8_t *)buf + done : is_part ? zeros : NULL;

		piece = is_part ? MIN(left, PAGE_BYTES - at % PAGE_BYTES)
				: left - left % PAGE_BYTES;
		ret = write_piece(disk, thread, bytes, piece, at, err);
	}
	return ret;
}

int disk_seek(struct disk *disk, struct thread *thread, uint64_t *offset, bool hole,
	      struct layerfs_error *err)
{
	CLEANUP(pthread_rwlock_unlockp) pthread_rwlock_t *held = NULL;
	int ret = enter(disk, thread, TO_READ, &held, err);
	uint64_t at = *offset;

	while (ret == 0 && at < disk->length) {
		struct overlay_run run;

		ret = overlay_next_run(disk->view.overlay, at / PAGE_BYTES, &run, err);
		if (ret < 0)
			break;
		if (run.page > at / PAGE_BYTES)
			at = MIN(content_seek(disk->view.below, at, hole), run.page * PAGE_BYTES);
		if (at < run.page * PAGE_BYTES || run.is_hole == hole)
			break;
		at = (run.page + run.count) * PAGE_BYTES;
	}
	*offset = MIN(at, disk->length);
	return ret;
}

static bool take_orphan(size_t position, struct layerfs_id *clone)
{
	LOCK_SCOPE(&disks.lock);
	struct orphan *orphan;

	if (position >= disks.orphans.count)
		return false;
	orphan = &disks.orphans.items[position];
	*clone = orphan->clone;
	if (--orphan->ticks == 0)
		*orphan = disks.orphans.items[--disks.orphans.count];
	return true;
}

void disks_tick(struct worker *worker)
{
	struct layerfs_id orphan;

	for (size_t i = 0; take_orphan(i, &orphan); i++)
		clone_delete(worker->store, &orphan, NULL, NULL);

	LOCK_SCOPE(&disks.lock);
	for (struct disk *disk = LIST_FIRST(&disks.open); disk; disk = LIST_NEXT(disk, link)) {
		struct clone_head head;

		if (clone_read_head(disk->clone, &head, NULL) < 0 ||
		    pthread_rwlock_trywrlock(&disk->lock) != 0)
			continue;
		if (head.bottom != disk->view.head.bottom)
			view_drop(&disk->view);
		pthread_rwlock_unlock(&disk->lock);
	}
}

void disks_close_all(struct worker *worker)
{
	for (uint32_t i = 0; i < worker->state->handle_count; i++) {
		const struct handle *handle = &worker->state->handles[i];
		struct disk *disk;

		if (!handle->number || handle->locator.key.kind != NODE_CLONE_DISK ||
		    disk_get(worker, &handle->locator.key, &disk, NULL) != 0)
			continue;
		sync_for_unmount(disk, NULL);
		disk_close(disk, NULL, NULL);
	}

	LOCK_SCOPE(&disks.lock);
	while (disks.closing > 0)
		pthread_cond_wait(&disks.closed, &disks.lock);
}
