#include "vmm-glue/memory/backing.h"

#include <inttypes.h>
#include <sys/stat.h>

#include "support/error.h"
#include "vmm-glue/compose/kernel.h"
#include "vmm-glue/process/pages.h"

int backing_new(struct snapshot_file *file, size_t budget, struct backing **out,
		struct layerfs_error *err)
{
	CLEANUP(backing_freep) struct backing *backing = calloc(1, sizeof(*backing));
	int ret;

	if (!backing) {
		snapshot_file_free(file);
		return error_no_memory(err);
	}
	backing->file = file;
	backing->pages = pages_in(file->length);
	ret = plan_load(file, &backing->plan, err);
	if (ret < 0)
		return ret;
	if (plan_limit(&backing->plan, budget) < 0)
		return error_no_memory(err);
	*out = TAKE_PTR(backing);
	return 0;
}

int backing_open(const char *path, uint64_t max_size, size_t budget, struct backing **out,
		 struct layerfs_error *err)
{
	CLEANUP(snapshot_file_freep) struct snapshot_file *file = NULL;
	int ret = snapshot_file_open(path, &file, err);

	if (ret < 0)
		return ret;
	if (file->length > max_size)
		return error_set(err, -EFBIG, "%s has %" PRIu64 " bytes, and the limit is %" PRIu64,
				 path, file->length, max_size);
	return backing_new(TAKE_PTR(file), budget, out, err);
}

int backing_zeros(uint64_t pages, struct backing **out, struct layerfs_error *err)
{
	CLEANUP(backing_freep) struct backing *backing = calloc(1, sizeof(*backing));

	if (!backing || plan_uniform(&backing->plan, SOURCE_ZERO, 0, pages) < 0)
		return error_no_memory(err);
	backing->pages = pages;
	*out = TAKE_PTR(backing);
	return 0;
}

void backing_free(struct backing *backing)
{
	if (!backing || backing->further_owners-- > 0)
		return;
	backing_drop_views(backing);
	plan_free(&backing->plan);
	snapshot_file_free(backing->file);
	free(backing);
}

void backing_flatten(struct backing *backing)
{
	backing_drop_views(backing);
	/* The plan has the room for it already. */
	plan_uniform(&backing->plan, backing->file ? SOURCE_FLAT : SOURCE_ZERO, 0, backing->pages);
}

void backing_drop_views(struct backing *backing)
{
	while (backing->view_count) {
		const struct view *view = &backing->views[--backing->view_count];

		kernel_munmap(view->bytes, view->len);
	}
	free(TAKE_PTR(backing->proven));
}

static const struct view *add_view(struct backing *backing, uint32_t source)
{
	CLEANUP(closep) int layer_fd = -1;
	struct view *view = &backing->views[backing->view_count];
	int fd = backing->file->fd;
	struct stat st;

	if (source != SOURCE_FLAT) {
		layer_fd = mount_open(backing->file->mount,
				      backing->plan.sources.items[source].path, 0);
		fd = layer_fd;
	}
	if (fd < 0 || fstat(fd, &st) < 0)
		return NULL;
	/* Shared, so that nobody who looks at this process takes it for guest RAM. */
	view->bytes = kernel_mmap(NULL, (size_t)st.st_size, PROT_READ, MAP_SHARED, fd, 0);
	if (view->bytes == MAP_FAILED)
		return NULL;
	view->source = source;
	view->len = (size_t)st.st_size;
	backing->view_count++;
	return view;
}

/* A view of @source, or else of the flat file, for which the last place is kept. */
static const struct view *find_view(struct backing *backing, uint32_t source)
{
	const struct view *flat = NULL;

	for (size_t i = 0; i < backing->view_count; i++) {
		if (backing->views[i].source == source)
			return &backing->views[i];
		if (backing->views[i].source == SOURCE_FLAT)
			flat = &backing->views[i];
	}
	if (backing->view_count < MAX_VIEWS - 1)
		return add_view(backing, source);
	return flat ? flat : add_view(backing, SOURCE_FLAT);
}

const uint8_t *backing_pristine(struct backing *backing, const struct segment *piece)
{
	const struct page_range range = { piece->page, piece->count };
	const struct view *view = find_view(backing, piece->source);
	uint64_t first;
	uint8_t *bytes;

	if (!backing->proven)
		backing->proven = marks_new(backing->pages);
	if (!view || !backing->proven)
		return NULL;
	first = view->source == SOURCE_FLAT ? piece->page : piece->source_page;
	if (first + piece->count > pages_in(view->len))
		return NULL;

	bytes = view->bytes + first * PAGE_BYTES;
	if (!marks_cover(backing->proven, range)) {
		/* A page that fails its check is then an error, where a load would be SIGBUS. */
		if (process_fault_in(bytes, piece->count) < piece->count)
			return NULL;
		marks_set(backing->proven, range);
	}
	return bytes;
}
