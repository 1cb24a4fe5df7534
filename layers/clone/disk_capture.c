#include "layers/clone/disk_capture.h"

#include <sys/file.h>

#include "layers/clone/overlay.h"
#include "layers/store/lease.h"
#include "support/options.h"

struct frozen_disk {
	const struct manifest_entry *file;
	struct overlay *overlay;
	bool is_added; /* under its own name */
};

struct clone_capture {
	struct clone *clone;
	struct layerfs_snapshot *snapshot; /* that the clone lies on */
	struct clone_head frozen;
	ARRAY(struct frozen_disk) disks;
};

struct disk_search {
	struct layerfs_store *store;
	uint64_t inode;
	struct clone *clone;
	char *disk;
};

static int look_in_clone(void *context, const char *name, struct layerfs_error *err)
{
	struct disk_search *search = context;
	CLEANUP(clone_closep) struct clone *clone = NULL;
	CLEANUP(manifest_freep) struct manifest *manifest = NULL;

	/* Another VM's clone may be damaged, or going. */
	if (clone_open(search->store, name, &clone, NULL) < 0 ||
	    manifest_load(search->store, &clone->head.snapshot, &manifest, NULL) < 0)
		return 0;
	for (size_t i = 0; i < manifest->entry_count; i++) {
		const char *path = manifest->entries[i].path;
		const struct node_key key = clone_disk_key(&clone->id, path);

		if (key_inode(&key) != search->inode)
			continue;
		search->disk = strdup(path);
		if (!search->disk)
			return error_no_memory(err);
		search->clone = TAKE_PTR(clone);
		return 1;
	}
	return 0;
}

int clone_find_disk(struct layerfs_store *store, uint64_t inode, struct clone **clone, char **disk,
		    struct layerfs_error *err)
{
	struct disk_search search = { .store = store, .inode = inode };
	int ret = store_each(store, AREA_CLONES, look_in_clone, &search, err);

	if (ret <= 0)
		return ret ?: error_set(err, -ENOENT, "no clone in %s has that disk", store->path);
	*clone = search.clone;
	*disk = search.disk;
	return 0;
}

static size_t count_disks(const struct manifest *manifest)
{
	size_t count = 0;

	for (size_t i = 0; i < manifest->entry_count; i++)
		count += entry_is_disk(&manifest->entries[i]);
	return count;
}

static bool is_same_file(const struct manifest_entry *a, const struct manifest_entry *b)
{
	return b && !b->is_directory && a->length == b->length &&
	       a->layer_count == b->layer_count &&
	       (a->layer_count == 0 ||
		memcmp(a->layers, b->layers, a->layer_count * sizeof(*a->layers)) == 0);
}

static int open_overlays(struct clone_capture *capture, struct layerfs_error *err)
{
	int ret = 0;

	for (size_t i = 0; ret == 0 && i < capture->disks.count; i++)
		ret = overlay_open(capture->clone, &capture->frozen, capture->disks.items[i].file,
				   &capture->disks.items[i].overlay, err);
	return ret;
}

int clone_check_unchanged(struct clone *clone, struct layerfs_snapshot *snapshot,
			  struct layerfs_error *err)
{
	const struct manifest *wanted = snapshot_manifest(snapshot);
	CLEANUP(clone_capture_freep) struct clone_capture *look = NULL;
	int ret = clone_capture_begin(clone, &look, err) ?: open_overlays(look, err);
	bool is_same = ret == 0 && look->disks.count == count_disks(wanted);

	for (size_t i = 0; ret == 0 && i < look->disks.count; i++) {
		const struct frozen_disk *disk = &look->disks.items[i];
		struct overlay_run run;

		is_same &= is_same_file(disk->file, manifest_find(wanted, disk->file->path));
		ret = overlay_next_run(disk->overlay, 0, &run, err);
		if (ret == 0 && run.count > 0)
			return error_set(err, -ESTALE,
					 "%s of clone '%s' was written after its last capture",
					 disk->file->path, clone->name);
	}
	if (ret == 0 && !is_same)
		return error_set(err, -ESTALE,
				 "clone '%s' has the disks of another snapshot, %.12s", clone->name,
				 id_hex(&look->frozen.snapshot).text);
	return ret;
}

