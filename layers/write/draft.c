#include "layers/write/draft.h"

#include <search.h>

#include "layers/records/confidential.h"
#include "layers/records/image_record.h"
#include "layers/records/last_capture.h"
#include "layers/records/working_set_write.h"
#include "layers/store/lease.h"
#include "layers/write/input.h"
#include "layers/write/merge.h"
#include "layers/write/source_stack.h"
#include "layers/write/writer.h"

struct draft {
	struct layerfs_store *store;
	struct draft_options options;
	struct staging *staging;
	ARRAY(struct manifest_entry) entries;
	image_draft images;
	void *files, *directories; /* tsearch() trees of the entries' paths */
	id_list sources;
	int source_leases;
	bool is_confidential;
};

int draft_begin(struct layerfs_store *store, const struct draft_options *options,
		struct draft **out, struct layerfs_error *err)
{
	CLEANUP(draft_freep) struct draft *draft = calloc(1, sizeof(*draft));
	int ret;

	if (!draft)
		return error_no_memory(err);
	draft->store = store;
	draft->source_leases = -1;
	if (options)
		draft->options = *options;
	ret = compression_check(draft->options.compression, err);
	if (ret == 0)
		ret = staging_begin(store, &draft->staging, err);
	if (ret == 0 && draft->options.parent)
		ret = draft_note_source(draft, layerfs_snapshot_id(draft->options.parent), err);
	if (ret == 0 && draft->options.original)
		ret = draft_note_source(draft, layerfs_snapshot_id(draft->options.original), err);
	if (ret == 0)
		*out = TAKE_PTR(draft);
	/* NOLINTNEXTLINE(clang-analyzer-unix.Malloc) */
	return ret;
}

static void leave_alone(void *path)
{
	(void)path;
}

void draft_free(struct draft *draft)
{
	if (!draft)
		return;
	tdestroy(draft->files, leave_alone);
	tdestroy(draft->directories, leave_alone);
	for (size_t i = 0; i < draft->entries.count; i++) {
		free(draft->entries.items[i].path);
		free(draft->entries.items[i].layers);
	}
	free(draft->entries.items);
	image_draft_free(&draft->images);
	staging_free(draft->staging);
	free(draft->sources.items);
	closep(&draft->source_leases);
	free(draft);
}

/* The lease keeps its records until the commit reads them. */
int draft_note_source(struct draft *draft, const struct layerfs_id *snapshot,
		      struct layerfs_error *err)
{
	if (id_list_find(&draft->sources, snapshot))
		return 0;
	if (array_push(&draft->sources, *snapshot) < 0)
		return error_no_memory(err);
	id_list_sort(&draft->sources);
	if (draft->source_leases < 0)
		draft->source_leases = lease_holder_open(draft->store, err);
	return MIN(draft->source_leases, 0) ?: lease_take(draft->source_leases, snapshot, err);
}

void draft_set_confidential(struct draft *draft)
{
	draft->is_confidential = true;
}

static int compare_paths(const void *a, const void *b)
{
	return strcmp(a, b);
}

/* Adds an entry for the first @len bytes of @path, unless that directory is there already. */
static int add_entry(struct draft *draft, const char *path, size_t len, bool is_directory,
		     struct layerfs_error *err)
{
	CLEANUP(freep) char *copy = strndup(path, len);
	bool is_known_directory = copy && tfind(copy, &draft->directories, compare_paths);

	if (is_known_directory && is_directory)
		return 0;
	if (is_known_directory || (copy && tfind(copy, &draft->files, compare_paths)))
		return error_set(err, -EEXIST, "the snapshot would hold '%s' twice", copy);
	if (draft->entries.count == MAX_SNAPSHOT_ENTRIES)
		return error_set(err, -E2BIG,
				 "a snapshot holds at most %zu files and directories, its limit",
				 MAX_SNAPSHOT_ENTRIES);
	if (!copy || array_reserve(&draft->entries, 1) < 0 ||
	    !tsearch(copy, is_directory ? &draft->directories : &draft->files, compare_paths))
		return error_no_memory(err);
	draft->entries.items[draft->entries.count++] =
		(struct manifest_entry){ .path = TAKE_PTR(copy), .is_directory = is_directory };
	return 0;
}

