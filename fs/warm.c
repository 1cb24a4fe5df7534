#include "fs/warm.h"

#include <fcntl.h>

#include "fs/cache/ask.h"
#include "fs/cache/page_list.h"
#include "layers/read/piece.h"
#include "layers/records/working_set.h"
#include "support/io.h"
#include "support/text.h"

/* So many pages are asked for before any is waited for. */
#define ROUND_PAGES 8192

/* Gathers pages for as long as they lie in one file of the mount. */
struct warmer {
	const char *mountpoint;
	struct progress *progress;
	char *path;
	int fd;
	page_list pages;
	uint64_t warmed;
};

static int finish_round(struct warmer *warmer, struct layerfs_error *err)
{
	page_list *pages = &warmer->pages;
	size_t count;
	char byte;

	page_list_sort(pages);
	count = TAKE_VALUE(pages->count, 0);
	ask_through(warmer->fd, pages->items, 0, count);
	for (size_t i = 0; i < count; i++)
		if (pread(warmer->fd, &byte, 1, (off_t)(pages->items[i] * PAGE_BYTES)) < 0)
			return error_errno(err, "cannot read '%s'", warmer->path);
	warmer->warmed += count;
	return progress_advance(warmer->progress, count * PAGE_BYTES, err);
}

/* Takes @path, which is NULL if there was no memory for it. */
static int turn_to(struct warmer *warmer, char *path, struct layerfs_error *err)
{
	CLEANUP(closep) int for_prefetch = path ? open(path, O_RDONLY | O_CLOEXEC) : -1;

	free(warmer->path);
	closep(&warmer->fd);
	warmer->path = path;
	warmer->fd = for_prefetch < 0 ? -1 : open(path, O_RDONLY | O_ASKING | O_CLOEXEC);
	if (!path)
		return error_no_memory(err);
	if (warmer->fd < 0)
		return error_errno(err, "cannot open '%s'", path);
	posix_fadvise(warmer->fd, 0, 0, POSIX_FADV_RANDOM);
	return 0;
}

static void warmer_free(struct warmer *warmer)
{
	free(warmer->path);
	closep(&warmer->fd);
	free(warmer->pages.items);
}

static int want_page(struct warmer *warmer, uint64_t page, struct layerfs_error *err)
{
	if (array_push(&warmer->pages, page) < 0)
		return error_no_memory(err);
	return warmer->pages.count < ROUND_PAGES ? 0 : finish_round(warmer, err);
}

/* Warms what the open file holds of @set, or of all data. It is @layer's, or the flat file. */
static int warm_pages(struct warmer *warmer, const struct stack *stack, const struct layer *layer,
		      const struct working_set *set, struct layerfs_error *err)
{
	uint64_t page = 0, end = pages_in(stack->length);
	int ret = 0;

	for (size_t i = 0; ret == 0 && page < end && (!set || i < set->count); i++, page++) {
		struct piece piece;

		page = set ? set->pages[i] : stack_next_data(stack, page);
		if (page == end)
			break;
		piece = piece_at(stack, page);
		if (!layer || piece.layer == layer)
			ret = want_page(warmer, layer ? piece.source : page, err);
	}
	return ret < 0 ? ret : finish_round(warmer, err);
}

/* In the order of a composed mapping's opens, by which the daemon knows what to prefetch. */
static int warm_layers(struct warmer *warmer, const struct stack *stack,
		       const struct working_set *set, struct layerfs_error *err)
{
	int ret = 0;

	for (size_t i = 0; ret == 0 && i < stack->layer_count; i++) {
		ret = turn_to(warmer,
			      path_in_mount(warmer->mountpoint, "layers", &stack->layers[i]->id,
					    i ? "pages" : "flat"),
			      err);
		if (ret == 0)
			ret = warm_pages(warmer, stack, stack->layers[i], set, err);
	}
	return ret;
}

/* Such a mount would take the warming for a guest's touches, and miss the real ones. */
static bool is_recording(const char *mountpoint)
{
	CLEANUP(freep) char *status = NULL;
	char path[PATH_MAX + sizeof("/status")];

	snprintf(path, sizeof(path), "%s/status", mountpoint);
	read_whole_file(AT_FDCWD, path, MIB, &status, NULL);
	return status && string_starts(string_after(status, "\nrecording "), "1");
}

int warm_file(const char *mountpoint, struct layerfs_snapshot *snapshot,
	      const struct manifest_entry *file, const struct warm_options *options,
	      uint64_t *bytes, struct layerfs_error *err)
{
	struct layerfs_store *store = snapshot_store(snapshot);
	CLEANUP(warmer_free) struct warmer warmer = { mountpoint, store->progress, .fd = -1 };
	CLEANUP(working_set_closep) struct working_set *set = NULL;
	char name[MAX_PATH_BYTES + sizeof("MAPS/")];
	const struct stack *stack;
	int ret = snapshot_stack(snapshot, file->path, &stack, err);

	if (ret < 0 || is_recording(mountpoint))
		return ret;
	if (!options->all)
		working_set_open(store, file, &set, NULL);
	progress_expect(store->progress, (set ? set->count : stack->data_pages) * PAGE_BYTES);

	snprintf(name, sizeof(name), "%s%s", options->composed ? "MAPS/" : "", file->path);
	ret = turn_to(&warmer,
		      path_in_mount(mountpoint, "snapshots", layerfs_snapshot_id(snapshot), name),
		      err);
	if (ret == 0)
		ret = options->composed ? warm_layers(&warmer, stack, set, err)
					: warm_pages(&warmer, stack, NULL, set, err);
	*bytes += warmer.warmed * PAGE_BYTES;
	return ret;
}
