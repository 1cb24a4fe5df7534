/* A capture: find the changes, store them, and make the result the current snapshot. */
#include <sys/mman.h>

#include "layers/control.h"
#include "layers/store/tag.h"
#include "support/bytes.h"
#include "support/error.h"
#include "vmm-glue/memory/changes.h"
#include "vmm-glue/memory/copy.h"
#include "vmm-glue/memory/mappings.h"
#include "vmm-glue/memory/release.h"
#include "vmm-glue/memory/reset.h"
#include "vmm-glue/process/commit.h"
#include "vmm-glue/process/pages.h"

struct layerfs_capture {
	struct layerfs_memory *memory;
	struct changes changes;
	run_list runs;
	struct packed_pages copy; /* none if the memory stays paused until its pages are stored */
	bool pages_stored;	  /* already, as the snapshot that is mapped */
	ARRAY(struct layerfs_capture_file) files; /* each name and its bytes are one allocation */
};

static void capture_release(struct layerfs_capture *capture)
{
	for (size_t i = 0; i < capture->files.count; i++)
		free((void *)capture->files.items[i].name);
	free(capture->files.items);
	if (capture->copy.bytes)
		munmap(capture->copy.bytes, capture->copy.len);
	free(capture->runs.items);
	changes_free(&capture->changes);
}

/* Returns 1 if it has made the copy, else 0. After either, the capture must be closed. */
static int capture_open(struct layerfs_capture *capture, bool with_copy, struct layerfs_error *err)
{
	struct layerfs_memory *memory = capture->memory;
	LOCK_SCOPE(&memory->lock);
	int ret = memory_prepare(memory, err);

	if (ret == 0)
		ret = memory_changes(memory, &capture->changes, err);
	if (ret == 0 && changes_to_runs(&capture->changes, &capture->runs) < 0)
		ret = error_no_memory(err);
	if (ret == 0 && with_copy)
		ret = memory_copy_changes(memory, &capture->changes, &capture->runs, &capture->copy,
					  err);
	if (ret < 0)
		return ret;
	memory_forget(memory, &capture->changes);
	memory->capturing = true;
	return ret;
}

/* Empty if the file is all zeros. */
static const char *bottom_of(const struct plan *plan)
{
	for (uint32_t i = SOURCE_FIRST_LAYER; i < plan->sources.count; i++)
		if (plan_source_is_bottom(plan, i))
			return plan->sources.items[i].path;
	return "";
}

/* Takes @stored, or gives the pages back if that is NULL. Needs the lock. */
static void capture_close(struct layerfs_capture *capture, struct backing *stored)
{
	struct layerfs_memory *memory = capture->memory;

	memory->capturing = false;
	if (!stored) {
		memory_remember(memory, &capture->changes);
		return;
	}
	if (capture->pages_stored)
		memory->unsettled.count = 0;
	memory->made_base |=
		strcmp(bottom_of(&memory->current->plan), bottom_of(&stored->plan)) != 0;
	if (memory->current != memory->mapped)
		backing_free(memory->current);
	memory->current = stored;
}

static int open_through_mount(struct layerfs_memory *memory, const char *mount, const char *name,
			      const struct layerfs_id *id, struct backing **stored,
			      struct layerfs_error *err)
{
	char path[PATH_MAX];
	size_t budget;
	int ret;

	pthread_mutex_lock(&memory->lock);
	budget = memory_budget(memory);
	pthread_mutex_unlock(&memory->lock);

	snprintf(path, sizeof(path), "%s" SNAPSHOTS_FOLDER "%s/%s", mount, id_hex(id).text, name);
	ret = backing_open(path, memory->size, budget, stored, err);
	if (ret < 0)
		return error_context(err, ret, "the mount does not serve the new snapshot");
	control_running((*stored)->file->fd);
	return 0;
}