static int add_path(struct draft *draft, const char *path, bool is_directory,
		    struct layerfs_error *err)
{
	int ret = layerfs_file_name_check(path, err);

	for (const char *slash = strchr(path, '/'); ret == 0 && slash;
	     slash = strchr(slash + 1, '/'))
		ret = add_entry(draft, path, (size_t)(slash - path), true, err);
	return ret < 0 ? ret : add_entry(draft, path, strlen(path), is_directory, err);
}

int draft_add_directory(struct draft *draft, const char *path, struct layerfs_error *err)
{
	return add_path(draft, path, true, err);
}

static const struct manifest_entry *parent_file(const struct draft *draft, const char *path)
{
	const struct manifest_entry *file =
		draft->options.parent
			? manifest_find(snapshot_manifest(draft->options.parent), path)
			: NULL;

	return file && !file->is_directory ? file : NULL;
}

/* True if the step that gave @ret may succeed now. It must not be one that consumed an input. */
static bool fetched_parent(const struct draft *draft, int ret, struct parent_name name,
			   uint64_t pages)
{
	const struct parent_fetcher *fetcher = draft->options.fetcher;

	if (ret != -EREMOTE || !fetcher)
		return false;
	fetcher->fetch(fetcher, name, (struct page_range){ 0, pages });
	return true;
}

static int load_stack(const struct draft *draft, struct parent_name name,
		      const struct stack **stack, struct layerfs_error *err)
{
	int ret = snapshot_stack(name.snapshot, name.path, stack, err);

	return fetched_parent(draft, ret, name, 0)
		       ? snapshot_stack(name.snapshot, name.path, stack, err)
		       : ret;
}

int draft_parent_stack(struct draft *draft, const char *path, uint64_t length,
		       const struct stack **stack, struct layerfs_error *err)
{
	const struct manifest_entry *file = parent_file(draft, path);

	*stack = NULL;
	if (!file || length < file->length)
		return 0;
	return load_stack(draft, (struct parent_name){ draft->options.parent, path }, stack, err);
}

/*
 * What @top is to lie on, if that is not the parent's own stack. Merging is no reason to fail: @top
 * is as right over deltas that cannot be read now, and a later snapshot tries again.
 */
static int merge_below(const struct draft *draft, const struct writer_options *options,
		       const struct layer *top, struct stack **merged, struct layerfs_error *err)
{
	struct layerfs_error cause;
	int ret = merge_old_deltas(draft->staging, options, merged, &cause);

	if (ret == -ECANCELED || (ret == -EBADMSG && draft->options.needs_sound_parent))
		return error_set(err, ret, "%s", cause.message);
	if (ret < 0)
		store_warn(draft->store, "the old deltas of '%s' stay unmerged: %s",
			   options->name.path, cause.message);
	/* A bottom layer that only the merged deltas copied from is gone. */
	if (*merged && top->copy_pages > 0 &&
	    !id_equal(&(*merged)->layers[0]->id, &top->index.base))
		stack_free(TAKE_PTR(*merged));
	return 0;
}

static int write_over(struct draft *draft, struct parent_name name, const struct stack *parent,
		      struct page_source *source, struct stack **stack, struct layerfs_error *err)
{
	const struct writer_options options = { .parent = parent,
						.compression = draft->options.compression,
						.dedup = draft->options.dedup,
						.progress = draft->store->progress,
						.fetcher = draft->options.fetcher,
						.name = name };
	CLEANUP(layer_unrefp) struct layer *layer = NULL;
	CLEANUP(stack_freep) struct stack *merged = NULL;
	int ret = writer_write(draft->staging, source, &options, &layer, err);

	/* A rewrite is told which layers to keep. */
	if (ret == 0 && parent && layer && !draft->options.original)
		ret = merge_below(draft, &options, layer, &merged, err);
	if (ret < 0)
		return ret;
	return stack_extend(merged ?: parent, layer,
			    MAX(source->length, parent ? parent->length : 0), stack, err);
}

static int write_start_of(struct draft *draft, const struct stack *longer, uint64_t length,
			  struct stack **stack, struct layerfs_error *err)
{
	CLEANUP(source_freep) struct page_source *source = NULL;
	int ret = stack_source_new(longer, length, NULL, &source, err);