int clone_capture_begin(struct clone *clone, struct clone_capture **out, struct layerfs_error *err)
{
	CLEANUP(clone_capture_freep) struct clone_capture *capture = calloc(1, sizeof(*capture));
	const struct manifest *manifest;
	int ret;

	if (!capture)
		return error_no_memory(err);
	capture->clone = clone;
	ret = clone_hold(clone, err);
	while (ret == 0 && flock(clone->dir_fd, LOCK_EX) < 0)
		ret = errno == EINTR ? progress_advance(clone->store->progress, 0, err)
				     : error_errno(err, "cannot lock clone '%s'", clone->name);
	if (ret == 0)
		ret = clone_read_head(clone, &capture->frozen, err);
	if (ret == 0)
		ret = snapshot_open_id(clone->store, &capture->frozen.snapshot, &capture->snapshot,
				       err);
	if (ret < 0)
		return ret; // NOLINT(clang-analyzer-unix.Malloc)

	manifest = snapshot_manifest(capture->snapshot);
	for (size_t i = 0; i < manifest->entry_count; i++) {
		const struct frozen_disk disk = { .file = &manifest->entries[i] };

		if (entry_is_disk(disk.file) && array_push(&capture->disks, disk) < 0)
			return error_no_memory(err);
	}
	*out = TAKE_PTR(capture);
	return 0;
}

void clone_capture_free(struct clone_capture *capture)
{
	if (!capture)
		return;
	for (size_t i = 0; i < capture->disks.count; i++)
		overlay_free(capture->disks.items[i].overlay);
	free(capture->disks.items);
	layerfs_snapshot_close(capture->snapshot);
	flock(capture->clone->dir_fd, LOCK_UN);
	free(capture);
}

static void start_generation(struct clone_head *head, const void *unused)
{
	(void)unused;
	head->top++;
}

/* A mount repeats in the new generation any write that was under way. */
int clone_capture_freeze(struct clone_capture *capture, struct layerfs_error *err)
{
	return clone_change_head(capture->clone, start_generation, NULL, err)
		       ?: open_overlays(capture, err);
}

struct overlay_source {
	struct page_source source;
	const struct overlay *overlay;
	uint64_t page;
};

static int next_pages(struct page_source *source, struct page_batch *batch,
		      struct layerfs_error *err)
{
	struct overlay_source *from = CONTAINER_OF(source, struct overlay_source, source);
	struct overlay_run run;
	uint64_t taken;

	do {
		int ret = overlay_next_run(from->overlay, from->page, &run, err);

		if (ret < 0)
			return ret;
		taken = batch_add(batch, run.page, run.count, run.is_hole);
		from->page = run.page + taken;
	} while (taken > 0 && taken == run.count);
	return 0;
}

static int load_pages(struct page_source *source, struct page_batch *batch, unsigned thread,
		      struct layerfs_error *err)
{
	const struct overlay *overlay =
		CONTAINER_OF(source, struct overlay_source, source)->overlay;
	uint8_t *at = batch->buffer;
	int ret = 0;

	(void)thread;
	for (size_t i = 0; ret == 0 && i < batch->run_count; i++) {
		const struct source_run *run = &batch->runs[i];

		if (run->zero)
			continue;
		ret = overlay_read(overlay, at, run->count * PAGE_BYTES, run->page * PAGE_BYTES,
				   err);
		at += run->count * PAGE_BYTES;
	}
	return ret;
}

int clone_capture_add(struct clone_capture *capture, const char *name, struct draft *draft,
		      const char *path, struct layerfs_error *err)
{
	for (size_t i = 0; i < capture->disks.count; i++) {
		struct frozen_disk *disk = &capture->disks.items[i];
		struct overlay_source written = {
			{ .next = next_pages, .load = load_pages, .length = disk->file->length },
			.overlay = disk->overlay,
		};

		if (strcmp(disk->file->path, name) != 0)
			continue;
		disk->is_added |= strcmp(name, path) == 0;
		return draft_add_delta(draft, path, capture->snapshot, name, &written.source, err);
	}
	return error_set(err, -ENOENT, "clone '%s' has no '%s'", capture->clone->name, name);
}