/* While the capture is open, no other call changes the current snapshot or the mapped one. */
static int store_capture(struct layerfs_capture *capture, const char *tag,
			 const struct layerfs_capture_file *files, size_t file_count,
			 struct backing **stored, struct layerfs_error *err)
{
	struct layerfs_memory *memory = capture->memory;
	const struct snapshot_file *parent =
		(capture->pages_stored ? memory->mapped : memory->current)->file;
	const char *mount = parent ? parent->mount : memory->cold_mount;
	CLEANUP(array_freep) page_set touched = { 0 };
	const struct commit commit = { .parent = parent,
				       .name = parent ? parent->name : MEMORY_FILE,
				       .length = memory->size,
				       .runs = capture->runs.items,
				       .run_count = capture->runs.count,
				       .packed = capture->copy.bytes,
				       .origin = (uintptr_t)memory->address,
				       .touched = &touched,
				       .files = files,
				       .file_count = file_count,
				       .compression = memory->options.compression,
				       .later_tag = tag,
				       .cold_mount = memory->cold_mount };
	CLEANUP(freep) char *store_path = NULL;
	CLEANUP(layerfs_store_closep) struct layerfs_store *store = NULL;
	CLEANUP(layerfs_snapshot_closep) struct layerfs_snapshot *snapshot = NULL;
	CLEANUP(backing_freep) struct backing *opened = NULL;
	int ret = tag ? layerfs_tag_check(tag, err) : 0;

	process_touched_pages(0, commit.origin, 0, pages_in(memory->size), &touched);
	if (ret == 0)
		ret = mount_store_path(mount, &store_path, err);
	if (ret == 0)
		ret = layerfs_store_open(store_path, &store, err);
	if (ret == 0)
		ret = commit_write(store, &commit, &snapshot, err);
	if (ret < 0)
		return ret;

	ret = open_through_mount(memory, mount, commit.name, layerfs_snapshot_id(snapshot), &opened,
				 err);
	/* Last, so that a capture that fails has moved no tag. */
	if (ret == 0 && tag)
		ret = layerfs_tag_set(snapshot, tag, err);
	if (ret == 0)
		*stored = TAKE_PTR(opened);
	return ret;
}

/* Maps @stored, which has the memory's bytes, and takes it. Needs the lock. */
static int release_pages(struct layerfs_capture *capture, struct backing *stored,
			 struct layerfs_error *err)
{
	struct layerfs_memory *memory = capture->memory;

	/*
	 * Their marks are gone, so the move would pass over pages written but not changed. Dropping
	 * them would not do: the caller may have mapped something else there.
	 */
	if (memory->collect && page_set_unite(&memory->foreign, &capture->changes.written) < 0)
		return memory_compose(memory, stored, err);
	return memory_move(memory, stored, err);
}

/*
 * For pages too scattered to be mapped from a copy: stores them within the pause, and maps that
 * snapshot, whose flat file takes any number. It is not the current one, since the capture may yet
 * be aborted. Closes the capture on failure.
 */
static int store_pages_now(struct layerfs_capture *capture, struct layerfs_error *err)
{
	struct layerfs_memory *memory = capture->memory;
	CLEANUP(array_freep) page_set captured = { 0 };
	struct backing *stored = NULL, *current;
	int ret;

	if (page_set_unite(&captured, &capture->changes.written) < 0 ||
	    page_set_unite(&captured, &capture->changes.zeroed) < 0)
		ret = error_no_memory(err);
	else
		ret = store_capture(capture, NULL, NULL, 0, &stored, err);

	LOCK_SCOPE(&memory->lock);
	if (stored) {
		current = memory->current;
		current->further_owners++;
		ret = release_pages(capture, stored, err);
		memory->current = current;
		page_set_replace(&memory->unsettled, &captured);
		capture->pages_stored = true;
		capture->runs.count = 0;
	}
	if (ret < 0)
		capture_close(capture, NULL);
	return ret;
}

int layerfs_capture_begin(struct layerfs_memory *memory, struct layerfs_capture **out,
			  struct layerfs_error *err)
{
	CLEANUP(freep) struct layerfs_capture *capture = calloc(1, sizeof(*capture));
	int ret;

