#include "vmm-glue/process/commit.h"

#include "layers/control.h"
#include "layers/mounted.h"
#include "layers/store/lease.h"
#include "layers/write/draft.h"
#include "layers/write/writer.h"
#include "support/error.h"
#include "vmm-glue/process/pages.h"

#define SHARE_IN_A_GUESS 16
#define PAGES_IN_ANY_GUESS 8192

struct guest_source {
	struct runs_source runs;
	const struct commit *commit;
};

/* A last page that is only partly the file's is mapped, and can be written, as a whole. */
static void clear_past_end(struct page_batch *batch, uint64_t length)
{
	const struct source_run *last = &batch->runs[batch->run_count - 1];
	size_t len = batch->page_count * PAGE_BYTES,
	       excess = pages_in(length) * PAGE_BYTES - length;

	if (excess == 0 || last->zero || last->page + last->count != pages_in(length))
		return;
	if (batch->bytes != batch->buffer)
		batch->bytes = memcpy(batch->buffer, batch->bytes, len);
	memset(batch->buffer + len - excess, 0, excess);
}

static int load_pages(struct page_source *source, struct page_batch *batch, unsigned thread,
		      struct layerfs_error *err)
{
	const struct commit *commit =
		CONTAINER_OF(source, struct guest_source, runs.source)->commit;
	int ret = 0;

	(void)thread;
	if (!commit->packed)
		ret = process_read(commit->pid, commit->origin, batch->runs, batch->run_count,
				   batch->buffer, err);
	if (ret == 0)
		clear_past_end(batch, commit->length);
	return ret;
}

struct mount_fetcher {
	struct parent_fetcher fetcher;
	const char *mount;
};

static void fetch_through_mount(const struct parent_fetcher *fetcher, struct parent_name file,
				struct page_range pages)
{
	const struct mount_fetcher *through = CONTAINER_OF(fetcher, struct mount_fetcher, fetcher);
	const struct manifest *parent = snapshot_manifest(file.snapshot);
	const struct control_fetch wanted = {
		.file = (uint32_t)(manifest_find(parent, file.path) - parent->entries),
		.page = pages.page,
		.count = pages.count,
	};

	control_fetch(through->mount, &parent->id, wanted, NULL);
}

static int find_grant(const struct layerfs_store *store, const struct commit *commit,
		      struct grant *grant, struct layerfs_error *err)
{
	struct stat mount = { .st_dev = commit->parent ? commit->parent->device : 0 };

	if (!commit->parent && commit->cold_mount && stat(commit->cold_mount, &mount) < 0)
		return error_errno(err, "cannot reach %s", commit->cold_mount);
	grant->tag = commit->tag ?: commit->later_tag;
	return lease_find_grantee(store, mount.st_dev, &grant->grantee, err);
}

/*
 * A guest that has run for long has touched far more than a restore will. Then what it wrote last
 * is the better guess, unless that is too much as well.
 */
static void guess_working_set(const struct commit *commit, page_list *pages)
{
	const uint64_t most = MAX(pages_in(commit->length) / SHARE_IN_A_GUESS, PAGES_IN_ANY_GUESS);
	const page_set *touched = commit->touched;
	uint64_t written = 0;

	if (touched && page_set_pages(touched) > most)
		touched = NULL;
	for (size_t i = 0; touched && i < touched->count; i++)
		for (uint64_t j = 0; j < touched->items[i].count; j++)
			array_push(pages, touched->items[i].page + j);
	for (size_t i = 0; i < commit->run_count; i++)
		written += commit->runs[i].zero ? 0 : commit->runs[i].count;
	for (size_t i = 0; written <= most && i < commit->run_count; i++)
		for (uint64_t j = 0; !commit->runs[i].zero && j < commit->runs[i].count; j++)
			array_push(pages, commit->runs[i].page + j);
}

int commit_write(struct layerfs_store *store, const struct commit *commit,
		 struct layerfs_snapshot **snapshot, struct layerfs_error *err)
{
	struct mount_fetcher mount = { .fetcher = { fetch_through_mount } };
	struct draft_options options = { .compression = commit->compression,
					 .chain = commit->chain,
					 .needs_sound_parent = commit->needs_sound_parent,
					 .tagging = commit->tagging,
					 .resize = commit->resize };
	struct guest_source source = { .commit = commit };
	CLEANUP(layerfs_snapshot_closep) struct layerfs_snapshot *parent = NULL;
	CLEANUP(array_freep) page_list touched = { 0 };
	CLEANUP(draft_freep) struct draft *draft = NULL;
	int ret = commit->parent ? snapshot_open_id(store, &commit->parent->id, &parent, err) : 0;

	guess_working_set(commit, &touched);
	options.touched = &touched;
	options.touched_file = commit->name;
	options.parent = parent;
	if (parent && commit->parent->mount) {
		mount.mount = commit->parent->mount;
		options.fetcher = &mount.fetcher;
	}
	if (ret == 0)
		ret = find_grant(store, commit, &options.grant, err);
	if (ret == 0)
		ret = draft_begin(store, &options, &draft, err);
	if (ret == 0 && commit->mapped)
		ret = draft_note_source(draft, &commit->mapped->id, err);

	runs_source_init(&source.runs, commit->length, commit->runs, commit->run_count,
			 commit->packed);
	source.runs.source.load = load_pages;

	/* The small files first: a bad name should not wait for the memory. */
	for (size_t i = 0; ret == 0 && i < commit->file_count; i++)
		ret = draft_add_bytes(draft, commit->files[i].name, commit->files[i].bytes,
				      commit->files[i].len, err);
	for (size_t i = 0; ret == 0 && i < commit->added_count; i++)
		ret = mounted_path_note(draft, store, commit->added[i].path, err)
			      ?: draft_add_file(draft, commit->added[i].name, commit->added[i].path,
						&commit->added_states[i], err);
	if (ret == 0 && commit->add_more)
		ret = commit->add_more(commit->context, draft, err);
	if (ret == 0)
		ret = draft_add_source(draft, commit->name, &source.runs.source, err);
	return ret < 0 ? ret : draft_commit(draft, commit->tag, snapshot, err);
}