/* @writer is the snapshot of the VM that wrote them, or NULL. */
static int commit_disks(struct clone_capture *capture, const struct layerfs_snapshot *writer,
			const char *tag, const struct layerfs_clone_capture_options *given,
			struct layerfs_snapshot **committed, struct layerfs_error *err)
{
	const struct draft_options options = { .parent = capture->snapshot,
					       .compression = given->compression,
					       .tagging = given->tagging,
					       .grant = { capture->frozen.grantee, tag } };
	CLEANUP(draft_freep) struct draft *draft = NULL;
	int ret = draft_begin(capture->clone->store, &options, &draft, err);

	if (ret == 0 && writer)
		ret = draft_note_source(draft, layerfs_snapshot_id(writer), err);
	for (size_t i = 0; ret == 0 && i < capture->disks.count; i++) {
		const char *path = capture->disks.items[i].file->path;

		ret = clone_capture_add(capture, path, draft, path, err);
	}
	return ret ?: draft_commit(draft, tag, committed, err);
}

static void lie_on(struct clone_head *head, const void *snapshot)
{
	head->snapshot = *(const struct layerfs_id *)snapshot;
	head->bottom = head->top;
}

static int move_clone(struct clone *clone, struct layerfs_snapshot *snapshot,
		      struct layerfs_error *err)
{
	CLEANUP(lease_end_turnp) int turn = lease_exclude_gc(clone->store, err);

	if (turn < 0)
		return turn;
	return clone_change_head(clone, lie_on, layerfs_snapshot_id(snapshot), err)
		       ?: clone_sync(clone, err);
}

void clone_capture_settle(struct clone_capture *capture, struct layerfs_snapshot *committed)
{
	CLEANUP(layerfs_snapshot_closep) struct layerfs_snapshot *own = NULL;
	bool fits = count_disks(snapshot_manifest(committed)) == capture->disks.count;
	struct clone *clone = capture->clone;
	struct layerfs_error err;

	for (size_t i = 0; i < capture->disks.count; i++)
		fits &= capture->disks.items[i].is_added;
	if ((fits || commit_disks(capture, committed, NULL,
				  &(struct layerfs_clone_capture_options){ 0 }, &own, &err) == 0) &&
	    move_clone(clone, fits ? committed : own, &err) == 0)
		overlay_prune(clone);
	else
		store_warn(clone->store, "clone '%s' keeps its writes until its next capture: %s",
			   clone->name, err.message);
}

int layerfs_clone_capture(struct layerfs_store *store, const char *name, const char *tag,
			  const struct layerfs_clone_capture_options *options,
			  struct layerfs_id *id, struct layerfs_error *err)
{
	CLEANUP(clone_closep) struct clone *clone = NULL;
	CLEANUP(clone_capture_freep) struct clone_capture *capture = NULL;
	CLEANUP(layerfs_snapshot_closep) struct layerfs_snapshot *committed = NULL;
	int ret = OPTIONS_CHECK(options, 0, err);

	if (ret == 0)
		ret = tagging_check(store, tag, options->tagging, err);
	if (ret == 0)
		ret = clone_open(store, name, &clone, err)
			      ?: clone_capture_begin(clone, &capture, err);
	if (ret != 0)
		return ret;
	if (capture->disks.count == 0)
		/* NOLINTNEXTLINE(clang-analyzer-unix.Malloc) */
		return error_set(err, -EINVAL, "clone '%s' has no disks", name);
	if (clone_stays_open(clone->holder, &clone->id))
		return error_set(
			err, -EBUSY,
			"clone '%s' is in use; capture its VM with --qmp or --firecracker, "
			"or end it",
			name);
	ret = clone_capture_freeze(capture, err)
		      ?: commit_disks(capture, NULL, tag, options, &committed, err);
	if (ret != 0)
		return ret;
	clone_capture_settle(capture, committed);
	if (id)
		*id = *layerfs_snapshot_id(committed);
	return 0;
}