	return ret < 0 ? ret
		       : write_over(draft, (struct parent_name){ 0 }, NULL, source, stack, err);
}

/* A shorter file starts a new stack. A stream shows that late, and a diff needs its parent. */
static int restart_stack(struct draft *draft, struct parent_name name, uint64_t length,
			 struct stack **stack, struct layerfs_error *err)
{
	CLEANUP(stack_freep) struct stack *longer = TAKE_PTR(*stack);
	int ret = write_start_of(draft, longer, length, stack, err);

	if (fetched_parent(draft, ret, name, pages_in(length)))
		ret = write_start_of(draft, longer, length, stack, err);
	return ret;
}

static int describe(struct manifest_entry *file, const struct stack *stack,
		    struct layerfs_error *err)
{
	if (stack->layer_count > MAX_STACK_LAYERS)
		return error_set(
			err, -E2BIG,
			"'%s' would have more layers than the limit of %zu; flatten its parent",
			file->path, MAX_STACK_LAYERS);
	file->layers = calloc(stack->layer_count + 1, sizeof(*file->layers));
	if (!file->layers)
		return error_no_memory(err);
	for (; file->layer_count < stack->layer_count; file->layer_count++)
		file->layers[file->layer_count] = stack->layers[file->layer_count]->id;
	file->length = stack->length;
	return 0;
}

static int add_over(struct draft *draft, const char *path, struct parent_name name,
		    const struct stack *parent, struct page_source *source,
		    struct layerfs_error *err)
{
	CLEANUP(stack_freep) struct stack *stack = NULL;
	struct manifest_entry *file;
	int ret = add_path(draft, path, false, err);

	if (ret == 0)
		ret = write_over(draft, name, parent, source, &stack, err);
	if (ret == 0 && stack->length > source->length)
		ret = restart_stack(draft, name, source->length, &stack, err);
	if (ret != 0)
		return ret;
	file = &draft->entries.items[draft->entries.count - 1];
	ret = describe(file, stack, err);
	if (ret == 0 && draft->options.images)
		ret = image_draft_add(&draft->images, file->path, stack, draft->store->progress,
				      err);
	return ret;
}

int draft_add_delta(struct draft *draft, const char *path, struct layerfs_snapshot *snapshot,
		    const char *name, struct page_source *source, struct layerfs_error *err)
{
	const struct parent_name below = { snapshot, name };
	const struct stack *parent;

	return draft_note_source(draft, layerfs_snapshot_id(snapshot), err) ?: load_stack(draft, below, &parent, err)
		       ?: add_over(draft, path, below, parent, source, err);
}

int draft_add_source(struct draft *draft, const char *path, struct page_source *source,
		     struct layerfs_error *err)
{
	const uint64_t length = source->is_stream || source->is_diff ? UINT64_MAX : source->length;
	const struct stack *parent;

	return draft_parent_stack(draft, path, length, &parent, err)
		       ?: add_over(draft, path, (struct parent_name){ draft->options.parent, path },
				   parent, source, err);
}

int draft_add_bytes(struct draft *draft, const char *path, const void *bytes, size_t len,
		    struct layerfs_error *err)
{
	const struct source_run all = { .count = pages_in(len) };
	CLEANUP(freep) uint8_t *padded = calloc(all.count + 1, PAGE_BYTES);
	struct runs_source list;

	if (!padded)
		return error_no_memory(err);
	if (len > 0)
		memcpy(padded, bytes, len);
	runs_source_init(&list, len, &all, 1, padded);
	/* NOLINTNEXTLINE(clang-analyzer-unix.Malloc) */
	return draft_add_source(draft, path, &list.source, err);
}

int draft_add_input(struct draft *draft, const char *path, const struct input *input,
		    struct layerfs_error *err)
{
	CLEANUP(source_freep) struct page_source *source = NULL;
	const struct manifest_entry *parent = parent_file(draft, path);
	struct input over_parent = *input;
	int ret;

	over_parent.parent_length = parent ? parent->length : 0;
	over_parent.may_resize = draft->options.resize;
	ret = input_open(&over_parent, &source, err);
	return ret < 0 ? ret : draft_add_source(draft, path, source, err);
}