	if (!capture)
		return error_no_memory(err);
	capture->memory = memory;
	ret = capture_open(capture, true, err);
	if (ret == 0)
		ret = store_pages_now(capture, err);
	if (ret < 0) {
		capture_release(capture);
		return ret;
	}
	*out = TAKE_PTR(capture);
	return 0;
}

int layerfs_capture_add(struct layerfs_capture *capture, const char *name, const void *bytes,
			size_t len, struct layerfs_error *err)
{
	size_t name_size = strlen(name) + 1;
	int ret = layerfs_file_name_check(name, err);
	char *copy;

	if (ret < 0)
		return ret;
	if (len > MAX_FILE_BYTES)
		return error_set(err, -EFBIG, "%s is larger than %s", name,
				 size_text(MAX_FILE_BYTES).text);
	if (array_reserve(&capture->files, 1) < 0 || !(copy = malloc(name_size + len)))
		return error_no_memory(err);
	memcpy(copy, name, name_size);
	if (len)
		memcpy(copy + name_size, bytes, len);
	capture->files.items[capture->files.count++] =
		(struct layerfs_capture_file){ copy, copy + name_size, len };
	return 0;
}

static void capture_end(struct layerfs_capture *capture, struct backing *stored)
{
	pthread_mutex_lock(&capture->memory->lock);
	capture_close(capture, stored);
	pthread_mutex_unlock(&capture->memory->lock);
	capture_release(capture);
	free(capture);
}

int layerfs_capture_commit(struct layerfs_capture *capture, const char *tag, struct layerfs_id *id,
			   struct layerfs_error *err)
{
	const page_set *written = &capture->changes.written;
	struct backing *stored = NULL;
	int ret;

	/* Outside the pause. It spares the guest faults, and has the copy count as this memory's.
	 */
	for (size_t i = 0; capture->copy.bytes && i < written->count; i++)
		process_fault_in(memory_page(capture->memory, written->items[i].page),
				 written->items[i].count);
	ret = store_capture(capture, tag, capture->files.items, capture->files.count, &stored, err);
	if (stored && id)
		*id = stored->file->id;
	capture_end(capture, stored);
	return ret;
}

void layerfs_capture_abort(struct layerfs_capture *capture)
{
	if (capture)
		capture_end(capture, NULL);
}

int layerfs_memory_capture_with(struct layerfs_memory *memory, const char *tag,
				const struct layerfs_capture_options *options,
				struct layerfs_id *id, struct layerfs_error *err)
{
	static const struct layerfs_capture_options defaults;
	CLEANUP(capture_release) struct layerfs_capture capture = { .memory = memory };
	struct backing *stored = NULL;
	int ret;

	if (!options)
		options = &defaults;
	if (options->flags & ~(uint64_t)LAYERFS_CAPTURE_PARK ||
	    !bytes_are_zero(options->reserved, sizeof(options->reserved)))
		return error_set(err, -EINVAL,
				 "this release does not know one of the capture options");
	ret = capture_open(&capture, false, err);
	if (ret < 0)
		return ret;
	ret = store_capture(&capture, tag, options->files, options->file_count, &stored, err);

	LOCK_SCOPE(&memory->lock);
	capture_close(&capture, stored);
	if (!stored)
		return ret;
	if (id)
		*id = stored->file->id;
	if (options->flags & LAYERFS_CAPTURE_PARK)
		return memory_release(memory, err);
	return release_pages(&capture, stored, err);
}

int layerfs_memory_capture(struct layerfs_memory *memory, const char *tag, struct layerfs_id *id,
			   struct layerfs_error *err)
{
	return layerfs_memory_capture_with(memory, tag, NULL, id, err);
}

int layerfs_memory_park(struct layerfs_memory *memory, const char *tag, struct layerfs_error *err)
{
	const struct layerfs_capture_options options = { .flags = LAYERFS_CAPTURE_PARK };

	return layerfs_memory_capture_with(memory, tag, &options, NULL, err);
}