int draft_add_file(struct draft *draft, const char *path, const char *source_path,
		   const struct stat *before, struct layerfs_error *err)
{
	CLEANUP(closep) int fd = input_open_path(source_path, err);
	const struct input input = { .fd = fd,
				     .name = input_name(source_path),
				     .store = draft->store };
	int ret = fd < 0 ? fd : input_check_unchanged(&input, before, err);

	return ret < 0 ? ret : draft_add_input(draft, path, &input, err);
}

/* A child finds its parent's working set through their common layers, unless it dropped some. */
static void inherit_working_set(const struct draft *draft, const struct manifest *manifest,
				const struct manifest_entry *file)
{
	const struct draft_options *options = &draft->options;
	const struct manifest_entry *parent =
		options->original ? manifest_find(snapshot_manifest(options->original), file->path)
				  : parent_file(draft, file->path);
	const bool was_touched = options->touched && strcmp(file->path, options->touched_file) == 0;

	if (was_touched ||
	    (parent && (options->original || file->layer_count <= parent->layer_count)))
		working_set_inherit(draft->store, &manifest->id, file, parent,
				    was_touched ? options->touched : NULL);
}

static int publish(const struct draft *draft, const struct manifest *manifest, const char *tag,
		   struct layerfs_error *err)
{
	const struct layerfs_snapshot *original = draft->options.original;
	const struct layerfs_snapshot *parent = original ?: draft->options.parent;
	const struct lineage lineage =
		lineage_from(draft->store, parent ? layerfs_snapshot_id(parent) : NULL);
	const struct provenance made = { lineage, .tagged_us = lineage.created_us };
	const struct tagging tagging = { &manifest->id, tag, draft->options.tagging, &made,
					 original ? layerfs_snapshot_id(original) : NULL };
	const struct heir heir = { manifest, &lineage, &draft->sources, draft->options.chain,
				   .is_confidential = draft->is_confidential };
	CLEANUP(lease_end_turnp)
	int turn = confidential_inherit(draft->store, draft->staging, &heir, err);
	struct record_name before;
	int ret;

	if (turn < 0)
		return turn;
	if (heir.chain)
		before = last_capture_unlink(draft->store, heir.chain);
	ret = tagging_publish(draft->store, draft->staging, &tagging, err);
	if (ret == 0 && heir.chain)
		last_capture_link(draft->store, &manifest->id, heir.chain, &before);
	return ret;
}

int draft_commit(struct draft *draft, const char *tag, struct layerfs_snapshot **out,
		 struct layerfs_error *err)
{
	CLEANUP(layerfs_snapshot_closep) struct layerfs_snapshot *snapshot = NULL;
	CLEANUP(closep) int lease = lease_holder_open(draft->store, err);
	CLEANUP(manifest_freep) struct manifest *built = NULL;
	const struct manifest *manifest;
	int ret = lease < 0
			  ? lease
			  : manifest_build(draft->entries.items, draft->entries.count, &built, err);

	if (ret == 0)
		ret = lease_take(lease, &built->id, err);
	if (ret == 0)
		ret = snapshot_adopt(draft->store, TAKE_PTR(built), TAKE_FD(lease), &snapshot, err);
	if (ret < 0)
		return ret;

	manifest = snapshot_manifest(snapshot);
	ret = staging_put(draft->staging, AREA_SNAPSHOTS, id_hex(&manifest->id).text,
			  manifest->text, manifest->text_len, err);
	if (ret == 0 && draft->options.images)
		ret = image_draft_stage(&draft->images, manifest, draft->staging, err);
	if (ret == 0 && draft->options.grant.grantee)
		ret = grant_stage(draft->staging, &manifest->id, &draft->options.grant, err);
	if (ret == 0 && draft->options.chain)
		ret = last_capture_stage(draft->staging, &manifest->id, draft->options.chain, err);
	if (ret == 0)
		ret = publish(draft, manifest, tag, err);
	if (ret < 0)
		return ret;
	for (size_t i = 0; i < manifest->entry_count; i++)
		inherit_working_set(draft, manifest, &manifest->entries[i]);
	if (out)
		*out = TAKE_PTR(snapshot);
	return 0;
}
